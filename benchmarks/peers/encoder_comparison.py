"""A whole model in WarpNet against tuned PyTorch, from an array on the host to an array on the host."""

import math
import traceback
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from benchmarks.harness import accuracy
from benchmarks.harness.cases import WARPNET
from benchmarks.harness.host_timing import host_times, sustained_times
from benchmarks.peers.tuned_encoder import Forward, Tuned

T = TypeVar("T")
Function = Callable[[np.ndarray], Any]

TUNED = "tuned PyTorch"


class Comparison:
    """Compiles `forward` for `inputs`. If that peer fails, the others are still timed and the row says so."""

    def __init__(self, forward: Forward, inputs: np.ndarray, expected: np.ndarray) -> None:
        self.inputs = inputs
        self._expected = expected
        self._compiled = or_none(partial(Tuned, forward, inputs))

    def check(self, name: str, answer: np.ndarray) -> None:
        """Raise unless `answer` agrees with the float32 result."""
        accuracy.check(name, answer, self._expected, accuracy.FLOAT16_MODEL)

    def race(self, warpnet: Function, others: Mapping[str, Function]) -> dict[str, float]:
        """The median milliseconds of `warpnet`, tuned PyTorch and the `others`, in short turns."""
        calls = self._checked_calls(warpnet, others)
        host_times(calls, rounds=1)
        return {WARPNET: math.nan, TUNED: math.nan, **host_times(calls)}

    def race_sustained(self, warpnet: Function) -> dict[str, float]:
        """The mean milliseconds of `warpnet` and tuned PyTorch, each under a load that keeps the card hot."""
        return {WARPNET: math.nan, TUNED: math.nan, **sustained_times(self._checked_calls(warpnet, {}))}

    @cached_property
    def _tuned(self) -> Function | None:
        return self._compiled and or_none(self._compiled.capture)

    def _checked_calls(self, warpnet: Function, others: Mapping[str, Function]) -> dict[str, Callable[[], object]]:
        peers = {TUNED: self._tuned, **others} if self._tuned else others
        for name, peer in peers.items():
            self.check(name, peer(self.inputs))
        return {name: partial(function, self.inputs) for name, function in {WARPNET: warpnet, **peers}.items()}


def or_none(function: Callable[[], T]) -> T | None:
    """What `function` gives, or None once its error is printed."""
    try:
        return function()
    except Exception:
        traceback.print_exc(limit=-3)
        return None
