"""Joins a checkpoint's MXFP4 matrices in WarpNet's layout for that format."""

from collections.abc import Sequence

import numpy as np

from warpnet.checkpoint.packed import PackedMxfp4
from warpnet.core.dtypes import Array
from warpnet.formats.mxfp4 import MXFP4, Blocks


def mxfp4_data(parts: Sequence[PackedMxfp4]) -> Array:
    """The data of the parts' rows, one after another."""
    data = np.empty(MXFP4.data_shape((sum(part.shape[0] for part in parts), parts[0].shape[1])), np.uint8)
    pieces, start = (piece for part in parts for piece in part.pieces()), 0
    if any(part.shape[0] % MXFP4.block_rows for part in parts):  # then a band may have rows of two parts
        return MXFP4.encode(Blocks(*map(np.concatenate, zip(*pieces, strict=True))))
    for bands in map(MXFP4.encode, pieces):
        data[start : start + len(bands)] = bands
        start += len(bands)
    return data
