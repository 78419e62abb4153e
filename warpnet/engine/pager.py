"""Who holds each page of the cache, and which full pages can be found again by what they hold."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence


class Pager:
    """A page is free, held by one or more sequences, or kept: held by none, but still known by its key.

    `grow(least, wanted)` gives memory to the first `wanted` pages or so, and returns how many have memory. It gives
    none if it cannot reach `least`. It is called only once no page is free, and at most `most_kept` would stay kept.
    """

    def __init__(self, grow: Callable[[int, int], int], most_kept: int) -> None:
        self._grow, self._most_kept = grow, most_kept
        self.clear()

    def clear(self) -> None:
        """Start again with no pages."""
        self._holders: list[int] = []
        self._free: list[int] = []
        self._kept: OrderedDict[int, None] = OrderedDict()  # the longest unused comes first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def total(self) -> int:
        """The number of pages that have memory."""
        return len(self._holders)

    @property
    def kept(self) -> int:
        """The number of pages that stay only in case their contents are wanted again."""
        return len(self._kept)

    @property
    def held(self) -> int:
        """The number of pages that sequences hold."""
        return len(self._holders) - len(self._free) - len(self._kept)

    def extend(self, total: int) -> None:
        """Hear that the first `total` pages have memory."""
        self._free[:0] = reversed(range(self.total, total))
        self._holders += [0] * (total - self.total)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the leading keys that are known."""
        found = []
        for key in keys:
            if (page := self._pages.get(key)) is None:
                break
            found.append(page)
        return found

    def knows(self, key: bytes) -> bool:
        """Whether some page has this key."""
        return key in self._pages

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the `shared` pages and `count` blank ones, and return them all; or hold none if there are too few."""
        spare = len(self._kept) - sum(page in self._kept for page in shared)
        if (lacking := count - len(self._free) - max(spare - self._most_kept, 0)) > 0:
            before = len(self._holders)
            self.extend(self._grow(before + count - len(self._free) - spare, before + lacking))
        if count > len(self._free) + spare:
            return None
        for page in shared:
            self._kept.pop(page, None)
        while len(self._free) < count:
            self.forget([next(iter(self._kept))])
        pages = [*shared, *(self._free.pop() for _ in range(count))]
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, key: bytes) -> None:
        """Make a held page, which the steps planned so far will leave full, known by `key` unless another page is."""
        if self._pages.setdefault(key, page) == page:
            self._keys[page] = key

    def forget(self, pages: Iterable[int]) -> None:
        """Stop these pages from being found."""
        for page in pages:
            if (key := self._keys.pop(page, None)) is not None:
                del self._pages[key]
            if page in self._kept:
                del self._kept[page]
                self._free.append(page)

    def release(self, pages: Sequence[int], *, keep: bool = True) -> None:
        """Let go of a sequence's pages. Its last are the first to be reused, since they are no use without the rest."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if not keep:
                self.forget([page])
            if page in self._keys:
                self._kept[page] = None
            else:
                self._free.append(page)
