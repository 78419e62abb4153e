"""Picks the GEMM plan that a cost model expects to be fastest. Nothing is timed on a user's machine."""

from functools import lru_cache
from typing import Any, NamedTuple

from warpnet.backends.cuda.gemm_plans import DEPTH, HALF_SHARED_BYTES, Gemm, GemmPlan, ceil_div, gemm_plans
from warpnet.backends.cuda.settings import Target

# Clusters do not span groups of SMs, so the larger ones leave some unused. These are the shares that they can count on.
_USABLE_SMS = {1: 1, 2: 1, 3: 0.87, 4: 0.85, 6: 0.73, 8: 0.73}


class Rates(NamedTuple):
    """The Hopper model's coefficients, in microseconds, as `python -m benchmarks.fit` prints them."""

    launch: float = 2.2
    persistent_launch: float = 0.466
    pair_launch: float = 0.0923
    tile: float = 0.1
    early_launch: float = 0.83  # the share of `launch` that is left when a kernel starts early
    clock: float = 0.000668
    slice_floor: float = 0.103
    received: float = 0.000967  # for each row of a slice that one SM takes in
    fetched: float = 0.00147  # and for each that it takes from L2, when all SMs do
    refetched: float = 0.000895  # or less, if its neighbour does too
    latency: float = 0.977
    odd_box: float = 0.0131  # the share by which tiles are slower if their width is no multiple of 64
    megabyte: float = 0.27
    store: float = 1e-5  # for each output of a tile
    residual: float = 3e-5
    activation: float = 5.35e-05
    piece: float = 0.05
    exchange: float = 0.15
    exchanged: float = 1e-4  # for each sum that a block sends
    pingpong: float = 0.943


class Work(NamedTuple):
    """What a plan asks of the busiest SM. `benchmarks.fit` puts arrays in the fields."""

    persistent: Any
    pingpong: Any
    paired: Any
    early: Any  # whether it can start, and fetch weights, beside a kernel like itself
    waves: Any  # tiles, one after another
    together: Any  # or side by side
    slices: Any
    clocks: Any  # of the tensor cores, for a slice
    received: Any
    fetched: Any
    refetched: Any
    refills: Any  # of the ring, for each slice
    odd_box: Any
    megabytes: Any
    outputs: Any  # of a tile, as if every scheduler had as many as the busiest
    pieces: Any
    residual: Any
    activated: Any
    peers: Any


def describe(plan: GemmPlan, problem: Gemm, sms: int) -> Work:
    m, n, k = problem[:3]
    persistent, rows = plan.band > 0, min(plan.tile_m, m)
    down, across, slices = ceil_div(m, plan.tile_m), ceil_div(n, plan.out_n), ceil_div(k, DEPTH)
    tall, wide = (1, 1) if not persistent else (1, 2) if plan.side_by_side else (plan.cluster, 1)
    small = not persistent and plan.shared_bytes <= HALF_SHARED_BYTES and (plan.tile_m == 64 or plan.tile_n < 64)
    usable = int(sms * _USABLE_SMS[plan.cluster])
    if persistent:
        waves, together = ceil_div(ceil_div(down, tall) * ceil_div(across, wide) * plan.cluster, plan.blocks), 1
        refills = (plan.tile_m + plan.tile_n) / 1400
    else:
        together = min(ceil_div(plan.blocks, usable), 2 if small else 1)
        waves, slices = ceil_div(plan.blocks, usable * together), ceil_div(slices, plan.cluster)
        refills = (slices > plan.stages) / plan.stages
    neighbours_share = plan.cluster == 1 and down > 1  # the weight, whose requests the hardware then merges
    load = min(plan.blocks, together * sms) / sms * (1 if k % DEPTH == 0 else 2)  # rows may straddle two lines
    cold = (1 + problem.gated) * n * k + (not problem.in_graph) * m * (k + n * problem.residual)
    return Work(
        persistent=persistent,
        pingpong="pingpong" in plan.family,
        paired=tall * wide - 1,
        early=problem.in_graph and not persistent and plan.blocks <= (usable if small else usable / 2),
        waves=waves,
        together=together,
        slices=slices,
        clocks=plan.tile_m / 16 * max(plan.tile_n / 2, 16 + plan.tile_n / 4),
        received=rows + plan.tile_n,
        fetched=load * (rows / wide + (not neighbours_share) * plan.tile_n / tall),
        refetched=load * neighbours_share * plan.tile_n,
        refills=refills,
        odd_box=plan.tile_n % 64 > 0,
        megabytes=2e-6 * cold,
        outputs=ceil_div(rows, 64) * 64 * plan.out_n,
        pieces=plan.out_n // plan.chunk,
        residual=problem.residual + problem.feeds_norm + problem.takes_norm / 2,
        activated=problem.activated,
        peers=0 if persistent else plan.cluster - 1,
    )


def _slowest(*times: Any) -> Any:
    """A maximum with a rounded corner: limits that are close get in each other's way."""
    return sum(time**6 for time in times) ** (1 / 6)


def predict(work: Work, rates: Rates) -> Any:
    """The microseconds that a Hopper plan takes."""
    one_slice = _slowest(
        work.together * work.clocks * rates.clock,
        work.together * work.received * rates.received,
        work.fetched * rates.fetched + work.refetched * rates.refetched,
        work.refills * rates.latency,
        rates.slice_floor,
    )
    products = work.slices * one_slice * (1 + work.odd_box * rates.odd_box)
    per_output = rates.store + work.residual * rates.residual + work.activated * rates.activation
    epilogue = work.together * work.outputs * per_output + work.pieces * rates.piece
    epilogue += (work.peers > 0) * rates.exchange + work.peers / (work.peers + 1) * work.outputs * rates.exchanged
    in_turn = work.waves * (products + epilogue + rates.tile) - epilogue
    overlapped = products + (work.waves - 1) * _slowest(
        products * rates.pingpong, (products + epilogue) * 0.5 + epilogue
    )
    busy = work.pingpong * overlapped + (1 - work.pingpong) * in_turn
    start = rates.launch * (work.persistent + (1 - work.persistent) * (1 + work.waves) / 2)
    start *= rates.early_launch**work.early
    start += work.persistent * rates.persistent_launch + work.paired * rates.pair_launch
    return start + _slowest(busy, work.megabytes * rates.megabyte) + epilogue


def cost(plan: GemmPlan, problem: Gemm, target: Target) -> float:
    """Microseconds for a Hopper plan. The others need only a rank: matrix-vector kernels first, WMMA last."""
    if plan.blocks:
        return float(predict(describe(plan, problem, target.multiprocessors), Rates()))
    if plan.family == "gemv_simt":
        return -1
    if plan.family.startswith("gemv"):
        # Four warps a block are best when there are blocks enough to keep every SM loading.
        return -1 - ((plan.family == "gemv_4") == (problem.n > 64 * target.multiprocessors))
    if plan.family == "gemm_wmma":
        tiles = problem.batch * ceil_div(problem.m, plan.tile_m) * ceil_div(problem.n << problem.gated, plan.tile_n)
        return 1e12 + ceil_div(tiles, target.multiprocessors) * (2.2 if plan.tile_m == 128 else 1)
    return 0


@lru_cache(maxsize=4096)
def choose_gemm(problem: Gemm, target: Target) -> GemmPlan:
    """The plan that should be fastest."""
    return min(gemm_plans(problem, target), key=lambda plan: cost(plan, problem, target))
