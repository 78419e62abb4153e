"""GGUF's tensor types, and how the quantised ones lay out a block of weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warpnet.core.dtypes import Array
from warpnet.formats.grouped import Fields, Grouped
from warpnet.formats.mxfp4 import MXFP4, Blocks, Mxfp4

# Each type's name, by the number that a file gives it.
TYPE_NAMES = {
    **{0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K", 11: "Q3_K"},
    **{12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S"},
    **{20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64"},
    **{29: "IQ1_M", 30: "BF16", 34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"},
    **{42: "Q2_0", 43: "F8_E4M3"},
}
FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class BlockType(NamedTuple):
    """A quantised type. A block of `format.block` weights takes `size` bytes."""

    format: Grouped
    size: int
    unpack: Callable[[Array], Fields]
    """From bytes `[blocks, size]` to a row of each field for each block."""

    def read(self, rows: Array) -> Fields:
        """The fields of some rows of a matrix."""
        codes, scale, *others = self.unpack(rows.reshape(-1, self.size))
        rest = (None if field is None else field.reshape(len(rows), -1) for field in others)
        return Fields(codes.reshape(len(rows), -1), scale.reshape(len(rows), -1), *rest)


class Mxfp4Type(NamedTuple):
    """A block is a scale, and then 16 bytes, of which byte j holds codes j and j + 16."""

    format: Mxfp4 = MXFP4
    size: int = 17

    def read(self, rows: Array) -> Blocks:
        """Some rows of a matrix."""
        blocks = rows.reshape(len(rows), -1, self.size)
        even, odd = blocks[..., 1::2], blocks[..., 2::2]
        pairs = np.concatenate([even & 15 | odd << 4, even >> 4 | odd & 240], axis=2)
        return Blocks(pairs.reshape(len(rows), -1), blocks[..., 0])


def _half(blocks: Array, start: int) -> Array:
    return blocks[:, start : start + 2].view(np.float16)


def _bits(packed: Array, width: int, run: int) -> Array:
    """Numbers of `width` bits. Each `run` of bytes holds as many in its lowest bits, and the next ones above those."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    numbers: Array = packed.reshape(len(packed), -1, 1, run) >> shifts & 2**width - 1
    return numbers.reshape(len(packed), -1).view(np.int8)


def _five_bits(packed: Array) -> Array:
    codes: Array = _bits(packed[:, 4:], 4, 16) | _bits(packed[:, :4], 1, 1) << 4
    return codes


def _with_minimums(blocks: Array, codes: Array) -> Fields:
    """Q4_K and Q5_K start with two floats, and then 12 bytes that hold eight steps of 6 bits for each."""
    scales, minimums, rest = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scale_steps = np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=1)
    offset_steps = np.concatenate([minimums & 63, rest >> 4 | minimums >> 6 << 4], axis=1)
    return Fields(codes, _half(blocks, 0), scale_steps, -_half(blocks, 2), offset_steps)


def _q4_0(blocks: Array) -> Fields:
    return Fields(_bits(blocks[:, 2:], 4, 16) - 8, _half(blocks, 0))


def _q4_1(blocks: Array) -> Fields:
    return Fields(_bits(blocks[:, 4:], 4, 16), _half(blocks, 0), offset=_half(blocks, 2))


def _q5_0(blocks: Array) -> Fields:
    return Fields(_five_bits(blocks[:, 2:]) - 16, _half(blocks, 0))


def _q5_1(blocks: Array) -> Fields:
    return Fields(_five_bits(blocks[:, 4:]), _half(blocks, 0), offset=_half(blocks, 2))


def _q8_0(blocks: Array) -> Fields:
    return Fields(blocks[:, 2:].view(np.int8), _half(blocks, 0))


def _q4_k(blocks: Array) -> Fields:
    return _with_minimums(blocks, _bits(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Array) -> Fields:
    return _with_minimums(blocks, _bits(blocks[:, 48:], 4, 32) | _bits(blocks[:, 16:48], 1, 32) << 4)


def _q6_k(blocks: Array) -> Fields:
    codes = _bits(blocks[:, :128], 4, 64) | _bits(blocks[:, 128:192], 2, 32) << 4
    return Fields(codes - 32, _half(blocks, 208), blocks[:, 192:208].view(np.int8))


_ALL_FIELDS = Fields._fields[1:]
BLOCK_TYPES = {
    kind.format.name: kind
    for kind in (
        BlockType(Grouped("Q8_0", -128, 127, 32, 32), 34, _q8_0),
        BlockType(Grouped("Q4_0", -8, 7, 32, 32), 18, _q4_0),
        BlockType(Grouped("Q4_1", 0, 15, 32, 32, ("scale", "offset")), 20, _q4_1),
        BlockType(Grouped("Q5_0", -16, 15, 32, 32), 22, _q5_0),
        BlockType(Grouped("Q5_1", 0, 31, 32, 32, ("scale", "offset")), 24, _q5_1),
        BlockType(Grouped("Q4_K", 0, 15, 256, 32, _ALL_FIELDS), 144, _q4_k),
        BlockType(Grouped("Q5_K", 0, 31, 256, 32, _ALL_FIELDS), 176, _q5_k),
        BlockType(Grouped("Q6_K", -32, 31, 256, 16, ("scale", "scale_step")), 210, _q6_k),
    )
}
QUANTIZED_TYPES: dict[str, BlockType | Mxfp4Type] = {**BLOCK_TYPES, "MXFP4": Mxfp4Type()}
READABLE = f"WarpNet reads {', '.join([*FLOAT_TYPES, *QUANTIZED_TYPES])}"
