"""Safetensors checkpoints with e4m3 weights: the method `fp8`, and compressed-tensors' floats.

In both, `weight = code * scale`, even where the scale's name ends in `_inv`. A scale covers the whole matrix, a row, or
a block. Scales that were calibrated for activations are left unread, since WarpNet takes those from the values at hand.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from warpnet.checkpoint.config import Config
from warpnet.checkpoint.weights import Weights, map_weights, plain_name
from warpnet.core.dtypes import FLOATS, Array
from warpnet.errors import CheckpointError, UnsupportedError
from warpnet.formats.fp8 import BAND_ROWS, Fp8

Block = tuple[int, int]
"""The rows and columns that share a scale. 0 stands for all of them."""

_ORIGINAL = "load the original with quantize='fp8'"
_WHOLE, _ROW = (0, 0), (1, 0)
_SCALES = ("weight_scale_inv", "weight_scale")
_ACTIVATION_SCALES = ("input_scale", "activation_scale")
_PIECE = 1 << 19  # weights read at a time


def read_blocks(config: Config) -> set[Block]:
    """The blocks that a layer may have, unless the method has a setting that WarpNet does not apply."""
    own = config.section("quantization_config")
    if config.text("model_type") == "gpt2":
        raise config.unsupported("quantization_config", f"for GPT-2, {_ORIGINAL}")
    own.refuse(_ORIGINAL, "kv_cache_scheme", "transform_config")
    if own.text("quant_method").lower() == "fp8":
        own.choice("fmt", ("e4m3",), "e4m3")
        return {_block(own, "weight_block_size")} if "weight_block_size" in own else {_WHOLE, _ROW}
    own.section("sparsity_config").choice("format", ("dense",), "dense")
    groups, blocks = own.section("config_groups"), set()
    for group in map(groups.section, groups.values):
        group.refuse(_ORIGINAL, "output_activations")
        weights = group.section("weights")
        for numbers in (weights, *([group.section("input_activations")] if "input_activations" in group else [])):
            numbers.choice("type", ("float",), "int")
            if numbers.integer("num_bits", 8) != 8:
                raise numbers.unsupported("num_bits", "it reads floats of 8 bits")
        strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), "tensor")
        if strategy == "block":
            blocks.add(_block(weights, "block_structure"))
        else:
            blocks.add((int(strategy != "tensor"), weights.integer("group_size") if strategy == "group" else 0))
    return blocks


def _block(settings: Config, key: str) -> Block:
    sizes = settings.values.get(key)
    if not (isinstance(sizes, list) and len(sizes) == 2 and all(type(size) is int and size > 0 for size in sizes)):
        raise settings.invalid(key, "two positive integers")
    return sizes[0], sizes[1]


class Coded(NamedTuple):
    """A matrix that is still in its file: uint8 codes, and a float32 scale for each block."""

    codes: Array
    scales: Array
    block: Block
    """Sizes that span the matrix are 0."""

    def pieces(self, group: int) -> Iterator[tuple[Array, Array]]:
        """Codes of a few bands of rows at a time, with each row's scales for groups of a size that divides a block."""
        (rows, columns), (height, width) = self.codes.shape, self.block
        across = np.arange(0, columns, group or columns) // (width or columns)
        step = max(_PIECE // (columns * BAND_ROWS), 1) * BAND_ROWS
        for start in range(0, rows, step):
            down = np.arange(start, min(start + step, rows)) // (height or rows)
            yield self.codes[start : start + step], self.scales[down[:, None], across]


class Fp8Weights(Weights):
    """`claim` gives an FP8 matrix's exact values in float32, and `coded` its codes."""

    def __init__(self, folder: Path, config: Config, prefixes: tuple[str, ...]) -> None:
        blocks, (self.source, arrays) = read_blocks(config), map_weights(folder, fp8=True)
        self.quantized_by = "FP8"
        layers = [name.removesuffix(".weight") for name, array in arrays.items() if _holds_codes(name, array)]
        if not layers:
            raise CheckpointError(f"{config.source} says that {self.source} is in FP8, but no layer's weight is")
        self._coded = {plain_name(f"{name}.weight", prefixes): self._take(arrays, name, blocks) for name in layers}
        for name, array in arrays.items():
            if array.dtype.name.startswith("float8") and not _holds_codes(name, array):
                raise UnsupportedError(
                    f"{self.source}: tensor {name!r:.200} is {array.dtype}, but no layer's matrix; {_ORIGINAL}"
                )
        super().__init__(self.source, prefixes, arrays)

    def coded(self, name: str, shape: tuple[int, ...]) -> Coded | None:
        """The tensor, if it is in FP8."""
        self._find(name, shape)
        return self._coded.get(name)

    def refuse_nan(self, name: str) -> None:
        """Reads all the codes of an FP8 tensor."""
        codes = self._coded[name].codes
        if codes.max() == 0xFF or codes.view(np.int8).max() == 0x7F:
            raise self._damaged(name, "holds NaN")

    def claim(self, name: str, shape: tuple[int, ...]) -> Array:
        if (coded := self.coded(name, shape)) is None:
            return super().claim(name, shape)
        self.refuse_nan(name)
        group = coded.block[1]
        return np.concatenate([Fp8(group).values(*piece) for piece in coded.pieces(group)])

    def equal(self, first: str, second: str) -> bool:
        return not {first, second} & self._coded.keys() and super().equal(first, second)

    def unread_bytes(self, itemsize: int) -> int:
        """The memory that the unread tensors will take, where one that is not in FP8 has elements of this size."""
        sizes = {name: Fp8(each.block[1]).bits_per_weight / 8 for name, each in self._coded.items()}
        return int(sum(self._arrays[name].size * sizes.get(name, itemsize) for name in self._unread))

    def _take(self, arrays: dict[str, Array], layer: str, blocks: set[Block]) -> Coded:
        """Takes the layer's scales out of `arrays`."""
        codes = arrays[f"{layer}.weight"].view(np.uint8)
        names = [name for part in _SCALES if (name := f"{layer}.{part}") in arrays]
        if not names:
            raise self._damaged(layer, f"has no {' or '.join(_SCALES)}")
        stored = arrays.pop(name := names[0])
        if stored.dtype.name not in (*FLOATS, "float8_e8m0fnu"):
            raise UnsupportedError(f"{self.source}: tensor {name!r:.200} has scales of {stored.dtype}; {_ORIGINAL}")
        scales: Array = stored.astype(np.float32).reshape(stored.shape + (1,) * (2 - stored.ndim))
        fitting = {
            (height * (height < codes.shape[0]), width * (width < codes.shape[1]))
            for height, width in blocks
            if scales.shape
            == (-(-codes.shape[0] // height) if height else 1, -(-codes.shape[1] // width) if width else 1)
        }
        if len(fitting) != 1:
            raise self._damaged(
                layer, f"has scales {stored.shape} for a weight {codes.shape}, unlike what config.json says"
            )
        if not np.isfinite(scales).all():
            raise self._damaged(layer, "has scales that are not finite")
        for part in _ACTIVATION_SCALES:
            arrays.pop(f"{layer}.{part}", None)
        for name in f"{layer}.weight_zero_point", f"{layer}.input_zero_point":
            if name in arrays and not arrays[name].astype(np.float32).any():
                del arrays[name]
        return Coded(codes, scales, fitting.pop())

    def _damaged(self, layer: str, cause: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: the FP8 layer {layer!r:.200} {cause}; download it again")


def _holds_codes(name: str, array: Array) -> bool:
    return name.endswith(".weight") and array.ndim == 2 and array.size > 0 and array.dtype.name == "float8_e4m3fn"
