"""Shares a device's memory between a decoder's scratch and its cache."""

from collections.abc import Callable

from warpnet.core.backend import Backend, StepRunner
from warpnet.engine.step import StepShape
from warpnet.errors import UnsupportedError

_SCRATCH_SHARE = 6  # the largest step's scratch takes at most this fraction of the memory, if a smaller step can do
_LEAST_STEP_TOKENS, _LEAST_SEQUENCES = 128, 8


class Budget:
    """The scratch of the largest step is set aside from the start, so the cache's room never depends on what has run.

    `most_bytes` bounds the two together.
    """

    def __init__(self, backend: Backend, runner: StepRunner, most_bytes: int | None) -> None:
        if most_bytes is not None and not backend.traits.reserves_lazily:
            raise UnsupportedError(
                f"max_memory: {backend.name} has no virtual memory management, so a decoder takes its cache at once "
                "and cannot keep to a ceiling; leave max_memory out"
            )
        self._backend, self._runner, self._most_bytes = backend, runner, most_bytes
        self._free = backend.committable_bytes()
        self._headroom = min(backend.traits.headroom_bytes, self._free // 16)
        self.step_tokens, self.sequences = backend.traits.step_tokens, backend.traits.step_sequences
        self.scratch_bytes = 0

    @property
    def largest(self) -> StepShape:
        """The shape of a full step."""
        return StepShape(self.sequences, self.sequences, self.step_tokens)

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
