"""Predicts the time of a Hopper GEMM plan: a formula for what bounds it, times a small learned correction.

The formula knows waves, tensor cores, L2 and memory. It cannot know how the hardware merges the requests of nearby SMs
or places clusters, which often decides between two plans; one hidden layer over the same quantities learns that.
`python -m benchmarks.fit` fits both to timings and writes gemm_cost.json.
"""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from warpnet.backends.cuda.gemm_plans import DEPTH, HALF_SHARED_BYTES, Gemm, GemmPlan, ceil_div
from warpnet.core.dtypes import Array

FITTED = Path(__file__).with_suffix(".json")
# Clusters do not span groups of SMs, so the larger ones leave some unused. These are the shares that they can count on.
_USABLE_SMS = {1: 1, 2: 1, 3: 0.87, 4: 0.85, 6: 0.73, 8: 0.73}


class Work(NamedTuple):
    """What a plan asks of the busiest SM. Each field is a number, or an array with one for each of many plans."""

    persistent: Any
    pingpong: Any
    paired: Any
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
    side_by_side: Any
    odd_pair: Any  # whether some cluster has a block without a tile
    tile_m: Any
    tile_n: Any
    down: Any
    across: Any
    blocks: Any  # for each SM
    used: Any  # the share of the waves' area that is output
    ring: Any  # the share of an SM's shared memory


class Rates(NamedTuple):
    """Microseconds for each unit of `Work`. The defaults are where a fit starts."""

    launch: float = 2.4
    persistent_launch: float = 0.5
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


def describe(plan: GemmPlan, problem: Gemm, sms: int) -> Work:
    m, n, k = problem[:3]
    persistent, rows = plan.band > 0, min(plan.tile_m, m)
    down, across, slices = ceil_div(m, plan.tile_m), ceil_div(n, plan.out_n), ceil_div(k, DEPTH)
    tall, wide = (1, 1) if not persistent else (1, 2) if plan.side_by_side else (plan.cluster, 1)
    small = not persistent and plan.shared_bytes <= HALF_SHARED_BYTES and (plan.tile_m == 64 or plan.tile_n < 64)
    usable = int(sms * _USABLE_SMS[plan.cluster])
    if persistent:
        waves, together = ceil_div(ceil_div(down, tall) * ceil_div(across, wide) * plan.cluster, plan.blocks), 1
        refills, tiles = (plan.tile_m + plan.tile_n) / 1400, waves * plan.blocks
    else:
        together = min(ceil_div(plan.blocks, usable), 2 if small else 1)
        waves, slices = ceil_div(plan.blocks, usable * together), ceil_div(slices, plan.cluster)
        refills, tiles = (slices > plan.stages) / plan.stages, down * across
    # Outside clusters the hardware merges requests for the weight, and for x if that has few tiles.
    merged, x_share = plan.cluster == 1 and down > 1, min(down / 16, 1) ** 0.5 if plan.cluster == 1 else 1 / wide
    busy = min(plan.blocks, together * sms) / sms
    load = busy * (1 if k % DEPTH == 0 else 2)  # rows may straddle two lines
    cold = (1 + problem.gated) * n * k + (not problem.in_graph) * m * (k + n * problem.residual)
    return Work(
        persistent=persistent,
        pingpong="pingpong" in plan.family,
        paired=tall * wide - 1,
        waves=waves,
        together=together,
        slices=slices,
        clocks=plan.tile_m / 16 * max(plan.tile_n / 2, 16 + plan.tile_n / 4),
        received=rows + plan.tile_n,
        fetched=load * (rows * x_share + (not merged) * plan.tile_n / tall),
        refetched=load * merged * plan.tile_n,
        refills=refills,
        crowded=busy * (problem.in_graph and small and together == 1),
        megabytes=2e-6 * cold,
        written=2e-6 * busy * sms * rows * plan.out_n,
        outputs=ceil_div(rows, 64) * 64 * plan.out_n,
        pieces=plan.out_n // plan.chunk,
        statistics=problem.feeds_norm * n // plan.chunk,
        residual=problem.residual + problem.feeds_norm + problem.takes_norm / 2,
        activated=problem.activated,
        peers=0 if persistent else plan.cluster - 1,
        in_graph=problem.in_graph,
        gated=problem.gated,
        side_by_side=plan.side_by_side,
        odd_pair=down % tall + across % wide,
        tile_m=plan.tile_m,
        tile_n=plan.tile_n,
        down=down,
        across=across,
        blocks=plan.blocks / sms,
        used=m * n / (tiles * plan.tile_m * plan.out_n),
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
    start = np.where(work.persistent, rates.launch + rates.persistent_launch, rates.launch * (1 + work.waves) / 2)
    return start + loop + epilogue + work.written * rates.written + work.statistics * rates.statistic


def features(table: Array, times: Array) -> Array:
    """What the correction reads, for a row of `Work` and the formula's time for each plan."""
    work = Work(*table.T)
    ratios = (work.fetched / work.clocks, work.megabytes / times, times)
    logs: Array = np.log1p(np.column_stack([table, *ratios]))
    return logs


class CostModel(NamedTuple):
    rates: Rates
    correction: Correction

    def __call__(self, table: Array) -> Array:
        """Microseconds for each row of `Work`."""
        times: Array = formula(Work(*table.T), self.rates)
        times *= np.exp(self.correction(features(table, times)))
        return times


@cache
def fitted() -> CostModel:
    """The model of an H100."""
    stored = json.loads(FITTED.read_text(encoding="utf-8"))
    return CostModel(Rates(**stored["rates"]), Correction(*(np.array(stored[name]) for name in Correction._fields)))


def costs(plans: Sequence[GemmPlan], problem: Gemm, sms: int) -> Array:
    """The microseconds of each Hopper plan."""
    return fitted()(np.array([describe(plan, problem, sms) for plan in plans], float))
