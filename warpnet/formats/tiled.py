"""How a GPU holds other programs' quantised weights: their codes and scales unchanged, in the tiles of `banded`.

    weight = (code - zero) * scale * scale_step + offset * offset_step

A band of 16 rows is a series of *spans*. A span is a header with a 32-bit word for each row, then one or more tiles.
A tile is its steps, if it has any, and then its codes. docs/quantization.md describes each part.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from warpnet.core.dtypes import NUMPY, Array, rounded
from warpnet.core.tensor import Shape
from warpnet.formats.banded import BAND_ROWS, HEADER_BYTES, TILE_COLUMNS
from warpnet.formats.grouped import Fields, Grouped

HALF = TILE_COLUMNS // 2
_MOST_SPAN_TILES = 4
_WITH_ZEROS = ("scale", "offset", "offset_step")

# What a row's word in a header may hold, and the widths of code for which each kind is compiled.
WIDTHS = {
    "own": (4, 8),  # a scale and an offset in bfloat16, as int4 and int8 have
    "scales": (4, 5, 8),  # a scale for each half of the one tile
    "zeros": (4,),  # a scale of 16 bits and a zero
    "any_zeros": (4, 8),  # the same, perhaps for each half of the one tile; after float32 scales, zeros have words too
    "steps": (4, 5, 6),  # a scale and an offset in float16, which the tiles' steps multiply
    "offsets": (4, 5, 8),  # the same for each half of the one tile, which may have no steps
}


@dataclass(unsafe_hash=True)
class Tiled:
    """The `WeightFormat` with the weights of `source`. In 16 bits, a group's scale and offset are rounded as well."""

    source: Grouped
    span: int
    """The tiles under one header: 1, 2, 4, or 0 for all."""
    calibrated = False
    block_rows = BAND_ROWS

    @classmethod
    def of(cls, source: Grouped, columns: int) -> Tiled | None:
        """None if the groups are too narrow."""
        if source.block == columns and source.fields in (("scale",), _WITH_ZEROS):
            return cls(source, 0)
        if source.block % TILE_COLUMNS:
            return None if source.block % HALF else cls(source, 1)
        return cls(source, math.gcd(source.block // TILE_COLUMNS, _MOST_SPAN_TILES))

    def __post_init__(self) -> None:
        source = self.source
        self.name, self.places = source.name, source.places
        halves = bool(self.span and source.block % TILE_COLUMNS)
        least_bits = (source.high if source.low >= 0 else 2 * max(-source.low - 1, source.high) + 1).bit_length()
        stepped, single = "scale_step" in source.fields, source.floats == "float32"
        if stepped or source.fields == ("scale", "offset"):
            self.factors = "offsets" if halves else "steps"
        elif halves and not single and source.fields == ("scale",):
            self.factors, halves = "scales", False
        else:
            self.factors = "any_zeros" if halves or single or least_bits > 4 else "zeros"
        self.bits = min(bits for bits in WIDTHS[self.factors] if bits >= least_bits)
        self.middle = 2 ** (self.bits - 1)
        self.centre = self.middle if source.low >= 0 else 0
        """The source's code that is stored as `middle`."""
        self.header_bytes = HEADER_BYTES << single << halves
        self.half_stride = self.header_bytes // 2 if halves else 0
        self.step_bytes = HEADER_BYTES * stepped << (source.group < HALF and "offset_step" in source.fields)
        self.tile_bytes = self.step_bytes + BAND_ROWS * TILE_COLUMNS * self.bits // 8
        headers = self.header_bytes / self.span if self.span else 0
        self.bits_per_weight = 8 * (self.tile_bytes + headers) / (BAND_ROWS * TILE_COLUMNS)

    def data_shape(self, shape: Shape) -> Shape:
        tiles = -(-shape[1] // TILE_COLUMNS)
        return -(-shape[0] // BAND_ROWS), tiles * self.tile_bytes + self._spans(tiles) * self.header_bytes

    def decode(self, data: Array, columns: int, dtype: str) -> Array:
        tiles, rows = -(-columns // TILE_COLUMNS), len(data) * BAND_ROWS
        spans = data.reshape(len(data), self._spans(tiles), -1)
        body = spans[..., self.header_bytes :].reshape(len(data), tiles, -1)
        words = np.ascontiguousarray(spans[..., : self.header_bytes]).view(np.uint32).reshape(len(data), -1, BAND_ROWS)
        scale, offset, zero = self._read_headers(np.ascontiguousarray(words.swapaxes(1, 2)).reshape(rows, -1))
        groups = 4 * tiles
        scale, offset, zero = (x.repeat(groups // x.shape[1], axis=1) for x in (scale, offset, zero))
        if self.step_bytes:
            scale_steps, offset_steps = self._read_steps(body[..., : self.step_bytes].view(np.int8))
            scale, offset = scale * scale_steps, offset * offset_steps
        if dtype == "float32":
            zero = zero - self.centre
        else:
            scale, offset = rounded(scale, dtype), rounded(offset + self.centre * scale, dtype)
        codes = _read_codes(body[..., self.step_bytes :], self.bits).reshape(rows, groups, -1)
        values = ((codes - zero[..., None]) * scale[..., None] + offset[..., None]).reshape(rows, -1)[:, :columns]
        return rounded(values.take(np.frombuffer(self.places, np.int32), axis=1) if self.places else values, dtype)

    def encode(self, source: Fields) -> Array:
        """The data of rows that have the fields of `self.source`."""
        parts = self._by_row(source)
        if spare := -len(parts[0]) % BAND_ROWS:
            parts = [np.pad(part, ((0, spare), (0, 0))) for part in parts]
        codes, words, *steps = parts
        bands, tiles = len(codes) // BAND_ROWS, codes.shape[1] // TILE_COLUMNS
        body = np.concatenate([*self._write_steps(steps, bands, tiles), *_write_codes(codes, self.bits)], axis=2)
        headers = np.ascontiguousarray(words.reshape(bands, BAND_ROWS, -1).swapaxes(1, 2)).view(np.uint8)
        spans = [part.reshape(bands, self._spans(tiles), -1) for part in (headers, body)]
        return np.concatenate(spans, axis=2).reshape(bands, -1)

    def fit(self, weight: Array, importance: Array | None) -> Array:
        return self.source.fit(weight, importance)

    def _spans(self, tiles: int) -> int:
        return -(-tiles // self.span) if self.span else 1

    def _by_row(self, source: Fields) -> list[Array]:
        """Unsigned codes in whole tiles, the words of the headers, and any steps of each 16 columns."""
        rows, columns = source.codes.shape
        spare = -columns % TILE_COLUMNS

        def each(width: int, values: Array | None, absent: int, dtype: str) -> Array:
            """A field with one value for every `width` columns."""
            values = np.full((rows, 1), absent) if values is None else values
            spread = values.astype(NUMPY.get(dtype, dtype)).repeat(columns // width // values.shape[1], axis=1)
            return np.pad(spread, ((0, 0), (0, spare // width))) if self.span and spare else spread

        codes = source.codes.view(np.uint8) + np.uint8(self.middle - self.centre)
        codes = np.pad(codes, ((0, 0), (0, spare))) if spare else codes
        by_half = self.half_stride or self.factors == "scales"
        width = HALF if by_half else self.span * TILE_COLUMNS or columns
        scale = each(width, source.scale, 1, self.source.floats)
        if self.factors == "scales":
            return [codes, scale.view(np.uint32)]
        if self.factors in ("zeros", "any_zeros"):
            # Such a source states a zero as a step of its scale, or of the negative of that.
            shift = (
                None if source.offset is None else -np.sign(source.offset) * np.sign(source.scale) * source.offset_step
            )
            second = (each(width, shift, 0, "int16") + self.middle).view(np.uint16)
        else:
            second = each(width, source.offset, 0, "float16").view(np.uint16)
        if scale.itemsize == 4:
            words = np.stack([scale.view(np.uint32), second.astype(np.uint32) << 16], axis=2).reshape(rows, -1)
        else:
            words = scale.view(np.uint16) | second.astype(np.uint32) << 16
        steps = (source.scale_step, source.offset_step) if self.step_bytes else ()
        return [codes, words, *(each(16, step, 1, "int8") for step in steps)]

    def _read_headers(self, words: Array) -> tuple[Array, Array, Array]:
        """Scales, offsets and zeros in float32."""
        floats = words.view(NUMPY[self.source.floats]).astype(np.float32)
        absent = np.zeros((len(words), 1), np.float32)
        if self.factors == "scales":
            return floats, absent, absent + self.middle
        if self.factors in ("steps", "offsets"):
            return floats[:, ::2], floats[:, 1::2], absent + self.middle
        zeros = words[:, 1::2] if self.source.floats == "float32" else words
        return floats[:, ::2], absent, (zeros >> 16).astype(np.float32)

    @property
    def only_scale_steps(self) -> bool:
        """Whether a row's two bytes in a word of steps are those of two scales, not of a scale and an offset."""
        return self.source.group < HALF and self.step_bytes == HEADER_BYTES

    def _write_steps(self, steps: list[Array], bands: int, tiles: int) -> list[Array]:
        """Row 2g + r and columns 32j + 16h have their steps in the order h, g, j, r, and then scale and offset."""
        if not steps:
            return []
        both = np.stack(steps, axis=2).reshape(bands, 8, 2, tiles, 2, 2, 2).transpose(0, 3, 5, 1, 4, 2, 6)
        stored = np.moveaxis(both[..., 0], 2, 5) if self.only_scale_steps else both[:, :, : self.step_bytes // 64]
        return [np.ascontiguousarray(stored).view(np.uint8).reshape(bands, tiles, -1)]

    def _read_steps(self, stored: Array) -> tuple[Array, Array]:
        bands, tiles = stored.shape[:2]
        both = stored.reshape(bands, tiles, -1, 8, 2, 2, 2)
        both = np.broadcast_to(both.swapaxes(2, 6) if self.only_scale_steps else both, (bands, tiles, 2, 8, 2, 2, 2))
        plain = both.transpose(0, 3, 5, 1, 4, 2, 6).reshape(bands * BAND_ROWS, -1, 2)
        return plain[..., 0], plain[..., 1]


def _nibbles(runs: Array) -> Array:
    """The low nibbles of eight bytes as one word, with the even ones in its low half, as int4 has them."""
    # The product moves four nibbles that are 16 bits apart to bits 36 to 51, and no two of its terms meet.
    even, odd = ((half & 0x000F000F000F000F) * np.uint64(0x1001001001) >> 36 for half in (runs, runs >> 8))
    words: Array = even.astype(np.uint16) | odd.astype(np.uint32) << 16
    return words


def _write_codes(codes: Array, bits: int) -> list[Array]:
    """The planes of each tile, `[bands, tiles, bytes]`. The first is as int4's or int8's."""
    bands, tiles, width = len(codes) // BAND_ROWS, codes.shape[1] // TILE_COLUMNS, bits - 4
    runs = codes.view(np.uint64).reshape(bands, 8, 2, tiles, 2, 4).transpose(0, 3, 4, 1, 5, 2)  # to j, g, t, r
    planes = [runs] if bits == 8 else [np.moveaxis(_nibbles(runs), 2, 4)]
    if bits in (5, 6):  # the further bits of the two codes in a byte of a run's word go to the same byte of another
        high = _nibbles(runs >> 4)
        high = (high | high >> 4 - width) & (4**width - 1) * 0x01010101
        high = high[..., 0] | high[..., 1] << 2 * width
        planes.append(high if bits == 6 else high[:, :, 0] | high[:, :, 1] << 4)
    return [np.ascontiguousarray(plane).view(np.uint8).reshape(bands, tiles, -1) for plane in planes]


def _read_codes(tiles: Array, bits: int) -> Array:
    row, column = np.ogrid[:BAND_ROWS, :TILE_COLUMNS]
    r, j, c, lane = row % 2, column // HALF, column % 8, row // 2 * 4 + column // 8 % 4
    byte, nibble = c // 4 + c % 2 * 2, c // 2 % 2
    if bits == 8:
        codes = tiles[..., 512 * j + 16 * lane + 8 * r + c]
    else:
        codes = tiles[..., 16 * lane + 8 * j + 4 * r + byte] >> 4 * nibble & 15
    if bits == 5:
        codes |= (tiles[..., 512 + 4 * lane + byte] >> 4 * j + 2 * r + nibble & 1) << 4
    elif bits == 6:
        codes |= (tiles[..., 512 + 128 * j + 4 * lane + byte] >> 4 * r + 2 * nibble & 3) << 4
    return codes.swapaxes(1, 2).astype(np.float32)
