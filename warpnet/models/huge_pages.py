"""Gathers a decoder's matrices in huge pages of host memory, from which a step reads them about a sixth faster.

NumPy asks Linux for huge pages under each array of 4 MiB or more. Smaller arrays, and mapped files, have none.
"""

import numpy as np

from warpnet.checkpoint.mapped import release
from warpnet.core.dtypes import Array

_NUMPY_HUGE_BYTES, _SLAB_BYTES, _PIECE_BYTES = 1 << 22, 1 << 25, 1 << 22
_MOST_BYTES = 1 << 30  # so that a large model still loads at once, and stays in its file
_CACHE_LINE = 64


class HugePages:
    """Copies arrays into slabs, each of which lasts as long as any array in it."""

    def __init__(self) -> None:
        self._slab = self._free = np.empty(0, np.uint8)
        self._copied = 0

    def holding(self, array: Array) -> Array:
        """A flat array itself, or a copy of it that is quicker to read."""
        is_mapped = not array.flags.writeable
        is_huge = not is_mapped and (array.nbytes >= _NUMPY_HUGE_BYTES or np.may_share_memory(array, self._slab))
        if is_huge or self._copied + array.nbytes > _MOST_BYTES:
            return array
        if len(self._free) < array.nbytes + _CACHE_LINE:
            self._slab = self._free = np.empty(max(array.nbytes + _CACHE_LINE, _SLAB_BYTES), np.uint8)
        start = -self._free.ctypes.data % _CACHE_LINE
        copy, self._free = self._free[start : start + array.nbytes], self._free[start + array.nbytes :]
        for first in range(0, array.nbytes, _PIECE_BYTES):
            copy[first : first + _PIECE_BYTES] = piece = array.view(np.uint8)[first : first + _PIECE_BYTES]
            release(piece)
        self._copied += array.nbytes
        return copy.view(array.dtype)
