"""Predicts the time of a Hopper GEMM plan: a formula for what bounds it, times a small learned correction.

The formula knows waves, tensor cores, L2 and memory. It knows only roughly how the hardware merges the requests of
nearby SMs and places clusters, which often decides between two plans; one hidden layer learns that.
Inside a graph a plan also changes how its neighbours overlap, which neither sees, so the winners of common problems
that were timed are kept too. `python -m tuning.fit` writes all three to gemm_cost.json, from tuning/timings.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warpnet.backends.cuda.interface.common import HALF_SHARED_BYTES
from warpnet.backends.cuda.interface.gemm import GEMM_SLICE
from warpnet.backends.cuda.ops.linear.gemm_plans import Gemm, GemmPlan
from warpnet.backends.cuda.target import Target, ceil_div
from warpnet.core.background import give_way
from warpnet.core.dtypes import Array

FITTED = Path(__file__).with_suffix(".json")
_TRUSTED = 1.35  # plans that the formula puts further from its best are seldom timed, so the correction only guesses
_NEIGHBOURS = 16  # outside clusters, about this many blocks in a row run in one group of SMs


class Work(NamedTuple):
    """What a plan asks of the busiest SM. Each field is a number, or an array with one for each of many plans."""

    persistent: Any
    pingpong: Any
    swapped: Any
    waves: Any  # tiles, one after another
    together: Any  # or side by side
    slices: Any
    clocks: Any  # of the tensor cores, for a slice
    received: Any  # rows of a slice
    fetched: Any  # those that come from L2, times the share of SMs that are busy
    refetched: Any  # and those that a neighbour fetches too
    refills: Any  # of the ring, for each slice
    crowded: Any  # the share of SMs that may get two blocks, beside the previous kernel
    megabytes: Any  # read from memory
    written: Any  # megabytes, by one wave
    outputs: Any  # of a tile, as if every scheduler had as many as the busiest
    pieces: Any
    statistics: Any  # of each row, for the next kernel to read
    residual: Any
    activated: Any
    peers: Any
    # Only the correction reads the rest.
    in_graph: Any
    gated: Any
    fp32_out: Any
    cluster_down: Any
    cluster_across: Any
    band: Any
    tile_m: Any
    tile_n: Any
    outside: Any  # rows of a slice that lie past the end of x
    down: Any
    across: Any
    blocks: Any  # for each SM
    used: Any  # the share of the waves' area that is output
    ring: Any  # the share of an SM's shared memory


class Rates(NamedTuple):
    """Microseconds for each unit of `Work`. The defaults are where a fit starts."""

    launch: float = 2.4
    persistent_launch: float = 0.5
    swapped_launch: float = 2.4
    tile: float = 0.05
    clock: float = 0.00063
    slice_floor: float = 0.09
    received: float = 0.0012
    fetched: float = 0.0017
    refetched: float = 0.001
    refill: float = 1.1
    crowded: float = 0.4  # a share of the main loop
    megabyte: float = 0.35
    written: float = 0.39
    residual: float = 2e-5
    activation: float = 4.5e-5
    piece: float = 0.045
    statistic: float = 0.016
    exchanged: float = 1.5e-4


class Correction(NamedTuple):
    """The logarithm of a factor on the formula's time, from one hidden layer."""

    centre: Array
    spread: Array
    weights: Array
    biases: Array
    outputs: Array

    def inputs(self, features: Array) -> Array:
        """Standardised features. A problem unlike any that was timed counts as the nearest."""
        inputs: Array = np.clip((features - self.centre) / self.spread, -3.5, 3.5)
        return inputs

    def __call__(self, features: Array) -> Array:
        logs: Array = np.tanh(self.inputs(features) @ self.weights + self.biases) @ self.outputs
        return logs


def _unmerged_rows(plan: GemmPlan, rows: int, down: int, across: int) -> float:
    """A block's share of the distinct rows that its neighbours and it read; the hardware merges the other requests."""
    if plan.algorithm == "swapped":
        cluster_down = _NEIGHBOURS / min(plan.band, across)
    else:
        cluster_down = max(min(plan.band or down, _NEIGHBOURS), _NEIGHBOURS / across)
    cluster_down = min(cluster_down, down)
    return rows / min(_NEIGHBOURS / cluster_down, across) + plan.tile_n / cluster_down


def describe(plan: GemmPlan, problem: Gemm, target: Target) -> Work:
    """What `plan` asks of the card."""
    (m, n, k), sms, room = problem[:3], target.multiprocessors, target.cluster_room[plan.cluster]
    persistent, swapped = plan.persistent, plan.algorithm == "swapped"
    rows, out_n, split = min(plan.tile_m, m), plan.out_n, 1 if persistent or swapped else plan.cluster
    down, across, slices = ceil_div(m, plan.tile_m), ceil_div(n, out_n), ceil_div(k, GEMM_SLICE * split)
    cluster_down, cluster_across = plan.cluster // split // plan.cluster_across, plan.cluster_across
    small = (
        not (persistent or swapped)
        and plan.shared_bytes <= HALF_SHARED_BYTES
        and (plan.tile_m == 64 or plan.tile_n < 64)
    )
    if persistent:
        waves, together = (
            ceil_div(ceil_div(down, cluster_down) * ceil_div(across, cluster_across) * plan.cluster, plan.blocks),
            1,
        )
        refills, tiles = (plan.tile_m + plan.tile_n) / 1400, waves * plan.blocks
    else:
        together = min(ceil_div(plan.blocks, room), 2 if small else 1)
        waves, tiles = ceil_div(plan.blocks, room * together), plan.blocks // split
        refills = (slices > plan.stages) / plan.stages
    fetched = rows / cluster_across + plan.tile_n / cluster_down
    unmerged = _unmerged_rows(plan, rows, down, across) if plan.cluster == 1 else fetched
    left, right = (plan.tile_n, plan.tile_m) if swapped else (plan.tile_m, plan.tile_n)  # wgmma's operands
    busy = min(plan.blocks, together * room) / sms
    load = busy * (1 if k % GEMM_SLICE == 0 else 2)  # rows may straddle two lines
    cold = (1 + problem.gated) * n * k + (not problem.in_graph) * m * (k + n * problem.residual)
    return Work(
        persistent=persistent,
        pingpong=plan.algorithm == "pingpong",
        swapped=swapped,
        waves=waves,
        together=together,
        slices=slices,
        clocks=left / 16 * max(right / 2, 16 + right / 4),
        received=rows + plan.tile_n,
        fetched=load * unmerged,
        refetched=load * max(fetched - unmerged, 0),
        refills=refills,
        crowded=busy * (problem.in_graph and small and together == 1),
        megabytes=2e-6 * cold,
        written=2e-6 * busy * sms * rows * out_n * (1 + problem.fp32_out),
        outputs=(plan.tile_m if swapped else ceil_div(rows, 64) * 64) * out_n,
        pieces=0 if swapped else out_n // plan.chunk,
        statistics=problem.feeds_norm * n // plan.chunk,
        residual=problem.residual + problem.feeds_norm + problem.takes_norm / 2,
        activated=problem.activated,
        peers=split - 1,
        in_graph=problem.in_graph,
        gated=problem.gated,
        fp32_out=problem.fp32_out,
        cluster_down=cluster_down,
        cluster_across=cluster_across,
        band=min(plan.band, across if swapped else down),
        tile_m=plan.tile_m,
        tile_n=plan.tile_n,
        outside=persistent * (plan.tile_m - rows),
        down=down,
        across=across,
        blocks=plan.blocks / sms,
        used=m * n / (tiles * plan.tile_m * out_n),
        ring=plan.shared_bytes / (2 * HALF_SHARED_BYTES),
    )


def _slowest(*times: Any) -> Any:
    """A maximum with a rounded corner: limits that are close get in each other's way."""
    return sum(time**6 for time in times) ** (1 / 6)


def formula(work: Work, rates: Rates) -> Any:
    """Microseconds."""
    one_slice = _slowest(
        work.together * work.clocks * rates.clock,
        work.together * work.received * rates.received,
        work.fetched * rates.fetched + work.refetched * rates.refetched,
        work.refills * rates.refill,
        rates.slice_floor,
    )
    products = work.slices * one_slice * (1 + work.crowded * rates.crowded)
    per_output = work.together * (work.residual * rates.residual + work.activated * rates.activation)
    epilogue = work.outputs * (per_output + work.peers / (work.peers + 1) * rates.exchanged) + work.pieces * rates.piece
    in_turn = work.waves * (products + epilogue + rates.tile) - epilogue
    overlapped = products + (work.waves - 1) * _slowest(0.93 * products, 0.5 * products + 1.5 * epilogue)
    loop = _slowest(np.where(work.pingpong, overlapped, in_turn), work.megabytes * rates.megabyte)
    launch = np.where(work.swapped, rates.swapped_launch, rates.launch)
    start = np.where(work.persistent, launch + rates.persistent_launch, launch * (1 + work.waves) / 2)
    return start + loop + epilogue + work.written * rates.written + work.statistics * rates.statistic


def features(table: Array, times: Array) -> Array:
    """What the correction reads, for a row of `Work` and the formula's time for each plan."""
    work = Work(*table.T)
    ratios = (work.fetched / work.clocks, work.megabytes / times, times)
    logs: Array = np.log1p(np.column_stack([table, *ratios]))
    return logs


class CostModel(NamedTuple):
    """The formula and its correction, as fitted to one card."""

    rates: Rates
    correction: Correction

    def __call__(self, table: Array) -> Array:
        """Microseconds for each row of `Work`, or infinity for one that cannot be the best of them."""
        times: Array = formula(Work(*table.T), self.rates)
        trusted = times <= _TRUSTED * times.min()
        times *= np.exp(self.correction(features(table, times)))
        times[~trusted] = np.inf
        return times


@cache
def _stored() -> Any:
    return json.loads(FITTED.read_text(encoding="utf-8"))


@cache
def fitted() -> CostModel:
    """The model of an H100."""
    stored = _stored()
    return CostModel(Rates(**stored["rates"]), Correction(*(np.array(stored[name]) for name in Correction._fields)))


def winner_key(problem: Gemm) -> str:
    """Such as "64 4096 4096 residual in_graph fp32_out". Both 16-bit dtypes take the same time."""
    flags = (name for name, value in problem._asdict().items() if value is True)
    return " ".join([*map(str, problem[:3]), *flags])


def fastest(plans: Sequence[GemmPlan], problem: Gemm, target: Target) -> GemmPlan:
    """The Hopper plan that was timed as the fastest, or else the one that should be."""
    if (timed := _stored()["winners"].get(winner_key(problem))) and GemmPlan(*timed) in plans:
        return GemmPlan(*timed)
    table = []
    for plan in plans:
        table.append(describe(plan, problem, target))
        give_way()
    return plans[int(fitted()(np.array(table, float)).argmin())]
