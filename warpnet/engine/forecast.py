"""The shapes of step that are worth compiling before they are needed."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from warpnet.core.paging import SHORT_PAGES, pages_for
from warpnet.engine.request import Request
from warpnet.engine.step import LONE_TOKENS, StepShape


class Forecast:
    """For an engine whose fullest step is `largest`, and which drafts at any of `depths`."""

    def __init__(self, largest: StepShape, depths: Sequence[int]) -> None:
        self._largest, self._depths = largest, depths
        self._foreseen: set[StepShape] = set()
        self._shared = False

    def standby(self) -> Iterator[StepShape]:
        """A few shapes that between them hold most steps."""
        for count in (1, 8, 32, 128):
            if count < self._largest.sequences:
                yield StepShape(count, count, rewinds=bool(self._depths), long=True)
        for count, depth in product((8, 32), self._depths):
            if count * (1 + depth) <= self._largest.sequences:
                yield StepShape(count, count, 0, depth, True, long=True)
        yield from self._mixed(((32, 128), (32, 512), (128, 1024), (128, 4096)))
        yield self._largest._replace(rewinds=bool(self._depths))

    def lone(self) -> Iterator[StepShape]:
        """What a request of up to 512 tokens needs when it is alone, the most urgent last."""
        yield from (StepShape(1, 1, tokens) for tokens in reversed(LONE_TOKENS) if tokens <= self._largest.tokens)
        for depth, long in product(self._depths, (True, False)):
            yield StepShape(1, 1, 0, depth, True, long=long)
            yield StepShape(1, 1, rewinds=True, long=long)
        yield from (StepShape(1, 1, long=long) for long in (True, False))

    def usual(self) -> Iterator[StepShape]:
        """What a server meets first: decodes of each size, short prompts, and every option at once."""
        yield from self.lone()
        for count, long in product((2, 4, *range(8, 65, 8)), (False, True)):
            if count <= self._largest.sequences:
                yield StepShape(count, count, long=long)
        yield from self._mixed(product((8,), (16, 32, 64, *range(128, 513, 64))))
        yield from self._between_standbys()
        for shape in self.standby():
            yield shape._replace(biases=1, logprobs=True, masked=True)

    def after(self, requests: Sequence[Request], sequences: int, callers: int) -> Iterator[StepShape]:
        """What these new requests will soon need, the most urgent last, unless it has been foreseen already.

        With them the engine has `sequences` sequences. As those end, its steps pass through every smaller size.
        """
        if callers > 1 and not self._shared:
            self._shared = True
            yield from self._between_standbys()
        sampling, count = requests[0].sampling, min(sequences, self._largest.sequences)
        options = StepShape(0, 0, 0, 0, False, sampling.adjusts, sampling.top_logprobs is not None, sampling.masked)
        for lengths in ([each.limit for each in requests], [len(each.tokens) + 1 for each in requests]):
            pages, long = pages_for(sum(lengths) // len(lengths)), pages_for(max(lengths)) > SHORT_PAGES
            fullest = options._replace(sequences=count, pages=count * pages, long=long).bucket()
            if count > 1 and fullest not in self._foreseen:
                self._foreseen.add(fullest)
                for fewer in (2, 4, *range(8, count, 8), count):
                    if fewer <= count:
                        yield options._replace(sequences=fewer, pages=fewer * pages, long=long)

    def _between_standbys(self) -> Iterator[StepShape]:
        """With these, a prompt that has to take a larger graph loses little."""
        yield from self._mixed(product((128,), (2048, 512, 256)))
        yield from self._mixed(product((32,), (3072, 2560, 2048, 1536, 768, 384, 256)))

    def _mixed(self, sizes: Iterable[tuple[int, int]]) -> Iterator[StepShape]:
        for count, tokens in sizes:
            if count <= self._largest.sequences and tokens < self._largest.tokens:
                yield StepShape(count, count, tokens, rewinds=bool(self._depths))
