"""A model small enough to know the right answer of, behind a cache that checks every access."""

import zlib

from warpnet.core.paging import PAGE_TOKENS

VOCABULARY = 23
POISON = 1000  # a token after which the logits are not finite


def next_token(tokens, offset=0):
    """Depends on every token and on its place."""
    return -1 if POISON in tokens else zlib.crc32(bytes(tokens), offset) % VOCABULARY


def continuation(prompt, limit, end_ids=(), position_offset=lambda length: 0):
    """The prompt and all that follows it, without a cache."""
    tokens = list(prompt)
    while len(tokens) < limit and (len(tokens) == len(prompt) or tokens[-1] not in end_ids):
        tokens.append(next_token(tokens, position_offset(len(tokens))))
    return tokens


class Device:
    """Runs steps as the ops do. A place holds its token and its position offset."""

    def __init__(self):
        self.places, self.latest = {}, {}

    def run(self, entries):
        spans = [range(entry.length - len(entry.ids), entry.length) for entry in entries]
        for entry, span in zip(entries, spans, strict=True):
            written = {entry.pages[place // PAGE_TOKENS] for place in span}
            assert all(written.isdisjoint(other.pages) for other in entries if other is not entry)
        slots = [entry.slot for entry in entries if entry.slot >= 0]
        assert len(set(slots)) == len(slots)
        return [self._run_one(entry, span) for entry, span in zip(entries, spans, strict=True)]

    def _run_one(self, entry, span):
        def at(place):
            return entry.pages[place // PAGE_TOKENS], place % PAGE_TOKENS

        for place, token in zip(span, entry.ids, strict=True):
            self.places[at(place)] = self.latest[entry.slot] if token == -1 else token, entry.position_offset
        tokens, offsets = zip(*(self.places[at(place)] for place in range(entry.length)), strict=True)
        assert set(offsets) == {entry.position_offset}
        if entry.slot < 0:
            return 0
        token = next_token(tokens, entry.position_offset)
        self.latest[entry.slot] = max(token, 0)
        return token
