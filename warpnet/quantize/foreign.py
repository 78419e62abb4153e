"""Builds a decoder from weights that another program quantised. They stay packed, and are never quantised again."""

from dataclasses import replace

import numpy as np

from warpnet.checkpoint.foreign_fp8 import Fp8Weights
from warpnet.checkpoint.packed import Packed, PackedMxfp4, PackedWeights
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import Matrix, Quantized
from warpnet.errors import UnsupportedError
from warpnet.formats import INT4, INT8
from warpnet.formats.banded import BAND_ROWS, TILE_COLUMNS, Banded
from warpnet.formats.grouped import Grouped
from warpnet.models import Network
from warpnet.models.builder import Builder
from warpnet.models.registry import build_network
from warpnet.models.sources import Wanted, WeightSource, WrappingSource
from warpnet.quantize.foreign_fp8 import Fp8Source
from warpnet.quantize.mxfp4 import mxfp4_data


def build_foreign(plain: Builder, quantize: str | None) -> Network:
    """The network. `quantize` is what the user asked for."""
    if quantize:
        raise UnsupportedError(
            f"{plain.weights.source} is in {plain.weights.quantized_by} already; leave quantize out, "
            f"or load unquantised weights for {quantize}"
        )
    source = Fp8Source if isinstance(plain.weights, Fp8Weights) else ForeignSource
    return build_network(replace(plain, source=source(plain.source)))


class ForeignSource(WrappingSource):
    """Moves the codes and scales of each quantised matrix into a layout of WarpNet's."""

    weights: PackedWeights

    def __init__(self, inner: WeightSource) -> None:
        super().__init__(inner)
        self.format = self.weights.any_format

    def matrix(self, wanted: Wanted) -> Matrix:
        found = [self.weights.packed(name, shape) for name, shape in wanted.parts.items()]
        if len(floats := [part for part in found if isinstance(part, PackedMxfp4)]) == len(found) and not wanted.table:
            return Quantized(self.upload(mxfp4_data(floats)), wanted.shape, floats[0].format, wanted.dtype)
        parts = [part for part in found if isinstance(part, Packed)]
        if len(parts) < len(found) or len({part.format.places for part in parts}) > 1:
            return self.inner.matrix(wanted)  # only floats hold every part exactly
        grouped = Grouped.holding([part.format for part in parts])
        banded = _banded(grouped, wanted, parts)
        if not (banded or self.backend.traits.shares_host_memory):
            raise UnsupportedError(
                f"{self.weights.source}: {wanted.name} is in {grouped.name}, for which WarpNet has no GPU kernel; "
                "use device='cpu', or load unquantised weights with quantize='int4' or 'int8'"
            )
        format = banded or grouped
        data, start = np.empty(format.data_shape(wanted.shape), np.uint8), 0
        for fields in grouped.whole_bands(fields for part in parts for fields in part.pieces()):
            piece = banded.encode(fields.codes, fields.scale) if banded else grouped.encode(fields)
            data[start : start + len(piece)] = piece
            start += len(piece)
        return Quantized(self.upload(data), wanted.shape, format, wanted.dtype)

    def needed_bytes(self, dtype: str) -> int:
        return self.weights.unread_bytes(NUMPY[dtype].itemsize)


def _banded(format: Grouped, wanted: Wanted, parts: list[Packed]) -> Banded | None:
    """WarpNet's own format, which has kernels, if it holds these weights exactly and in as few bits."""
    if (format.fields, format.floats, format.places) != (("scale",), "bfloat16", b""):
        return None
    if any(part.shape[0] % BAND_ROWS for part in parts[:-1]):
        return None
    if (format.low, format.high) == (-128, 127) and format.block == wanted.shape[1]:
        return INT8
    is_int4 = (format.low, format.high) == (-8, 7) and format.block % TILE_COLUMNS == 0
    return INT4 if is_int4 and not wanted.table else None  # the kernels for tables are int8's
