"""The slots of one running sequence, in a model with recurrent layers; see `warpnet.core.recurrence`.

Such a layer can go on only from a place at which its state was copied to another slot, a *snapshot*. A snapshot lies at
the end of a page and is known by that page's key. Being as large as dozens of pages, it is taken at only two places:

- Shortly before the end of a prompt, for the chat's next turn and for the sequence itself after a preemption.
- Where a prompt leaves the pages of an earlier one, for the next that begins as they do.
"""

from collections.abc import Sequence

from warpnet.core.paging import PAGE_TOKENS
from warpnet.core.recurrence import Slots
from warpnet.engine.pager import Pager

_TAIL_TOKENS = 8  # a chat's prompt ends by opening the reply, which later turns often write otherwise
_LEAST_GAIN = 2  # the pages that a snapshot at a fork must save


class SequenceSlots:
    """`pager` deals out the slots. `keys` is the sequence's own list of its pages' keys, which grows."""

    def __init__(self, pager: Pager, keys: Sequence[bytes]) -> None:
        self._pager, self._keys = pager, keys
        self._wanted: list[int] = []  # the places of its snapshots
        self.next = Slots(-1, -1)
        """For the step that is being planned."""

    def usable(self, most: int) -> int:
        """The longest prefix, of up to `most` pages, that has a snapshot at its end."""
        return next((count for count in range(most, 0, -1) if self._pager.knows(self._keys[count - 1])), 0)

    def open(self, reused: int, known: int, tokens: int) -> bool:
        """Take a slot and hold the snapshot after `reused` pages, or return False. The cache has `known` pages."""
        if (held := self._pager.take(1, self._pager.find(self._keys[:reused][-1:]))) is None:
            return False
        self.next, last = Slots(held[-1], held[0]), (tokens - _TAIL_TOKENS) // PAGE_TOKENS
        fork = [known] if reused + _LEAST_GAIN <= known < last else []
        self._wanted = [count * PAGE_TOKENS for count in (*fork, last) if count > reused]
        return True

    def reach(self, start: int, stop: int) -> Slots:
        """Hear that the step takes these places of the prompt too. A snapshot is left out if no slot can be had."""
        for place in self._wanted:
            if start < place <= stop and not self._pager.knows(self._key(place)) and (taken := self._pager.take(1)):
                self.next = self.next._replace(snapshots=(*self.next.snapshots, (place, taken[0])))
        return self.next

    def settle(self) -> None:
        """Hear that the step is planned. Its sequences run side by side, so only later steps may use its snapshots."""
        own, source, snapshots = self.next
        for place, slot in snapshots:
            self._pager.publish(slot, self._key(place))
        self._pager.release([*(slot for _, slot in reversed(snapshots)), *({source} - {own})])
        self.next = Slots(own, own)

    def forget(self, first_place: int) -> None:
        """Stop its snapshots from being found, from those that have this place in them on."""
        for place in self._wanted:
            if first_place < place <= len(self._keys) * PAGE_TOKENS:
                self._pager.forget(self._pager.find([self._key(place)]))

    def release(self) -> None:
        """Let go of every slot."""
        own, source, snapshots = self.next
        self._pager.release([*(slot for _, slot in snapshots), *{source, own}])

    def _key(self, place: int) -> bytes:
        return self._keys[place // PAGE_TOKENS - 1]
