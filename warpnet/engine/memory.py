"""A cache's memory: addresses for all that it could need, and memory for what it has needed so far."""

from contextlib import suppress

import numpy as np

from warpnet.core import dtypes
from warpnet.core.backend import Backend
from warpnet.core.paging import PAGE_TOKENS, Cache, pages_for
from warpnet.errors import OutOfMemoryError
from warpnet.models import DecoderNetwork

_MOST_PAGES = 1 << 16
_GPU_HEADROOM = 1 << 30  # left for activations, graphs and other models
_LEAST_GROWTH = 32 << 20  # each growth is a call to the driver
_KEPT_BYTES, _KEPT_TOKENS = 1 << 30, 32768


class CacheMemory:
    """The `cache` of `slots` sequences, whose first `pages` pages have memory."""

    def __init__(self, network: DecoderNetwork, backend: Backend, dtype: str, slots: int) -> None:
        page = network.layers, 2, PAGE_TOKENS, network.heads.widths[1]
        self._backend, self._page_bytes = backend, dtypes.nbytes(page, dtype)
        self.most_kept = min(_KEPT_BYTES // self._page_bytes, _KEPT_TOKENS // PAGE_TOKENS)
        """The cache does not grow while more pages than this are kept only for reuse."""
        free = backend.free_bytes()
        self._headroom = 0 if backend.name == "cpu" else min(_GPU_HEADROOM, free // 2)
        room = free // 2 if backend.name == "cpu" else free - self._headroom
        wanted = slots * pages_for(network.max_tokens) + self.most_kept
        self._capacity = max(min(room // self._page_bytes, wanted, _MOST_PAGES), 1)
        self._reservation = backend.reserve((self._capacity, *page), dtype)
        shapes = (self._capacity, PAGE_TOKENS), (slots,)
        tokens, latest = (backend.upload(np.zeros(shape, np.int32), lasting=True) for shape in shapes)
        self.cache = Cache(self._reservation.tensor, tokens, latest)
        self.pages = 0

    @property
    def nbytes(self) -> int:
        """The memory that keys and values have been given."""
        return self.pages * self._page_bytes

    def grow(self, count: int) -> int:
        """Give memory to `count` pages and some to spare, or to as many as there is room for. Returns `pages`."""
        if self.pages < self._capacity:
            most = min(self._capacity, self.pages + (self._backend.free_bytes() - self._headroom) // self._page_bytes)
            ample = max(count, self.pages + max(self.pages // 8, _LEAST_GROWTH // self._page_bytes))
            # The CPU's free bytes may be short only of addresses, which the reservation has already.
            hoped = self._capacity if self._backend.name == "cpu" else most
            for pages in (min(ample, hoped), min(count, hoped), min(count, most)):
                if self.pages < min(pages, count):
                    with suppress(OutOfMemoryError):
                        self._reservation.commit(pages * self._page_bytes)
                        self.pages = pages
        return self.pages

    def no_room(self, tokens: int) -> OutOfMemoryError:
        """The error for a sequence that needs more pages than can be had."""
        needed = pages_for(tokens) * self._page_bytes
        return OutOfMemoryError(
            f"a sequence of {tokens:,} tokens needs {needed:,} bytes of cache, and {self._backend.name} has room for "
            f"{self.pages * PAGE_TOKENS:,} tokens ({self.nbytes:,} bytes); shorten the prompt or the reply, or free "
            "memory and load the model again"
        )
