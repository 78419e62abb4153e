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


class MixingPlan(NamedTuple):
    """A kind of kernel, the most places in a tile, and each projection's schedule. A lone plan has tiles of 1."""

    kernel: str
    tile_rows: int
    up: Schedule = Schedule()
    down: Schedule = Schedule()
    ahead: int = 0
    prefetch_first: bool = False
    evict: bool = True


def gathered(problem: Mixing, target: Target, tile_rows: int, *wanted: Schedule) -> MixingPlan:
    """The gathered kernel with these schedules, less the warps and stages that are of no use or do not fit."""
    schedules, room = [], HOPPER_SHARED_BYTES if target.hopper else PORTABLE_SHARED_BYTES
    for (bands, split, stages), k, size in zip(
        wanted, (problem.width, problem.inner), problem.weight_bytes, strict=True
    ):
        tiles, stage_bytes = k // TILE_COLUMNS, size + tile_rows * ROW_BYTES
        split = max(min(split, tiles, experts.GATHERED_MAX_WARPS // bands), 1)
        stages = min(stages, 1 + ceil_div(tiles, split), room // (bands * split * stage_bytes))
        schedules.append(Schedule(bands, split, stages))
    return MixingPlan("gathered", tile_rows, *schedules)


def wgmma(tile_rows: int) -> MixingPlan:
    """Hopper's kernel, with the deepest ring that fits."""
    stage_bytes = (experts.HOPPER_GROUPED_WEIGHT_ROWS + tile_rows) * ROW_BYTES
    schedule = Schedule(stages=min((HOPPER_SHARED_BYTES - 1024) // stage_bytes, experts.HOPPER_GROUPED_MAX_STAGES))
    return MixingPlan("wgmma", tile_rows, schedule, schedule)


def _lone(problem: Mixing, target: Target) -> MixingPlan:
    stages = 3 if problem.weight_bytes[0] > 1024 else 5
    return gathered(problem, target, 1, Schedule(2, 4, stages), Schedule(problem.active, 4, stages))


def _few(problem: Mixing, target: Target) -> MixingPlan:
    return gathered(problem, target, experts.GATHERED_ROWS, Schedule(2, 2, 4), Schedule(4, 1, 4))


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
    if each <= 4:
        return _few(problem, target)
    if target.hopper and problem.readers == ("plain", "plain"):
        return wgmma(min(round_up(round(4 * each), 32), experts.HOPPER_GROUPED_ROWS))
    return MixingPlan("grouped", experts.GROUPED_ROWS)
