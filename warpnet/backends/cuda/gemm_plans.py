"""The GEMM kernels, and the schedules with which each can run a problem."""

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from warpnet.backends.cuda.settings import Target

DEPTH = 64  # of one slice of k in the Hopper kernels
_MAX_STAGES = 24
# What a block may take of an SM's shared memory: all, or half, which lets it start beside the previous kernel's.
HALF_SHARED_BYTES, _SHARED_BYTES = 113 * 1024, 227 * 1024
_CACHED_BYTES = 20 * 2**20  # of a weight that stays in L2 beside the rows that pass through

PERSISTENT_TILES = {
    "gemm_cooperative": (
        *product([128], (256, 224, 192, 160, 128, 96, 64)),
        *product([192], (192, 128)),
    ),
    "gemm_pingpong": (*product([128], (192, 160, 144, 128, 112, 96)), *product([64], (256, 192, 128))),
    "gemm_cooperative_gated": ((128, 256),),
    "gemm_pingpong_gated": ((128, 192), (128, 128)),
    "gemm_cooperative_wide": ((128, 256), (128, 192), (128, 128)),
}
SPLIT_WIDTHS = {
    "gemm_split": (16, 32, 48, 64, 96, 128),
    "gemm_split_gated": (32, 64, 128),
    "gemm_split_wide": (16, 32, 64, 128),
}
SWAPPED_WIDTHS = {
    "gemm_swapped": (64, 128, 192, 256),
    "gemm_swapped_gated": (128, 256),
    "gemm_swapped_wide": (64, 128, 192, 256),
}
_SWAPPED_CLUSTERS = [(tall, wide) for tall in range(1, 5) for wide in range(1, 8 // tall + 1)]
_SWAPPED_STAGES, _MOST_CLUSTERS, _MOST_STEPS = 16, 400, 256  # the limits of `Layout` in csrc/hopper/gemm_swapped.cu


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
    wide: bool = False  # 16-bit operands, but a float32 result and residual
    misaligned: bool = False  # some row of the result or the residual does not start on 16 bytes

    @property
    def suffix(self) -> str:
        """What the name of a Hopper kernel for this problem ends with."""
        return "_gated" if self.gated else "_wide" if self.wide else ""


class GemmPlan(NamedTuple):
    """A kernel, and the schedule fields of its params."""

    family: str
    tile_m: int = 0
    tile_n: int = 0
    cluster: int = 1
    blocks: int = 0
    band: int = 0
    cluster_across: int = 1  # how many of a cluster's tiles lie side by side
    stages: int = 0
    shared_bytes: int = 0

    @property
    def kernel(self) -> str:
        """Its name in the extension, less the dtype."""
        if self.family in SPLIT_WIDTHS:
            return f"{self.family}_{self.tile_n}"
        if self.family in SWAPPED_WIDTHS:  # named by the widest tile that it takes
            return f"{self.family}_{max(self.tile_n, 256 if self.family.endswith('gated') else 128)}"
        return f"{self.family}_{self.tile_m}x{self.tile_n}" if self.tile_m else self.family

    @property
    def schedule(self) -> dict[str, int]:
        """The fields of `GemmParams` that a Hopper plan sets."""
        grid = {"blocks": self.blocks, "cluster": self.cluster, "cluster_across": self.cluster_across}
        return {**grid, "band": self.band, "tile_rows": self.tile_m, "tile_columns": self.tile_n, "stages": self.stages}

    @property
    def out_n(self) -> int:
        """The output columns of a tile."""
        return self.tile_n // 2 if self.family.endswith("gated") else self.tile_n

    @property
    def chunk(self) -> int:
        """The columns that one of a folded norm's statistics covers: `OutputShape` in csrc/hopper/epilogue.cuh."""
        return math.gcd(self.out_n, 64)


def ceil_div(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)


def _persistent_plans(problem: Gemm, target: Target) -> Iterator[GemmPlan]:
    small_weight = 2 * problem.n * problem.k << problem.gated <= _CACHED_BYTES
    for family in (f"gemm_cooperative{problem.suffix}", f"gemm_pingpong{problem.suffix}"):
        for tile_m, tile_n in PERSISTENT_TILES.get(family, ()):
            plan = GemmPlan(family, tile_m, tile_n)
            down, across = ceil_div(problem.m, tile_m), ceil_div(problem.n, plan.out_n)
            for tall, wide in ((1, 1), (2, 1), (1, 2)):  # a cluster's tiles
                cluster, wanted = tall * wide, ceil_div(down, tall) * ceil_div(across, wide)
                if tall <= down and wide <= across and (room := target.cluster_room[cluster]):
                    blocks, band = min(wanted * cluster, room), 2048 // (tile_m * tall)
                    yield plan._replace(cluster=cluster, blocks=blocks, band=band, cluster_across=wide)
                    # In a low band neighbouring blocks share more requests, but each band reads the weight again.
                    if cluster == 1 and down > 4 and (small_weight or wanted <= 2 * room):
                        yield plan._replace(blocks=blocks, band=4)


def _split_plans(problem: Gemm, target: Target) -> Iterator[GemmPlan]:
    family, slices = f"gemm_split{problem.suffix}", ceil_div(problem.k, DEPTH)
    for tile_m, tile_n in product((64, 128, 192), SPLIT_WIDTHS[family]):
        plan = GemmPlan(family, tile_m, tile_n)
        tiles = ceil_div(problem.m, tile_m) * ceil_div(problem.n, plan.out_n)
        if problem.m <= tile_m - 64 or (tile_m == 192 and tile_n > 96) or tiles > 4 * target.multiprocessors:
            continue
        for cluster in filter(target.cluster_room.__getitem__, (1, 2, 3, 4, 6, 8)):
            each = ceil_div(slices, cluster)
            if cluster == 1 or (
                each > 1 and each * (cluster - 1) < slices and tiles * cluster <= 2 * target.multiprocessors
            ):
                yield from _with_rings(plan._replace(cluster=cluster, blocks=tiles * cluster), problem.m, each)


def _with_rings(plan: GemmPlan, m: int, slices: int) -> Iterator[GemmPlan]:
    """`plan` with the deepest useful ring for each share of an SM; `Layout` in csrc/hopper/gemm_split.cu."""
    x_rows = min(ceil_div(m, 8) * 8, plan.tile_m)
    stage, owned = (x_rows + plan.tile_n) * 2 * DEPTH, ceil_div(ceil_div(x_rows, 16), plan.cluster)
    inboxes = max(owned * (plan.cluster - 1) * 16 * plan.tile_n * 4, plan.tile_m * 2 * DEPTH - stage)
    outputs = 0 if plan.family.endswith("wide") else owned * 16 * plan.out_n * 2
    rest, wanted = 1024 + ceil_div(outputs, 1024) * 1024 + inboxes, max(min(slices, _MAX_STAGES), 2)
    for limit in (HALF_SHARED_BYTES, _SHARED_BYTES):
        stages = min((limit - rest) // stage, wanted)
        if stages >= min(wanted, 3):
            yield plan._replace(stages=stages, shared_bytes=rest + stages * stage)
        if stages == wanted:
            return


def _swapped_plans(problem: Gemm, target: Target) -> Iterator[GemmPlan]:
    """For each width, shape of cluster and count of waves, the plan with the shortest tiles."""
    for tile_n in SWAPPED_WIDTHS[f"gemm_swapped{problem.suffix}"]:
        across = ceil_div(problem.n, tile_n >> problem.gated)
        for tall, wide in _SWAPPED_CLUSTERS:
            if across % wide or across > _MOST_STEPS:
                continue
            for waves in (1, 2, 3) if tall * wide <= 2 else (1,):
                room = min(waves * target.cluster_room[tall * wide], _MOST_CLUSTERS * tall * wide)
                most_down = min(room // across, _MOST_STEPS) // tall * tall
                tile_m = most_down and ceil_div(problem.m, 8 * most_down) * 8
                if tile_m >= (8 if waves == 1 else 64) and (plan := swapped_plan(problem, tile_m, tile_n, tall, wide)):
                    yield plan


def swapped_plan(problem: Gemm, tile_m: int, tile_n: int, tall: int, wide: int) -> GemmPlan | None:
    """The plan with clusters of `tall` by `wide` such tiles, if they fit; `Layout` in csrc/hopper/gemm_swapped.cu."""
    out_n, stage = tile_n >> problem.gated, (tile_m + tile_n) * 2 * DEPTH
    panels = ceil_div(tile_m, 32) * 32 * out_n * (4 if problem.wide else 2)
    rest, wanted = 1024 + panels * problem.residual, max(min(ceil_div(problem.k, DEPTH), _SWAPPED_STAGES), 2)
    stages = min((_SHARED_BYTES - rest) // stage, wanted)
    if tile_m > (192 if tile_n > 128 or problem.gated else 256) or stages < min(wanted, 3):
        return None
    clusters = ceil_div(problem.m, tile_m * tall) * ceil_div(problem.n, out_n * wide)
    band = round(4 * math.sqrt(tile_m / tile_n))  # so that 16 neighbouring blocks read the fewest rows
    schedule = (tall * wide, clusters * tall * wide, band, wide, stages, max(rest + stages * stage, 1024 + panels))
    return GemmPlan(f"gemm_swapped{problem.suffix}", tile_m, tile_n, *schedule)


def gemm_plans(problem: Gemm, target: Target) -> list[GemmPlan]:
    """Every plan that gives the right answer."""
    folded = problem.takes_norm or problem.feeds_norm
    few_rows = problem.m <= 8 and problem.batch == 1 and not folded
    if problem.dtype == "float32":
        return [GemmPlan("gemm_simt"), *[GemmPlan("gemv_simt")] * few_rows]
    plans = [GemmPlan(f"gemv_{warps}") for warps in (4, 8) if few_rows]
    if not folded:
        plans += [GemmPlan("gemm_wmma", 128, 128), GemmPlan("gemm_wmma", 64, 64)]
    if target.hopper and problem.batch == 1:
        plans += [*_persistent_plans(problem, target), *_split_plans(problem, target)]
        if not folded and not problem.misaligned:
            plans += dict.fromkeys(_swapped_plans(problem, target))
    return [plan for plan in plans if not problem.feeds_norm or problem.n % plan.chunk == 0]
