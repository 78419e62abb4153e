"""Builds a decoder from weights that another program quantised. They stay packed, and are never quantised again."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from warpnet.checkpoint.foreign_fp8 import Fp8Weights
from warpnet.checkpoint.keys import warn
from warpnet.checkpoint.packed import Packed, PackedMxfp4, PackedWeights, row_slices
from warpnet.core.dtypes import NUMPY, Array
from warpnet.core.operands import Matrix
from warpnet.core.tensor import Shape
from warpnet.errors import UnsupportedError
from warpnet.formats import INT4, INT8
from warpnet.formats.banded import BAND_ROWS, TILE_COLUMNS, Banded
from warpnet.formats.grouped import Grouped
from warpnet.formats.tiled import Tiled
from warpnet.models import Network
from warpnet.models.builder import Builder
from warpnet.models.registry import build_network, is_decoder
from warpnet.models.sources import Wanted, WeightSource
from warpnet.quantize.foreign_fp8 import Fp8Source
from warpnet.quantize.mxfp4 import mxfp4_data
from warpnet.quantize.repacking import RepackingSource

_MOST_THREADS = 8
# The weights that a thread repacks at a time for a GPU. With fewer, the threads mostly wait for the GIL. The CPU keeps
# to smaller pieces, since their memory would count beside its weights.
_GPU_PIECE = 1 << 21
_MANY_WEIGHTS = 1 << 27  # of one matrix, from which on unpacking them is worth a warning


def build_foreign(plain: Builder, quantize: str | None) -> Network:
    """The network. `quantize` is what the user asked for."""
    if quantize:
        raise UnsupportedError(
            f"{plain.weights.source} is in {plain.weights.quantized_by} already; leave quantize out, "
            f"or load unquantised weights for {quantize}"
        )
    if not is_decoder(plain.config):  # an encoder's weights are few, and are unpacked as they load
        return build_network(plain)
    source = (Fp8Source if isinstance(plain.weights, Fp8Weights) else ForeignSource)(plain.source)
    source.at_once = plain.defers  # then each matrix is asked for only when it is to be split
    network = build_network(replace(plain, source=source))
    if not plain.defers:
        plain.weights.finish()
        source.repack()
    return network


class ForeignSource(RepackingSource):
    """Moves the codes and scales of each quantised matrix into a layout of WarpNet's."""

    weights: PackedWeights

    def __init__(self, inner: WeightSource) -> None:
        super().__init__(inner)
        self.format = self.weights.any_format

    def matrix(self, wanted: Wanted) -> Matrix:
        found = [self.weights.packed(name, shape) for name, shape in wanted.parts.items()]
        if len(floats := [part for part in found if isinstance(part, PackedMxfp4)]) == len(found) and not wanted.table:
            return self.deferred(wanted, floats[0].format, partial(mxfp4_data, floats))
        parts = [part for part in found if isinstance(part, Packed)]
        if len(parts) < len(found) or len({part.format.places for part in parts}) > 1:
            if sum(math.prod(part.shape) for part in found if part) >= _MANY_WEIGHTS:
                warn(
                    f"{self.weights.source} has matrices that run as one but differ in type or act-order, so they are "
                    f"unpacked to {wanted.dtype}, which takes several times the memory"
                )
            return self.inner.matrix(wanted)  # only floats hold every part exactly
        grouped = Grouped.holding([part.format for part in parts])
        format: Banded | Grouped | Tiled | None = _banded(grouped, wanted)
        order = None
        if not format and self.backend.traits.shares_host_memory:
            format = grouped
        elif not format and not (format := Tiled.of(grouped, wanted.shape[1])):
            raise UnsupportedError(
                f"{self.weights.source}: {wanted.name} is in groups of {grouped.block} columns, and a GPU takes "
                "multiples of 32; use device='cpu', or load unquantised weights with quantize='int4' or 'int8'"
            )
        if isinstance(format, Tiled) and grouped.places:
            places = np.frombuffer(grouped.places, np.int32)
            order = self.upload(np.stack([np.argsort(places).astype(np.int32), places]))
        on_cpu, (rows, columns) = self.backend.traits.shares_host_memory, wanted.shape
        slices = list(row_slices(rows, columns) if on_cpu else row_slices(rows, columns, _GPU_PIECE))
        return self.deferred(wanted, format, partial(_repacked, parts, grouped, format, wanted.shape, slices), order)

    def needed_bytes(self, dtype: str) -> int:
        return self.weights.unread_bytes(NUMPY[dtype].itemsize)


def _repacked(
    parts: list[Packed], grouped: Grouped, format: Banded | Grouped | Tiled, shape: Shape, slices: list[slice]
) -> Array:
    """The data of the stacked parts, which several threads make a few bands at a time."""
    data, ends = np.empty(format.data_shape(shape), np.uint8), list(accumulate(part.shape[0] for part in parts))

    def repack(rows: slice) -> None:
        pieces = (
            part.read(slice(max(rows.start - start, 0), min(rows.stop, end) - start))
            for part, start, end in zip(parts, [0, *ends], ends, strict=False)
            if start < rows.stop and rows.start < end
        )
        band = rows.start // BAND_ROWS
        for fields in grouped.whole_bands(pieces):
            piece = format.encode(fields.codes, fields.scale) if isinstance(format, Banded) else format.encode(fields)
            data[band : band + len(piece)] = piece
            band += len(piece)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        list(threads.map(repack, slices))
    return data


def _banded(format: Grouped, wanted: Wanted) -> Banded | None:
    """WarpNet's own format, which has the fastest kernels, if it holds these weights exactly in about as few bits."""
    if (format.fields, format.floats, format.places) != (("scale",), "bfloat16", b""):
        return None
    if (format.low, format.high) == (-128, 127) and format.block == wanted.shape[1]:
        return INT8
    is_int4 = (format.low, format.high) == (-8, 7) and format.block % TILE_COLUMNS == 0
    return INT4 if is_int4 and not wanted.table else None  # the CPU's kernels for tables are int8's
