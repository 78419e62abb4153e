"""Host time per call, for functions that return with their answer on the host."""

import statistics
import time
from collections.abc import Callable, Mapping
from itertools import pairwise

Functions = Mapping[str, Callable[[], object]]


def host_times(functions: Functions, *, rounds: int = 6, turn_s: float = 0.05) -> dict[str, float]:
    """Median milliseconds for one call of each warm function. They take turns, each at least `turn_s` long."""
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            samples[name] += _turn(function, turn_s)
    return {name: 1000 * statistics.median(found) for name, found in samples.items()}


def sustained_times(functions: Functions, *, turn_s: float = 1.0) -> dict[str, float]:
    """Mean milliseconds for one call of each function, in turns long enough for a GPU to reach its power limit.

    A short turn of each heats the card first. The timed order is A B B A, so that further warming favours neither.
    """
    for function in functions.values():
        _turn(function, turn_s / 2)
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for name in [*functions, *reversed(list(functions))]:
        samples[name] += _turn(functions[name], turn_s)
    return {name: 1000 * statistics.fmean(found) for name, found in samples.items()}


def _turn(function: Callable[[], object], seconds: float) -> list[float]:
    """The duration of each call, made back to back for this long and at least once."""
    moments = [time.perf_counter()]
    while True:
        function()
        moments.append(time.perf_counter())
        if moments[-1] - moments[0] >= seconds:
            return [after - before for before, after in pairwise(moments)]
