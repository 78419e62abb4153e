"""Shares a device's memory between a decoder's scratch and its cache, and lists the shapes to compile ahead."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product

from warpnet.core.backend import Backend, StepRunner
from warpnet.engine.step import StepShape

_SCRATCH_SHARE = 6  # the largest step's scratch takes at most this fraction of the memory, if a smaller step can do
_LEAST_STEP_TOKENS, _LEAST_SEQUENCES = 128, 8
_PAGES_EACH = 64  # in the shapes that stand by: 4,096 tokens for each sequence


class Budget:
    """The scratch of the largest step is set aside from the start, so the cache's room never depends on what has run.

    `most_bytes` bounds the two together.
    """

    def __init__(self, backend: Backend, runner: StepRunner, most_bytes: int | None) -> None:
        self._backend, self._runner, self._most_bytes = backend, runner, most_bytes
        self._free = backend.committable_bytes()
        self._headroom = min(backend.traits.headroom_bytes, self._free // 16)
        self.step_tokens, self.sequences = backend.traits.step_tokens, backend.traits.step_sequences
        self.scratch_bytes = 0

    @property
    def largest(self) -> StepShape:
        """The shape of a full step."""
        return StepShape(self.sequences, _PAGES_EACH * self.sequences, self.step_tokens)

    def fit(self, scratch_bytes: Callable[[StepShape], int]) -> None:
        """Make steps smaller until their scratch leaves most of the memory to the cache."""
        memory = self._free if self._most_bytes is None else min(self._free, self._most_bytes)
        self.scratch_bytes = scratch_bytes(self.largest)
        while self.scratch_bytes * _SCRATCH_SHARE > memory and self.step_tokens > _LEAST_STEP_TOKENS:
            self.step_tokens, self.sequences = self.step_tokens // 2, max(self.sequences // 2, _LEAST_SEQUENCES)
            self.scratch_bytes = scratch_bytes(self.largest)

    def room(self, cache_bytes: int) -> int:
        """How many more bytes a cache of this size may take."""
        promised = max(self.scratch_bytes - self._runner.scratch_bytes, 0)
        free = self._backend.committable_bytes() - self._headroom - promised
        return free if self._most_bytes is None else min(free, self._most_bytes - self.scratch_bytes - cache_bytes)

    def standby_shapes(self, depths: Sequence[int]) -> Iterator[StepShape]:
        """A few shapes that between them hold most steps without much waste."""
        rewinds = bool(depths)
        for count in (1, 8, 32, 128):
            if count < self.sequences:
                yield StepShape(count, _PAGES_EACH * count, rewinds=rewinds)
        for count, depth in product((8, 32), depths):
            if count * (1 + depth) <= self.sequences:
                yield StepShape(count, _PAGES_EACH * count, 0, depth, True)
        for count, tokens in ((32, 128), (32, 512), (128, 1024), (128, 4096)):
            if count <= self.sequences and tokens < self.step_tokens:
                yield StepShape(count, _PAGES_EACH * count, tokens, rewinds=rewinds)
        yield self.largest._replace(rewinds=rewinds)

    def usual_shapes(self, depths: Sequence[int]) -> Iterator[StepShape]:
        """The shapes that a server meets first: decodes of each size, short prompts, and every option at once."""
        counts = [count for count in (1, 2, 4, *range(8, 65, 8)) if count <= self.sequences]
        for count in counts:
            yield from (StepShape(count, pages * count) for pages in (1, _PAGES_EACH))
        for tokens in (16, 32, 64, *range(128, min(self.step_tokens, 512) + 1, 64)):
            yield from (StepShape(count, 1, tokens) for count in (1, 8))
        for depth in depths:
            yield from (StepShape(1, pages, 0, depth, True) for pages in (1, _PAGES_EACH))
        for shape in self.standby_shapes(depths):
            yield shape._replace(biases=1, logprobs=True, masked=True)
