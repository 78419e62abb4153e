"""Builds a decoder from weights that another program quantised. They stay packed, and are never quantised again."""

from dataclasses import replace

import numpy as np

from warpnet.checkpoint.packed import PackedWeights
from warpnet.core.dtypes import NUMPY
from warpnet.core.operands import Matrix, Quantized
from warpnet.errors import UnsupportedError
from warpnet.formats.grouped import Grouped
from warpnet.models import Network
from warpnet.models.builder import Builder
from warpnet.models.registry import build_network
from warpnet.models.sources import Wanted, WeightSource, WrappingSource


def build_foreign(plain: Builder, quantize: str | None) -> Network:
    """The network. `quantize` is what the user asked for."""
    if quantize:
        raise UnsupportedError(
            f"{plain.weights.source} is in {plain.weights.quantized_by} already; leave quantize out, "
            f"or load unquantised weights for {quantize}"
        )
    return build_network(replace(plain, source=ForeignSource(plain.source)))


class ForeignSource(WrappingSource):
    """Moves the codes and scales of each quantised matrix into a layout of WarpNet's."""

    weights: PackedWeights

    def __init__(self, inner: WeightSource) -> None:
        super().__init__(inner)
        self.format = self.weights.any_format

    def matrix(self, wanted: Wanted) -> Matrix:
        found = [self.weights.packed(name, shape) for name, shape in wanted.parts.items()]
        parts = [part for part in found if part is not None]
        if len(parts) < len(found):  # beside a matrix of floats, only floats hold every part exactly
            return self.inner.matrix(wanted)
        format = Grouped.holding([part.format for part in parts])
        if not self.backend.traits.shares_host_memory:
            raise UnsupportedError(
                f"{self.weights.source}: {wanted.name} is in {format.name}, for which WarpNet has no GPU kernel; "
                "use device='cpu', or load unquantised weights with quantize='int4' or 'int8'"
            )
        data, start = np.empty(format.data_shape(wanted.shape), np.uint8), 0
        for piece in (format.encode(fields) for part in parts for fields in part.pieces()):
            data[start : start + len(piece)] = piece
            start += len(piece)
        return Quantized(self.upload(data), wanted.shape, format, wanted.dtype)

    def needed_bytes(self, dtype: str) -> int:
        return self.weights.unread_bytes(NUMPY[dtype].itemsize)
