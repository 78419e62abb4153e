"""A decoder's cache: addresses for all that it could need, and memory for what it has needed so far.

Layers with the same window form a *group*, which has its own pager and block table, so that a sliding window can free
the pages behind it. Group 0 keeps whole sequences, even if no layer does, since its pages also hold the token ids.
Within a group, layers whose keys have the same width and dtype share a *pool*.

Recurrent layers form one last group, whose pager deals out slots in place of pages.
"""

import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import le, mul
from typing import NamedTuple

import numpy as np

from warpnet.core import dtypes
from warpnet.core.backend import Backend
from warpnet.core.paging import PAGE_TOKENS, BlockTable, KVState, PagedKV, pages_for
from warpnet.core.recurrence import SNAPSHOTS, RecurrentState, SlotState
from warpnet.core.tensor import Shape, Tensor
from warpnet.engine.pager import Pager
from warpnet.errors import OutOfMemoryError

_MOST_PAGES = 1 << 16
_LONG_TOKENS, _LEAST_CHUNK_TOKENS = 32768, 1024
_KEPT_BYTES, _KEPT_TOKENS = 1 << 30, 32768  # the cache does not grow while it keeps more than this only for reuse


class Pool(NamedTuple):
    """The layers of a group that are stored together."""

    group: int
    page_shape: Shape
    dtype: str

    @property
    def page_bytes(self) -> int:
        """For all its layers."""
        return dtypes.nbytes(self.page_shape, self.dtype)


class CacheTensors(NamedTuple):
    """All the state that a step's ops change."""

    tokens: Tensor
    """As `TokenHistory`'s."""
    rejected: Tensor
    """As `ops.Accept`'s."""
    pools: Sequence[Tensor]


class CacheLayout:
    """Sorts the layers' states into groups and pools, for steps with up to `most_drafts` drafts.

    With `fp8`, keys and values go to an FP8 cache; see `PagedKV`.
    """

    def __init__(self, states: Sequence[KVState | RecurrentState], most_drafts: int = 0, fp8: bool = False) -> None:
        self._fp8 = fp8
        self.windows = list(dict.fromkeys([None, *(state.window for state in states if isinstance(state, KVState))]))
        self.recurrent, self._most_drafts = any(isinstance(state, RecurrentState) for state in states), most_drafts
        layers: Counter[tuple[int, Shape, str]] = Counter()
        self._places: dict[KVState | RecurrentState, tuple[int, int]] = {}
        for state in states:
            kind = self._kind(state)
            layers[kind] += 1
            self._places[state] = list(layers).index(kind), layers[kind] - 1
        self.pools = [Pool(group, (count, *shape), dtype) for (group, shape, dtype), count in layers.items()]

    def _kind(self, state: KVState | RecurrentState) -> tuple[int, Shape, str]:
        """The layer's group, and the shape and dtype of its part of a page."""
        if isinstance(state, RecurrentState):
            return len(self.windows), (state.heads.count, state.heads.record_size(self._most_drafts)), "float32"
        return (
            self.windows.index(state.window),
            (2, PAGE_TOKENS, state.heads.widths[1]),
            "uint8" if self._fp8 else state.dtype,
        )

    def page_bytes(self, group: int) -> int:
        """The keys and values in one page of a group."""
        return sum(pool.page_bytes for pool in self.pools if pool.group == group)

    def chunk_tokens(self, most: int) -> int:
        """How many tokens of one prompt a step should take, up to `most`.

        A window's group holds a whole chunk besides the window. Where most layers have one, a full step's chunk would
        take more memory than a long sequence needs in all.
        """
        whole, *windowed = map(self.page_bytes, range(len(self.windows)))
        needed = whole * _LONG_TOKENS + sum(map(mul, windowed, self.windows[1:]))
        while whole and most > _LEAST_CHUNK_TOKENS and most * sum(windowed) > needed // 6:
            most //= 2
        return most

    def caches(self, tensors: CacheTensors, tables: Sequence[BlockTable]) -> dict[KVState, PagedKV]:
        """Each attention layer's view of the cache, for a step with these block tables."""
        return {
            state: PagedKV(tensors.pools[pool], layer, tables[self.pools[pool].group])
            for state, (pool, layer) in self._places.items()
            if isinstance(state, KVState)
        }

    def slots(
        self, tensors: CacheTensors, lengths: Tensor, slots: Tensor, drafts: int
    ) -> dict[RecurrentState, SlotState]:
        """Each recurrent layer's view of it; see `SlotState`."""
        return {
            state: SlotState(tensors.pools[pool], layer, self._most_drafts, lengths, slots, drafts)
            for state, (pool, layer) in self._places.items()
            if isinstance(state, RecurrentState)
        }


class Cache:
    """The memory and the pagers for up to `sequences` sequences. `room(nbytes)` is how many more it may take."""

    def __init__(
        self, layout: CacheLayout, backend: Backend, max_tokens: int, sequences: int, room: Callable[[int], int]
    ) -> None:
        self.layout, self._backend, self._room = layout, backend, room
        groups, paged = range(len(layout.windows) + layout.recurrent), len(layout.windows)
        self._page_bytes = [layout.page_bytes(group) for group in groups]
        sizes = [sum(self._page_bytes[:paged])] * paged + self._page_bytes[paged:]
        most_kept = [min(_KEPT_BYTES // max(nbytes, 1), _KEPT_TOKENS // PAGE_TOKENS) for nbytes in sizes]
        each = [pages_for(max_tokens) + 1 if group < paged else 2 + SNAPSHOTS for group in groups]
        wanted = [min(sequences * each[group] + most_kept[group], _MOST_PAGES) for group in groups]
        addresses = backend.reservable_bytes() // sum(map(bool, self._page_bytes))
        self._capacities = [
            max(min(wanted[group], addresses // max(self._page_bytes[group], 1)), 1) for group in groups
        ]
        self._reservations = [
            backend.reserve((self._capacities[pool.group], *pool.page_shape), pool.dtype) for pool in layout.pools
        ]
        shapes = (self._capacities[0], PAGE_TOKENS), (sequences,)
        tokens, rejected = (backend.upload(np.zeros(shape, np.int32), lasting=True) for shape in shapes)
        self.tensors = CacheTensors(tokens, rejected, [reservation.tensor for reservation in self._reservations])
        # A cycle of references would keep the memory until the next collection.
        self.pagers = [Pager(partial(Cache._grow, weakref.proxy(self), group), most_kept[group]) for group in groups]

    @property
    def nbytes(self) -> int:
        """The memory that keys, values and recurrent state have been given."""
        return sum(pager.total * nbytes for pager, nbytes in zip(self.pagers, self._page_bytes, strict=True))

    @property
    def held_pages(self) -> int:
        """The pages of keys and values, and the slots, that sequences hold."""
        return sum(pager.held for pager, nbytes in zip(self.pagers, self._page_bytes, strict=True) if nbytes)

    def could_hold(self, tokens: int) -> bool:
        """Whether a sequence of this length would fit if it were alone."""
        totals = (pager.total for pager in self.pagers)
        return all(map(le, self._least_pages(tokens), totals)) or tokens <= self._most_tokens()

    def rearrange(self, least: int, wanted: int) -> bool:
        """Clear the cache, and share its memory among the groups as one sequence of `least` to `wanted` tokens needs.

        If that cannot be done, it stays clear.
        """
        self.clear()
        if (tokens := min(wanted, self._most_tokens())) < least:
            return False
        for group, count in enumerate(self._least_pages(tokens)):
            if not self._commit(group, count):
                self.clear()
                return False
            self.pagers[group].extend(count)
        return True

    def no_room(self, tokens: int) -> OutOfMemoryError:
        """The error for a sequence that needs more pages than can be had."""
        most = self._most_tokens()
        room = f"has room for {most:,} tokens ({self._least_bytes(most):,} bytes)"
        return OutOfMemoryError(
            f"a sequence of {tokens:,} tokens needs {self._least_bytes(tokens + 1):,} bytes of cache, and "
            f"{self._backend.name} {room if most <= tokens else 'refused them'}; shorten the prompt or the reply, "
            "free some memory, or raise max_memory if it is set"
        )

    def clear(self) -> None:
        """Give all memory back, and forget what it held. No sequence may hold a page."""
        for pager in self.pagers:
            pager.clear()
        for reservation in self._reservations:
            reservation.release()

    def _least_pages(self, tokens: int) -> list[int]:
        """What a sequence needs in each group. A window may begin in the middle of a page."""
        whole = pages_for(tokens)
        pages = [whole if window is None else min(whole, pages_for(window - 1) + 1) for window in self.layout.windows]
        return pages + [1] * self.layout.recurrent

    def _least_bytes(self, tokens: int) -> int:
        return sum(map(mul, self._least_pages(tokens), self._page_bytes))

    def _most_tokens(self) -> int:
        """No longer sequence could fit, even alone."""
        room = self.nbytes + max(self._room(self.nbytes), 0)

        def too_long(tokens: int) -> bool:
            return self._least_bytes(tokens) > room or not all(map(le, self._least_pages(tokens), self._capacities))

        lengths = range(PAGE_TOKENS, (self._capacities[0] + 1) * PAGE_TOKENS, PAGE_TOKENS)
        return bisect_left(lengths, True, key=too_long) * PAGE_TOKENS

    def _commit(self, group: int, pages: int) -> bool:
        try:
            for pool, reservation in zip(self.layout.pools, self._reservations, strict=True):
                if pool.group == group:
                    reservation.commit(pages * pool.page_bytes)
        except OutOfMemoryError:  # another process has been quicker
            return False
        return True

    def _grow(self, group: int, least: int, wanted: int) -> int:
        """A `Pager`'s `grow`."""
        pages, page_bytes, most = self.pagers[group].total, self._page_bytes[group], self._capacities[group]
        if page_bytes and pages < most:
            room = self._room(self.nbytes)
            most = min(most, pages + room // page_bytes)
            if group == len(self.layout.windows):  # a rush of short prompts must leave their replies room for pages
                most = min(most, max((self.nbytes + room) // (2 * page_bytes), 1))
        spare = max(pages // 8, self._backend.traits.cache_growth_bytes // max(page_bytes, 1))
        if len(self.layout.windows) > 1 and self._page_bytes[0]:  # what one group takes early, another cannot use
            spare //= 8
        for count in (min(max(wanted, pages + spare), most), least):
            if max(least, pages + 1) <= count <= most and self._commit(group, count):
                return count
        return pages
