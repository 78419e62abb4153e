"""Host time per call, for functions that return with their answer on the host."""

import statistics
import time
from collections.abc import Callable, Mapping


def host_times(
    functions: Mapping[str, Callable[[], object]], *, rounds: int = 6, turn_s: float = 0.05
) -> dict[str, float]:
    """Median milliseconds for one call of each warm function. They take turns, each at least `turn_s` long."""
    samples: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            end = time.perf_counter() + turn_s
            while True:
                before = time.perf_counter()
                function()
                after = time.perf_counter()
                samples[name].append(after - before)
                if after >= end:
                    break
    return {name: 1000 * statistics.median(found) for name, found in samples.items()}
