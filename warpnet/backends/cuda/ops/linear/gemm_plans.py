"""The schedules with which each GEMM kernel can run a problem."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from warpnet.backends.cuda.interface import gemm
from warpnet.backends.cuda.interface.common import HALF_SHARED_BYTES, HOPPER_SHARED_BYTES
from warpnet.backends.cuda.interface.gemm import GEMM_BARRIER_BYTES, GEMM_SLICE, GemmLayout, GemmParams, Result
from warpnet.backends.cuda.interface.mma_gemm import MMA_GEMMS
from warpnet.backends.cuda.target import Target, ceil_div, round_up

_SLICE_BYTES = 2 * GEMM_SLICE  # of one row
_CACHED_BYTES = 20 * 2**20  # of a weight that stays in L2 beside the rows that pass through
_SWAPPED_CLUSTERS = [
    (down, across) for down in range(1, 5) for across in range(1, gemm.SWAPPED_MAX_CLUSTER_SIZE // down + 1)
]


class Gemm(NamedTuple):
    """A problem. `n` counts output columns, so a gated weight has twice as many rows."""

    m: int
    n: int
    k: int
    dtype: str
    batch: int = 1
    gated: bool = False
    activated: bool = False
    residual: bool = False
    takes_norm: bool = False
    feeds_norm: bool = False
    in_graph: bool = False
    fp32_out: bool = False  # 16-bit operands, but a float32 result and residual
    misaligned: bool = False  # some row of the result or the residual does not start on 16 bytes

    @property
    def result(self) -> Result:
        """What a Hopper kernel for this problem must write."""
        return Result.gated if self.gated else Result.fp32 if self.fp32_out else Result.plain

    @property
    def weight_rows(self) -> int:
        """The rows of the weight."""
        return 2 * self.n if self.gated else self.n


class GemmPlan(NamedTuple):
    """A kernel and its schedule. Only a Hopper kernel's has `blocks`."""

    kernel: str
    algorithm: str  # cooperative, pingpong, split or swapped on Hopper; gemv, mma, wmma or simt anywhere
    tile_m: int = 0
    tile_n: int = 0  # rows of the weight
    out_n: int = 0  # columns of the result, which are half as many if it is gated
    cluster: int = 1
    cluster_across: int = 1  # how many of a cluster's tiles lie side by side
    blocks: int = 0
    band: int = 0
    stages: int = 0
    shared_bytes: int = 0
    parts: int = 1  # mma: the blocks that share a tile's k

    @property
    def persistent(self) -> bool:
        """Whether blocks walk from tile to tile."""
        return self.algorithm in ("cooperative", "pingpong")

    @property
    def chunk(self) -> int:
        """The columns that one of a folded norm's statistics covers: `OutputShape` in csrc/hopper/epilogue.cuh."""
        return math.gcd(self.out_n, 64)


def gemm_plans(problem: Gemm, target: Target) -> list[GemmPlan]:
    """Every plan that gives the right answer."""
    folded = problem.takes_norm or problem.feeds_norm
    lone = problem.batch == 1 and not folded
    if problem.dtype == "float32":
        return [GemmPlan("gemm_simt", "simt"), *([GemmPlan("gemv_simt", "gemv")] if lone else [])]
    plans = [GemmPlan(each.kernel, "gemv") for each in gemm.GEMVS if lone and problem.m <= gemm.GEMV_MAX_ROWS]
    if lone and problem.m <= 2 * gemm.GEMV_MAX_ROWS:
        plans.append(GemmPlan("gemv_wide", "gemv"))
    if not folded:
        plans += [GemmPlan(kernel, "wmma", side, side) for kernel, (side, *_) in gemm.WMMA_GEMMS]
        plans += _mma_plans(problem, target)
    if target.hopper and problem.batch == 1:
        plans += [*_persistent_plans(problem, target), *_split_plans(problem, target)]
        if not folded and not problem.misaligned:
            plans += dict.fromkeys(_swapped_plans(problem, target))
    return [plan for plan in plans if not problem.feeds_norm or problem.n % plan.chunk == 0]


def schedule(params: GemmParams, problem: Gemm, plan: GemmPlan) -> None:
    """Write a Hopper plan into the params."""
    params.blocks = plan.blocks
    params.cluster = plan.cluster
    params.cluster_across = plan.cluster_across
    params.band = plan.band
    params.tile_rows = plan.tile_m
    params.tile_columns = plan.tile_n
    params.stages = plan.stages
    params.rows_aligned = not problem.misaligned
    params.vector_pitch = problem.n
    if not plan.persistent:
        params.layout = (_split_layout if plan.algorithm == "split" else _swapped_layout)(problem, plan, plan.stages)


def _out_n(problem: Gemm, tile_n: int) -> int:
    return tile_n // 2 if problem.gated else tile_n


def _mma_plans(problem: Gemm, target: Target) -> Iterator[GemmPlan]:
    for tile in MMA_GEMMS:
        slices, tiles = (
            ceil_div(problem.k, tile.depth),
            ceil_div(problem.m, tile.m) * ceil_div(problem.weight_rows, tile.n),
        )
        yield (whole := GemmPlan(tile.kernel, "mma", tile.m, tile.n, _out_n(problem, tile.n)))
        for parts in (2, 3, 4, 6, 8, 12, 16) if problem.batch == 1 else ():
            if ceil_div(slices, parts) * (parts - 1) < slices and tiles * parts <= 6 * target.multiprocessors:
                yield whole._replace(parts=parts)


def _persistent_plans(problem: Gemm, target: Target) -> Iterator[GemmPlan]:
    small_weight = 2 * problem.weight_rows * problem.k <= _CACHED_BYTES
    for tile in gemm.PERSISTENT_GEMMS:
        if tile.result is not problem.result:
            continue
        algorithm, out_n = "pingpong" if tile.pingpong else "cooperative", _out_n(problem, tile.n)
        down, across = ceil_div(problem.m, tile.m), ceil_div(problem.n, out_n)
        for cluster_down, cluster_across in ((1, 1), (2, 1), (1, 2)):
            cluster = cluster_down * cluster_across
            clusters = ceil_div(down, cluster_down) * ceil_div(across, cluster_across)
            if cluster_down <= down and cluster_across <= across and (room := target.cluster_room[cluster]):
                blocks, band = min(clusters * cluster, room), 2048 // (tile.m * cluster_down)
                plan = GemmPlan(tile.kernel, algorithm, tile.m, tile.n, out_n, cluster, cluster_across, blocks, band)
                yield plan
                # In a low band neighbouring blocks share more requests, but each band reads the weight again.
                if cluster == 1 and down > 4 and (small_weight or clusters <= 2 * room):
                    yield plan._replace(band=4)


def _split_plans(problem: Gemm, target: Target) -> Iterator[GemmPlan]:
    slices, sms = ceil_div(problem.k, GEMM_SLICE), target.multiprocessors
    kernels = [each for each in gemm.SPLIT_GEMMS if each.result is problem.result]
    for tile_m, each in product((64, 128, 192), kernels):
        out_n = _out_n(problem, each.n)
        tiles = ceil_div(problem.m, tile_m) * ceil_div(problem.n, out_n)
        if problem.m <= tile_m - 64 or tile_m > each.most_m or tiles > 4 * sms:
            continue
        for cluster in filter(target.cluster_room.__getitem__, (1, 2, 3, 4, 6, 8)):
            share = ceil_div(slices, cluster)
            if cluster == 1 or (share > 1 and share * (cluster - 1) < slices and tiles * cluster <= 2 * sms):
                plan = GemmPlan(each.kernel, "split", tile_m, each.n, out_n, cluster, blocks=tiles * cluster)
                yield from _with_rings(problem, plan, share)


def _with_rings(problem: Gemm, plan: GemmPlan, slices: int) -> Iterator[GemmPlan]:
    """A split plan with the deepest useful ring that fits half of an SM, and then all of one."""
    empty, wanted = _split_layout(problem, plan, 0), max(min(slices, gemm.SPLIT_MAX_STAGES), 2)
    for limit in (HALF_SHARED_BYTES, HOPPER_SHARED_BYTES):
        stages = min((limit - empty.bytes) // empty.stage_bytes, wanted)
        if stages >= min(wanted, 3):
            yield plan._replace(stages=stages, shared_bytes=empty.bytes + stages * empty.stage_bytes)
        if stages == wanted:
            return


def _split_layout(problem: Gemm, plan: GemmPlan, stages: int) -> GemmLayout:
    """The barriers, a slot for the results of each warp that finishes rows, the ring, and the inboxes.

    A stage has only the rows of x that exist. wgmma reads a whole tile, so there must be room for one after the last.
    """
    x_rows = min(round_up(problem.m, 8), plan.tile_m)
    stage_bytes = (x_rows + plan.tile_n) * _SLICE_BYTES
    finishing_rows = 16 * ceil_div(ceil_div(x_rows, 16), plan.cluster)
    ring = GEMM_BARRIER_BYTES + (0 if problem.fp32_out else round_up(finishing_rows * plan.out_n * 2, 1024))
    inboxes = ring + stages * stage_bytes
    tail = max(finishing_rows * (plan.cluster - 1) * plan.tile_n * 4, plan.tile_m * _SLICE_BYTES - stage_bytes)
    return GemmLayout(ring=ring, stage_bytes=stage_bytes, x_rows=x_rows, results=inboxes, bytes=inboxes + tail)


def _swapped_plans(problem: Gemm, target: Target) -> Iterator[GemmPlan]:
    """For each width, shape of cluster and count of waves, the plan with the shortest tiles."""
    for tile_n in (128, 256) if problem.gated else (64, 128, 192, 256):
        across = ceil_div(problem.n, _out_n(problem, tile_n))
        for cluster_down, cluster_across in _SWAPPED_CLUSTERS:
            if across % cluster_across or across > gemm.SWAPPED_MAX_STEPS:
                continue
            cluster = cluster_down * cluster_across
            for waves in (1, 2, 3) if cluster <= 2 else (1,):
                room = min(waves * target.cluster_room[cluster], gemm.SWAPPED_MAX_CLUSTERS * cluster)
                most_down = min(room // across, gemm.SWAPPED_MAX_STEPS) // cluster_down * cluster_down
                tile_m = most_down and round_up(ceil_div(problem.m, most_down), 8)
                if tile_m >= (8 if waves == 1 else 64) and (
                    plan := swapped_plan(problem, tile_m, tile_n, cluster_down, cluster_across)
                ):
                    yield plan


def swapped_plan(problem: Gemm, tile_m: int, tile_n: int, cluster_down: int, cluster_across: int) -> GemmPlan | None:
    """The plan with clusters of `cluster_down` by `cluster_across` such tiles, if they fit."""
    kernel = next(each for each in gemm.SWAPPED_GEMMS if each.result is problem.result and each.n >= tile_n)
    if tile_m > kernel.most_m:
        return None
    cluster, out_n = cluster_down * cluster_across, _out_n(problem, tile_n)
    blocks = cluster * ceil_div(problem.m, tile_m * cluster_down) * ceil_div(problem.n, out_n * cluster_across)
    band = round(4 * math.sqrt(tile_m / tile_n))  # so that 16 neighbouring blocks read the fewest rows
    plan = GemmPlan(kernel.kernel, "swapped", tile_m, tile_n, out_n, cluster, cluster_across, blocks, band)
    empty = _swapped_layout(problem, plan, 0)
    room = HOPPER_SHARED_BYTES - (empty.bytes if problem.residual else empty.ring)
    wanted = max(min(ceil_div(problem.k, GEMM_SLICE), gemm.SWAPPED_MAX_STAGES), 2)
    stages = min(room // empty.stage_bytes, wanted)
    if stages < min(wanted, 3):
        return None
    return plan._replace(stages=stages, shared_bytes=_swapped_layout(problem, plan, stages).bytes)


def _swapped_layout(problem: Gemm, plan: GemmPlan, stages: int) -> GemmLayout:
    """The barriers, the ring, and panels of 128 bytes of each row. Those reuse the ring unless they take a residual."""
    stage_bytes = (plan.tile_m + plan.tile_n) * _SLICE_BYTES
    ring_end = GEMM_BARRIER_BYTES + stages * stage_bytes
    panels = ring_end if problem.residual else GEMM_BARRIER_BYTES
    panel_bytes = round_up(plan.tile_m, gemm.SWAPPED_CHUNK_ROWS) * 128
    panel_count = plan.out_n * (4 if problem.fp32_out else 2) // 128
    total = max(ring_end, panels + panel_count * panel_bytes)
    return GemmLayout(
        ring=GEMM_BARRIER_BYTES, stage_bytes=stage_bytes, results=panels, panel_bytes=panel_bytes, bytes=total
    )
