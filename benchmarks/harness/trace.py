"""Splits a device timeline into calls."""

from collections.abc import Iterable
from typing import NamedTuple

MARKER = "spin_kernel"  # what torch.cuda._sleep launches


class Activity(NamedTuple):
    """A kernel, copy or fill, in nanoseconds."""

    start: int
    end: int
    name: str


def call_times(activities: Iterable[Activity]) -> list[float]:
    """The microseconds of work between each two markers that have any.

    Gaps are left out, and time in which kernels overlap through dependent launch counts once. Work without a marker
    on both sides may be incomplete, so it is left out too.
    """
    times: list[float] = []
    opened, busy, reached = False, 0, 0
    for start, end, name in sorted(activities):
        if MARKER in name:
            if opened and busy:
                times.append(busy / 1000)
            opened, busy, reached = True, 0, start
        elif end > reached:
            busy += end - max(start, reached)
            reached = end
    return times


def split_calls(activities: Iterable[Activity], calls: int, kernels: int) -> list[list[Activity]] | None:
    """The kernels of each of several equal calls, less any that uploads the input. None if a record is missing."""
    found = sorted(item for item in activities if MARKER not in item.name and not item.name.startswith("Mem"))
    each, rest = divmod(len(found), calls)
    if rest or each - kernels not in (0, 1):
        return None
    return [found[end - kernels : end] for end in range(each, len(found) + 1, each)]
