"""The cache and histories of one decoder step, laid out by hand."""

import numpy as np

from warpnet.core import paging
from warpnet.core.operands import Sequences
from warpnet.core.paging import PAGE_TOKENS, Cache, Histories

STRAY_ID = 2**30  # fills unused places, so that a kernel which reads one goes far out of bounds


class Step:
    """`spans` holds each sequence's numbers of cached and of new tokens. There is room for `spare` more sequences.

    The step is a decoding one if every sequence brings one token and there is no `padding`. `order` is how pages lie:
    "shuffled", "consecutive", or "shared", where all sequences with a whole cached page start with the same one.
    """

    def __init__(self, make, spans, spare=0, padding=0, order="shuffled"):
        self.make, self.spans, self.count = make, spans, len(spans) + spare
        self.decoding = not padding and all(new == 1 for _, new in spans)
        self.live = sum(new for _, new in spans)
        self.padding = spare if self.decoding else padding
        starts = np.cumsum([0, *(new for _, new in spans)]).tolist()
        self.rows_of = list(map(slice, starts, starts[1:]))
        self._table = [len(spans), max(new for _, new in spans), 0, *starts, *[0] * spare]

        firsts = np.cumsum([0, *(-(-sum(span) // PAGE_TOKENS) for span in spans)])
        self.page_count = int(firsts[-1]) + 2
        numbers = np.arange(self.page_count) if order == "consecutive" else make.random.permutation(self.page_count)
        self.pages = np.split(numbers[:-2], firsts[1:-1])
        for pages, (cached, _) in zip(self.pages, spans, strict=True):
            if order == "shared" and cached >= PAGE_TOKENS:
                pages[0] = numbers[-1]

        self.slots = make.random.permutation(self.count + 2)[: len(spans)]
        self.latest = make.random.integers(1, 1000, self.count + 2)
        self.tokens = np.full((self.page_count, PAGE_TOKENS), STRAY_ID)
        self.rows = np.zeros((self.count, paging.COLUMNS), np.int32)
        self.rows[: len(spans), paging.LENGTH] = list(map(sum, spans))
        self.rows[: len(spans), paging.FIRST_PAGE] = firsts[:-1]

    def places(self, index, start=0, stop=None):
        """The pages and their rows that hold a range of one sequence's places."""
        places = np.arange(sum(self.spans[index]))[start:stop]
        return self.pages[index][places // PAGE_TOKENS], places % PAGE_TOKENS

    def set_sampling(self, index, temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, penalty=1.0, seed=0):
        row = self.rows[index]
        row[paging.TOP_K] = top_k
        row.view(np.float32)[paging.TEMPERATURE : paging.PENALTY + 1] = temperature, top_p, min_p, penalty
        row.view(np.uint32)[[paging.SEED_HIGH, paging.SEED_LOW]] = divmod(seed, 2**32)

    def operands(self, keys_values=None):
        """The `Cache` and `Histories`."""
        if keys_values is None:
            keys_values = np.zeros((self.page_count, 1, 2, PAGE_TOKENS, 1))
        self.rows[: len(self.spans), paging.SLOT] = self.slots
        pages, room = np.concatenate(self.pages), 8
        while room < len(pages):
            room *= 4
        arrays = self.tokens, self.latest, self._table, self.rows, np.pad(pages, (0, room - len(pages)))
        tokens, latest, table, rows, pages = (self.make.tensor(array, "int32") for array in arrays)
        histories = Histories(Sequences(self.count, table), rows, pages, self.decoding)
        return Cache(self.make.tensor(keys_values), tokens, latest), histories
