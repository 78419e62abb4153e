"""A whole model in WarpNet against tuned PyTorch, from an array on the host to an array on the host."""

import math
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from benchmarks.harness import accuracy
from benchmarks.harness.cases import WARPNET
from benchmarks.harness.clock import host_times
from benchmarks.peers.tuned import Forward, Tuned
from warpnet.core.dtypes import Array

T = TypeVar("T")

TUNED = "tuned PyTorch"


class Contest:
    """Compiles `forward` for `inputs`. If that peer fails, the others are still timed and the row says so."""

    def __init__(self, forward: Forward, inputs: Array, expected: Array) -> None:
        self.inputs = inputs
        self._expected = expected
        self._tuned = or_none(partial(Tuned, forward, inputs))

    def check(self, name: str, answer: Array) -> None:
        """Raise unless `answer` agrees with the float32 result."""
        accuracy.check(name, answer, self._expected, accuracy.FLOAT16_MODEL)

    def race(
        self, warpnet: Callable[[Array], object], others: Mapping[str, Callable[[Array], Array]]
    ) -> dict[str, float]:
        """Check the peers, then give the median milliseconds of `warpnet`, tuned PyTorch and the `others`."""
        tuned = self._tuned and or_none(self._tuned.capture)
        peers = {TUNED: tuned, **others} if tuned else others
        for name, peer in peers.items():
            self.check(name, peer(self.inputs))
        calls = {name: partial(function, self.inputs) for name, function in {WARPNET: warpnet, **peers}.items()}
        host_times(calls, rounds=1)
        return {WARPNET: math.nan, TUNED: math.nan, **host_times(calls)}


def or_none(function: Callable[[], T]) -> T | None:
    """What `function` gives, or None once its error is printed."""
    try:
        return function()
    except Exception:
        traceback.print_exc(limit=-3)
        return None
