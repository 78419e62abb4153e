"""Safetensors checkpoints whose experts are in MXFP4, as gpt-oss's are.

A layer has two stacks, `gate_up_proj` and `down_proj`. Each is a tensor of `_blocks`, `[experts, out, in / 32, 16]`,
and one of `_scales`, `[experts, out, in / 32]`. The rows of an expert's gate and of its up projection alternate.
"""

import re
from functools import partial
from pathlib import Path

import numpy as np

from warpnet.checkpoint.mapped import release
from warpnet.checkpoint.packed import PackedMxfp4, PackedWeights
from warpnet.checkpoint.weights import map_weights
from warpnet.core.dtypes import Array
from warpnet.core.ops.experts import MAX_EXPERTS
from warpnet.errors import CheckpointError
from warpnet.formats.mxfp4 import BLOCK, MXFP4, Blocks

_STACK = re.compile(r"(.+\.experts)\.(gate_up_proj|down_proj)_blocks")
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def mxfp4_weights(folder: Path, prefixes: tuple[str, ...]) -> PackedWeights:
    """The folder's tensors, with a packed matrix for each projection of each expert."""
    source, arrays = map_weights(folder)
    stacks = list(filter(None, map(_STACK.fullmatch, arrays)))
    if not stacks:
        raise CheckpointError(f"config.json says that {source} is in MXFP4, but it has no experts in that format")
    packed = {}
    for stack in stacks:
        blocks, scales = arrays.pop(stack[0]), arrays.pop(f"{stack[1]}.{stack[2]}_scales", None)
        if scales is None or not _fit(blocks, scales):
            found = "missing" if scales is None else f"{scales.dtype} {scales.shape}"
            raise CheckpointError(
                f"{source}: tensor {stack[0]!r:.200} is {blocks.dtype} {blocks.shape} and its scales are {found}, "
                "which is not MXFP4; download it again"
            )
        parts = _PARTS[stack[2]]
        for expert, first in np.ndindex(len(blocks), len(parts)):
            own, step = Blocks(blocks[expert], scales[expert]), len(parts)
            shape = len(own.scales[first::step]), scales.shape[2] * BLOCK
            packed[f"{stack[1]}.{expert}.{parts[first]}.weight"] = PackedMxfp4(
                shape, MXFP4, partial(_read, own, first, step)
            )
    if twice := packed.keys() & arrays.keys():
        raise CheckpointError(f"{source} holds tensor {min(twice)!r:.200} both packed and unpacked; download it again")
    return PackedWeights(source, {**arrays, **packed}, prefixes, "MXFP4")


def _fit(blocks: Array, scales: Array) -> bool:
    shaped = scales.ndim == 3 and blocks.shape == (*scales.shape, BLOCK // 2) and len(blocks) <= MAX_EXPERTS
    return shaped and bool(blocks.size) and blocks.dtype == scales.dtype == np.uint8


def _read(expert: Blocks, first: int, step: int, rows: slice) -> Blocks:
    """Some of every `step`-th row. After the last, the file's pages under the expert are let go."""
    pairs, scales = (np.array(part[first::step][rows], order="C") for part in expert)
    if rows.stop * step >= len(expert.scales):
        release(expert.pairs)
        release(expert.scales)
    return Blocks(pairs.reshape(len(pairs), -1), scales)
