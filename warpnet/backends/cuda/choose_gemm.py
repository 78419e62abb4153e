"""Picks a GEMM kernel and its schedule: list the plans that can run a problem, and take the cheapest."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from warpnet.backends.cuda.settings import Target

DEPTH = 64  # of one slice of k in the Hopper kernels
_SPLIT_SHARED_BYTES = 113 * 1024  # two blocks fit an SM, so a kernel can start beside the one before it
_MAX_STAGES = 32

PERSISTENT_TILES = {
    "gemm_cooperative": ((128, 256), (128, 224), (128, 192), (128, 160), (128, 128), (128, 96), (128, 64)),
    "gemm_pingpong": ((128, 128), (64, 256), (64, 192), (64, 128)),
    "gemm_cooperative_gated": ((128, 256),),
    "gemm_pingpong_gated": ((128, 128),),
}
SPLIT_WIDTHS = {"gemm_split": (16, 32, 48, 64, 96, 128), "gemm_split_gated": (32, 64, 128)}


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


class GemmPlan(NamedTuple):
    """A kernel, and the schedule fields of its params."""

    family: str
    tile_m: int = 0
    tile_n: int = 0
    cluster: int = 1
    blocks: int = 0
    band: int = 0
    stages: int = 0

    @property
    def kernel(self) -> str:
        return f"{self.family}_{self.tile_m}x{self.tile_n}" if self.tile_m else self.family

    @property
    def out_n(self) -> int:
        """The output columns of a tile."""
        return self.tile_n // 2 if self.family.endswith("gated") else self.tile_n

    @property
    def chunk(self) -> int:
        """The columns that one of a folded norm's statistics covers: `chunk_width` in csrc/hopper/epilogue.cuh."""
        return self.out_n if self.out_n < 64 else 32 if self.out_n % 64 else 64


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _persistent_plans(problem: Gemm, target: Target) -> Iterator[GemmPlan]:
    for family, tiles in PERSISTENT_TILES.items():
        for tile_m, tile_n in tiles if family.endswith("gated") == problem.gated else ():
            plan = GemmPlan(family, tile_m, tile_n)
            down, across = ceil_div(problem.m, tile_m), ceil_div(problem.n, plan.out_n)
            for cluster in (1, 2) if down > 1 else (1,):
                clusters = min(ceil_div(down, cluster) * across, target.multiprocessors // cluster)
                yield plan._replace(cluster=cluster, blocks=clusters * cluster, band=2048 // (tile_m * cluster))


def _split_plans(problem: Gemm, target: Target) -> Iterator[GemmPlan]:
    family, slices = "gemm_split_gated" if problem.gated else "gemm_split", ceil_div(problem.k, DEPTH)
    x_rows = min(ceil_div(problem.m, 8) * 8, 64)
    for tile_n in SPLIT_WIDTHS[family]:
        plan = GemmPlan(family, 64, tile_n)
        tiles = ceil_div(problem.m, 64) * ceil_div(problem.n, plan.out_n)
        for cluster in (1, 2, 3, 4, 6, 8):
            if cluster > 1 and (2 * cluster > slices or tiles * cluster > 2 * target.multiprocessors):
                break
            # `Layout` in csrc/hopper/gemm_split.cu
            stage = (x_rows + tile_n) * 2 * DEPTH
            inboxes = ceil_div(ceil_div(x_rows, 16), cluster) * (cluster - 1) * 16 * tile_n * 4
            fit = (_SPLIT_SHARED_BYTES - 1024 - max(inboxes, 64 * 2 * DEPTH - stage)) // stage
            if fit >= 3:
                stages = max(min(fit, ceil_div(slices, cluster), _MAX_STAGES), 2)
                yield plan._replace(cluster=cluster, blocks=tiles * cluster, stages=stages)


def gemm_plans(problem: Gemm, target: Target) -> list[GemmPlan]:
    """Every plan that gives the right answer."""
    folded = problem.takes_norm or problem.feeds_norm
    few_rows = problem.m <= 8 and problem.batch == 1 and not folded
    if problem.dtype == "float32":
        return [GemmPlan("gemm_simt"), *[GemmPlan("gemv_simt")] * few_rows]
    plans = [GemmPlan(f"gemv_{warps}") for warps in (4, 8, 16) if few_rows]
    if not folded:
        plans += [GemmPlan("gemm_wmma", 128, 128), GemmPlan("gemm_wmmadeep", 128, 128), GemmPlan("gemm_wmma", 64, 64)]
    if target.hopper and problem.batch == 1:
        plans += [*_persistent_plans(problem, target), *_split_plans(problem, target)]
    return [plan for plan in plans if not problem.feeds_norm or problem.n % plan.chunk == 0]


def _cost(plan: GemmPlan, problem: Gemm, target: Target) -> float:
    sms = target.multiprocessors
    if plan.family.startswith("gemv"):
        return 0 if plan.family in ("gemv_8", "gemv_simt") else 1
    if plan.family == "gemm_simt":
        return 2
    down, across, slices = ceil_div(problem.m, plan.tile_m), ceil_div(problem.n, plan.out_n), ceil_div(problem.k, DEPTH)
    if "wmma" in plan.family:
        return 1e6 + ceil_div(down * across * problem.batch, sms) * plan.tile_m**1.6
    rows = min(plan.tile_m, problem.m)
    if "split" in plan.family:
        per = max(plan.tile_n * 2, (rows + plan.tile_n) * 2.8, 110) / 1750
        return (
            2.2
            + ceil_div(plan.blocks, sms) * (ceil_div(slices, plan.cluster) * per + plan.tile_n * 0.006)
            + (plan.cluster > 1) * 0.5
        )
    waves = ceil_div(ceil_div(down, plan.cluster) * across * plan.cluster, plan.blocks)
    per = (
        max(plan.tile_m * plan.tile_n / 32, (rows + plan.tile_n / plan.cluster) * 2.9, (rows + plan.tile_n) * 2.1)
        / 1750
    )
    epilogue = plan.tile_m * plan.tile_n * (2.2e-5 + 4e-5 * problem.activated)
    if "pingpong" in plan.family:
        return 2.6 + waves * max(slices * per * 1.03, epilogue) + 1.7 * epilogue + 0.3 * (plan.cluster - 1)
    return 2.6 + waves * (slices * per + epilogue) + 0.3 * (plan.cluster - 1)


@lru_cache(maxsize=4096)
def choose_gemm(problem: Gemm, target: Target) -> GemmPlan:
    """The plan that should be fastest."""
    return min(gemm_plans(problem, target), key=lambda plan: _cost(plan, problem, target))
