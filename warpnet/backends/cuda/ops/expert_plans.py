"""The kernels and schedules for the two projections of a mixture of experts.

`python -m tuning.sweep_experts` times the plans that the choices here rest on.
"""

from functools import lru_cache
from typing import NamedTuple

from warpnet.backends.cuda.interface import experts
from warpnet.backends.cuda.interface.common import HOPPER_SHARED_BYTES, PORTABLE_SHARED_BYTES
from warpnet.backends.cuda.interface.tiles import TILE_COLUMNS
from warpnet.backends.cuda.target import Target, ceil_div, round_up

ROW_BYTES = 2 * TILE_COLUMNS  # of x, in a stage


class Mixing(NamedTuple):
    """A problem. `readers` name the formats of the two stacks, and are empty if only the SIMT kernel takes them."""

    rows: int
    experts: int
    active: int
    width: int
    inner: int
    readers: tuple[str, ...]
    weight_bytes: tuple[int, ...]
    """Of 16 rows and 64 columns of each stack, in shared memory."""


class Schedule(NamedTuple):
    """One projection's fields of `ExpertParams`."""

    bands: int = 0
    split: int = 0
    stages: int = 0
    chunk: int = 1


class MixingPlan(NamedTuple):
    """A kind of kernel, the most places in a tile, and each projection's schedule. A lone plan has tiles of 1."""

    kernel: str
    tile_rows: int
    up: Schedule = Schedule()
    down: Schedule = Schedule()


def gathered(problem: Mixing, target: Target, tile_rows: int, up: Schedule, down: Schedule) -> MixingPlan:
    """The gathered kernel with these schedules, less the warps and stages that are of no use or do not fit."""
    room = HOPPER_SHARED_BYTES if target.hopper else PORTABLE_SHARED_BYTES

    def fitted(schedule: Schedule, k: int, weight_bytes: int) -> Schedule:
        (bands, split, stages, chunk), tile_bytes = schedule, weight_bytes + tile_rows * ROW_BYTES
        split = max(min(split, experts.GATHERED_MAX_WARPS // bands), 1)
        while chunk > 1 and (k < 2 * split * chunk * TILE_COLUMNS or 2 * bands * split * chunk * tile_bytes > room):
            chunk //= 2
        chunks = ceil_div(k, chunk * TILE_COLUMNS)
        split = min(split, chunks)
        stages = min(stages, 1 + ceil_div(chunks, split), room // (bands * split * chunk * tile_bytes))
        return Schedule(bands, split, stages, chunk)

    up_bytes, down_bytes = problem.weight_bytes
    return MixingPlan(
        "gathered", tile_rows, fitted(up, problem.width, up_bytes), fitted(down, problem.inner, down_bytes)
    )


def wgmma(tile_rows: int) -> MixingPlan:
    """Hopper's kernel, with the deepest ring that fits."""
    stage_bytes = (experts.HOPPER_GROUPED_WEIGHT_ROWS + tile_rows) * ROW_BYTES
    schedule = Schedule(stages=min((HOPPER_SHARED_BYTES - 1024) // stage_bytes, experts.HOPPER_GROUPED_MAX_STAGES))
    return MixingPlan("wgmma", tile_rows, schedule, schedule)


def _lone(problem: Mixing, target: Target) -> MixingPlan:
    if problem.readers[0] == "plain":
        return gathered(problem, target, 1, Schedule(2, 4, 2, 2), Schedule(problem.active, 2, 2, 2))
    return gathered(problem, target, 1, Schedule(2, 4, 3, 4), Schedule(problem.active, 2, 3, 4))


def _few(problem: Mixing, target: Target) -> MixingPlan:
    """A long inner size makes few blocks, which then need more warps to keep memory busy."""
    split = ceil_div(problem.inner, 2048)
    if problem.readers[0] == "plain":
        return gathered(problem, target, experts.GATHERED_ROWS, Schedule(2, 2, 3, 2), Schedule(2, max(split, 2), 2, 2))
    return gathered(problem, target, experts.GATHERED_ROWS, Schedule(2, 2, 2, 4), Schedule(2, split, 2, 4))


def mixing_plans(problem: Mixing, target: Target) -> list[MixingPlan]:
    """A plan of each kind that gives the right answer."""
    plans = [MixingPlan("simt", experts.GATHERED_ROWS)]
    if problem.readers:
        plans += [_few(problem, target), MixingPlan("grouped", experts.GROUPED_ROWS)]
        plans += [_lone(problem, target)] if problem.rows == 1 else []
    if target.hopper and problem.readers == ("plain", "plain"):
        plans += [wgmma(32), wgmma(experts.HOPPER_GROUPED_ROWS)]
    return plans


@lru_cache(maxsize=4096)
def choose_mixing(problem: Mixing, target: Target) -> MixingPlan:
    """The plan that should be fastest, which depends on how many rows an expert has on average."""
    if not problem.readers:
        return MixingPlan("simt", experts.GATHERED_ROWS)
    if problem.rows == 1:
        return _lone(problem, target)
    each = problem.rows * problem.active / problem.experts
    if each <= 5:
        return _few(problem, target)
    if target.hopper and problem.readers == ("plain", "plain"):
        return wgmma(min(round_up(round(4 * each), 32), experts.HOPPER_GROUPED_ROWS))
    return MixingPlan("grouped", experts.GROUPED_ROWS)
