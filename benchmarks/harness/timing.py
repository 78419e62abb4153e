"""Device time per call from CUPTI, for any number of functions in one profiler session."""

import functools
import math
import statistics
import sys
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.harness.trace import MARKER, Activity, call_times, split_calls

Key = TypeVar("Key", bound=Hashable)

# The profiler drops records that its clock places outside the session, so each session starts and ends with a pause
# and spare markers. These are the (seconds, markers) of each attempt.
_MARGINS = ((0.01, 64), (0.1, 512), (1.0, 4096))


def device_times(
    functions: Mapping[Key, Callable[[], object]], *, rounds: int = 5, repeats: int = 4
) -> dict[Key, float]:
    """Mean device microseconds for one call of each function, counting every kernel, copy and fill of the call.

    The functions take turns, `repeats` calls at a time, for one warm-up round and then `rounds` timed ones. A marker
    kernel follows each call, so calls never overlap. Each function must put work on the default stream. One that
    raises on its first call is reported on standard error and gets NaN.
    """
    working = [key for key, function in functions.items() if _runs(key, function)]
    order = [key for _ in range(1 + rounds) for key in working for _ in range(repeats)]
    samples: dict[Key, list[float]] = {key: [] for key in functions}
    warm_up = len(working) * repeats
    times = time_each([functions[key] for key in order])
    for key, microseconds in zip(order[warm_up:], times[warm_up:], strict=True):
        samples[key].append(microseconds)
    return {key: statistics.fmean(found) if found else math.nan for key, found in samples.items()}


def launch_times(calls: Sequence[Callable[[], object]], launches: int) -> list[list[float]]:
    """For calls of this many kernels each, the microseconds from each kernel's end to the next's; NaN for the first."""
    for pause, markers in _MARGINS:
        ends = sorted(activity.end for activity in _trace(calls, pause, markers) if MARKER not in activity.name)
        if len(ends) == len(calls) * launches:
            return (np.diff(np.reshape(ends, (-1, launches)) - ends[0], prepend=np.nan) / 1000).tolist()
    raise RuntimeError(f"the profiler saw {len(ends)} of {len(calls) * launches} kernels")


def replay_times(replays: Sequence[Callable[[], object]], rounds: int = 3) -> list[float]:
    """The median microseconds of each graph, by CUDA events, straight after another replay of itself."""
    spans = []
    for replay in [*replays] * rounds:
        spans.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        for event in spans[-1]:
            replay()
            event.record()
    torch.cuda.synchronize()
    milliseconds = np.reshape([began.elapsed_time(ended) for began, ended in spans], (rounds, -1))
    return (1000 * np.median(milliseconds, 0)).tolist()


def kernel_records(call: Callable[[], object], calls: int, kernels: int) -> list[list[Activity]]:
    """For each of `calls` runs of a function that waits for its own work, its `kernels` kernels in order."""
    call()
    for pause, markers in _MARGINS:
        activities = _trace([call] * calls, pause, markers)
        if found := split_calls(activities, calls, kernels):
            return found
    names = [activity.name[:60] for activity in sorted(activities) if MARKER not in activity.name]
    raise RuntimeError(f"the profiler saw {len(names)} records in {calls} calls of {kernels} kernels: {names[:4]}")


@functools.cache
def start() -> None:
    """Pay for starting CUDA, cuBLAS and CUPTI now rather than during the first measurement."""
    square = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda")
    _trace([lambda: square @ square], *_MARGINS[0])


def _runs(key: Hashable, function: Callable[[], object]) -> bool:
    try:
        function()
    except Exception as error:
        print(f"{key} did not run: {type(error).__name__}: {error}", file=sys.stderr)
        return False
    finally:
        torch.cuda.synchronize()
    return True


def time_each(calls: Sequence[Callable[[], object]]) -> list[float]:
    """The device microseconds of each call, made once and in this order."""
    for pause, markers in _MARGINS:
        times = call_times(_trace(calls, pause, markers))
        if len(times) == len(calls):
            return times
    raise RuntimeError(f"the profiler saw {len(times)} of {len(calls)} calls; each must work on the default stream")


def _trace(calls: Sequence[Callable[[], object]], pause: float, markers: int) -> list[Activity]:
    def margin() -> None:
        torch.cuda.synchronize()
        time.sleep(pause)
        for _ in range(markers):
            torch.cuda._sleep(1)

    with profile(activities=[ProfilerActivity.CUDA]) as session:
        margin()
        for call in calls:
            call()
            torch.cuda._sleep(1)
        margin()
    # The raw records: `session.events()` would spend far longer building a tree of Python objects.
    return [
        Activity(event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in session.profiler.kineto_results.events()
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation()
    ]
