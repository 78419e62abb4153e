"""The tables of one decoder step, laid out by hand."""

from itertools import takewhile

import numpy as np

from warpnet.core.operands import Sequences
from warpnet.core.ops.sample import Biases, Outputs
from warpnet.core.paging import PAGE_TOKENS, BlockTable, TokenHistory
from warpnet.core.sampling import BIAS_COLUMNS, DRAW, PARAMETER_COLUMNS, SKIP, Sampling

STRAY_ID = 2**30  # fills unused places, so that a kernel which reads one goes far out of bounds
AHEAD = 8  # places past each sequence's end have pages too, for the sampler and the drafts


class Step:
    """`spans` holds each sequence's numbers of cached and of new tokens. There is room for `spare` more sequences.

    The step has nothing but decodes if all bring the same few tokens and there is no `padding`; otherwise the leading
    sequences that bring one are its decodes. `order` is how pages lie: "shuffled", "consecutive", or "shared", where
    all sequences with a whole cached page start with the same one.
    """

    def __init__(self, make, spans, spare=0, padding=0, order="shuffled"):
        self.make, self.spans, self.count = make, spans, len(spans) + spare
        news = [new for _, new in spans]
        self.decoding = not padding and len(set(news)) == 1 and news[0] <= 8
        self.live = sum(news)
        self.padding = spare * news[0] if self.decoding else padding
        starts = np.cumsum([0, *news]).tolist()
        self.rows_of = list(map(slice, starts, starts[1:]))
        self._table = [len(spans), max(news), 0, *starts, *[0] * spare]
        self._decodes = len(list(takewhile(lambda new: new == 1, news)))

        self._firsts = firsts = np.cumsum([0, *(-(-(sum(span) + AHEAD) // PAGE_TOKENS) for span in spans)])
        self.page_count = int(firsts[-1]) + 2
        numbers = np.arange(self.page_count) if order == "consecutive" else make.random.permutation(self.page_count)
        self.pages = np.split(numbers[:-2], firsts[1:-1])
        for pages, (cached, _) in zip(self.pages, spans, strict=True):
            if order == "shared" and cached >= PAGE_TOKENS:
                pages[0] = numbers[-1]
        self.tokens = np.full((self.page_count, PAGE_TOKENS), STRAY_ID)
        self.samplings = [Sampling()] * len(spans)

    def places(self, index, start=0, stop=None):
        """The pages and their rows that hold a range of one sequence's places, by default up to its end."""
        places = np.arange(start, sum(self.spans[index]) if stop is None else stop)
        return self.pages[index][places // PAGE_TOKENS], places % PAGE_TOKENS

    def table(self, window=None):
        """The `BlockTable`, without the pages that a `window` has left behind."""
        tables = [pages.copy() for pages in self.pages]
        for pages, (cached, _) in zip(tables, self.spans, strict=True):
            pages[: max(cached + 1 - (window or cached + 1), 0) // PAGE_TOKENS] = -1
        pages, room = np.concatenate(tables), 8
        while room < len(pages):
            room *= 4
        lengths = list(map(sum, self.spans))
        tensors = self._ints(lengths, self.count), self._ints(self._firsts[:-1], self.count), self._ints(pages, room)
        if self.decoding:
            return BlockTable(Sequences(self.count), *tensors)
        return BlockTable(Sequences(self.count, self._ints(self._table)), *tensors, self._ints([self._decodes]))

    def history(self):
        return TokenHistory(self.make.tensor(self.tokens, "int32"), self.table())

    def parameters(self):
        rows = np.frombuffer(b"".join(sampling.row for sampling in self.samplings), np.int32)
        return self._ints(rows, self.count * PARAMETER_COLUMNS).reshape(self.count, -1)

    def biases(self):
        if not any(sampling.adjusts for sampling in self.samplings):
            return None
        starts = np.cumsum([0, *(len(sampling.biases) for sampling in self.samplings)])
        entries = np.frombuffer(b"".join(sampling.bias_rows for sampling in self.samplings), np.int32)
        entries = self._ints(entries, len(entries) + BIAS_COLUMNS).reshape(-1, BIAS_COLUMNS)
        return Biases(self._ints(starts, self.count + 1), entries)

    def outputs(self, targets=None):
        """For a mixed step in which each sequence's last row has logits; by default all draw."""
        if self.decoding:
            return None
        targets = [*(targets or [DRAW] * len(self.spans)), *[SKIP] * (self.count - len(self.spans))]
        return Outputs(self._ints([rows.stop - 1 for rows in self.rows_of], self.count), self._ints(targets))

    def _ints(self, values, size=0):
        return self.make.tensor(np.pad(values, (0, max(size - len(values), 0))), "int32")
