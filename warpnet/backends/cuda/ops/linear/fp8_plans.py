"""The schedules of the FP8 kernels, and the choice among them. `python -m tuning.sweep_fp8` times them."""

from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from warpnet.backends.cuda.interface import fp8
from warpnet.backends.cuda.interface.common import HALF_SHARED_BYTES, HOPPER_SHARED_BYTES
from warpnet.backends.cuda.interface.fp8 import FP8_BAND_ROWS, FP8_PART_ROWS, FP8_SLICE, Fp8Gemm, Fp8GemmLayout
from warpnet.backends.cuda.interface.gemm import Result
from warpnet.backends.cuda.interface.project import NORM_THREADS, NORM_WARPS, SUMS_OFFSET, ProjectLayout
from warpnet.backends.cuda.ops.linear.project import LARGE_SHARE_BYTES, Projection, ProjectPlan, with_ring
from warpnet.backends.cuda.target import Target, ceil_div, round_up
from warpnet.formats.fp8 import Fp8

_ROUND = NORM_WARPS * FP8_SLICE  # the columns that give each warp of a projection a tile
_PART_BYTES = FP8_PART_ROWS * FP8_SLICE


class Product(NamedTuple):
    """A problem for the GEMM. `n` counts output columns."""

    m: int
    n: int
    k: int
    result: Result


class GemmPlan(NamedTuple):
    """A tile, and the schedule fields of its params."""

    tile: Fp8Gemm
    pair: int
    split: int
    blocks: int
    stages: int
    band: int = 8

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return self.tile.kernel


def padded_rows(m: int) -> int:
    """The rows that activations in FP8 have room for, so that no tile reaches outside them."""
    return round_up(m, 16 if m <= 64 else 128)


def gemm_layout(m: int, tile: Fp8Gemm, stages: int) -> Fp8GemmLayout:
    """The shared memory of a block."""
    x_rows = min(64 * tile.groups, padded_rows(m))
    stage_bytes = x_rows * FP8_SLICE + tile.parts * _PART_BYTES
    buffered = tile.groups > 1 and tile.result is not Result.fp32
    briefing = stages * stage_bytes + buffered * 4 * tile.groups * fp8.FP8_WARP_OUTPUT_BYTES
    return Fp8GemmLayout(
        x_rows=x_rows,
        stage_bytes=stage_bytes,
        outputs=stages * stage_bytes,
        briefing=briefing,
        barriers=briefing + fp8.FP8_BRIEFING_BYTES,
        bytes=briefing + fp8.FP8_BRIEFING_BYTES + fp8.FP8_BARRIER_BYTES,
    )


def _clusters(problem: Product, tile: Fp8Gemm, pair: int) -> int:
    """The number of tiles, or of pairs of them."""
    columns = FP8_PART_ROWS * (1 if tile.result is Result.gated else tile.parts)
    return ceil_div(problem.m, 64 * tile.groups * pair) * ceil_div(problem.n, columns)


def _schedule(problem: Product, target: Target, tile: Fp8Gemm, pair: int, split: int, resident: int) -> GemmPlan | None:
    """The plan with the deepest ring that leaves room for `resident` blocks on an SM."""
    slices, cluster = ceil_div(problem.k, FP8_SLICE), pair * split
    if cluster > fp8.FP8_MAX_CLUSTER or not target.cluster_room[cluster] or resident * tile.groups > 2:
        return None
    if problem.m <= 64 * (tile.groups * pair // 2) or ceil_div(slices, split) * (split - 1) >= slices:
        return None
    clusters = _clusters(problem, tile, pair)
    room = resident * target.cluster_room[cluster] // cluster
    if split > 1 and clusters > room:
        return None
    none, one = (gemm_layout(problem.m, tile, stages) for stages in (0, 1))
    most_bytes = HALF_SHARED_BYTES if resident > 1 else HOPPER_SHARED_BYTES
    stages = min((most_bytes - none.bytes) // (one.bytes - none.bytes), fp8.FP8_MAX_STAGES)
    inboxes = ceil_div(4 * tile.groups, split) * (split - 1) * 16 * 4 * FP8_PART_ROWS * tile.parts
    if inboxes > stages * one.stage_bytes:
        return None
    blocks = cluster * (clusters if split > 1 else min(clusters, room))
    return GemmPlan(tile, pair, split, blocks, stages, 16 // pair)


def gemm_plans(problem: Product, target: Target) -> list[GemmPlan]:
    """Every plan that gives the right answer."""
    tiles = (tile for tile in fp8.FP8_GEMMS if tile.result is problem.result)
    options = product(tiles, (1, 2), (1, 2, 3, 4, 6, 8), (2, 1))
    return list(filter(None, (_schedule(problem, target, *option) for option in options)))


def _clocks(plan: GemmPlan, problem: Product, target: Target) -> float:
    """A rough time: the slowest of the tensor cores, L2 and memory, and then the sums' exchange and the epilogue."""
    tile, cluster, layout = plan.tile, plan.pair * plan.split, gemm_layout(problem.m, plan.tile, plan.stages)
    resident = 2 if layout.bytes <= HALF_SHARED_BYTES and tile.groups == 1 else 1
    tiles, room = _clusters(problem, tile, plan.pair) * cluster, resident * target.cluster_room[cluster]
    waves, running = ceil_div(tiles, room), min(tiles, room)
    sharing = ceil_div(running, target.multiprocessors)
    slices = ceil_div(problem.k, FP8_SLICE * plan.split)
    fetched = layout.x_rows * FP8_SLICE + tile.parts * _PART_BYTES / plan.pair
    products = tile.parts * (700 if tile.groups * sharing > 1 else 430)
    each = max(products, fetched * running / 4300, sharing * layout.stage_bytes / 44, 2000 / plan.stages)
    memory = problem.n * problem.k * (2 if problem.result is Result.gated else 1) / 1700
    ending = 1200 * tile.parts + (plan.split > 1) * 150 * plan.split * tile.parts
    readers = plan.pair * ceil_div(problem.m, 64 * tile.groups * plan.pair)  # of each part of the weight
    in_flight = running * plan.stages * tile.parts * _PART_BYTES / readers
    return max(waves * (slices * each + ending), memory * (1 + 2e6 / in_flight) + ending) + 1500 * (resident == 1)


@lru_cache(maxsize=4096)
def choose_gemm(problem: Product, target: Target) -> GemmPlan:
    """The plan that should be fastest."""
    return min(gemm_plans(problem, target), key=lambda plan: _clocks(plan, problem, target))


def project_layout(problem: Projection, plan: ProjectPlan) -> ProjectLayout:
    """The shared memory of a block. With a norm x lies there whole; without, each warp has slots for a few tiles."""
    x = SUMS_OFFSET + NORM_WARPS * problem.m * 2 * FP8_BAND_ROWS * 4
    x_pitch = 2 * round_up(problem.k, 16) + 16  # a quarter of a warp reads every other 16 bytes of two rows
    slots = 4 if 4 * problem.m <= fp8.FP8_X_SLOT_ROWS else 2
    ring = round_up(x + problem.m * (x_pitch if problem.normed else slots * NORM_WARPS * fp8.FP8_X_SLOT_PITCH), 128)
    assert problem.format
    band_pitch = problem.format.data_shape((FP8_BAND_ROWS, plan.chunk))[1]
    stage_bytes = band_pitch * (plan.tile_columns // FP8_BAND_ROWS) * problem.rows_each
    return ProjectLayout(
        x=x,
        x_pitch=x_pitch,
        ring=ring,
        weight_pitch=band_pitch,
        stage_bytes=stage_bytes,
        bytes=ring + plan.stages * stage_bytes,
    )


def project_schedule(problem: Projection, bands: int, rounds: int, blocks: int, most_bytes: int) -> ProjectPlan | None:
    """The plan with even shares, passes of at most `bands`, and `rounds` tiles of each in a stage for every warp."""
    assert isinstance(problem.format, Fp8)
    if problem.m > fp8.FP8_PROJECT_ROWS or problem.k % 8 or (problem.gated and problem.n % FP8_BAND_ROWS):
        return None
    threads = NORM_THREADS >> (problem.m - 1).bit_length()
    needed = ceil_div(problem.k, 4 * threads) if problem.normed else 0
    if not (kernel := next((each.kernel for each in fp8.FP8_PROJECTIONS if each.vectors >= needed), None)):
        return None
    units = ceil_div(problem.n, FP8_BAND_ROWS)
    share = ceil_div(units, blocks)
    columns = FP8_BAND_ROWS * (1 if problem.gated else min(bands, share))
    chunk = min(rounds * _ROUND, round_up(problem.k, FP8_SLICE))
    kernel += "_block" if problem.format.group else ""
    plan = ProjectPlan(kernel, threads, ceil_div(units, share), columns, chunk, 0)
    loads = ceil_div(share * FP8_BAND_ROWS, columns) * ceil_div(problem.k, chunk)
    return with_ring(partial(project_layout, problem), plan, loads, most_bytes)


def project_plans(problem: Projection, target: Target) -> list[ProjectPlan]:
    """A spread of plans that give the right answer."""
    sms = target.multiprocessors
    budgets = (target.shared_budget, *([74 << 10, 2 * HALF_SHARED_BYTES] if target.hopper else []))
    options = product((2, 1), (1, 2), (sms, 2 * sms), budgets)
    return list(dict.fromkeys(filter(None, (project_schedule(problem, *option) for option in options))))


@lru_cache(maxsize=4096)
def choose_project(problem: Projection, target: Target) -> ProjectPlan | None:
    """The plan that should be fastest, or None if no kernel takes the problem."""
    sms, budget = target.multiprocessors, target.shared_budget
    if target.hopper and problem.n * problem.rows_each * problem.k > sms * LARGE_SHARE_BYTES:
        return project_schedule(problem, 2, 1, sms, 2 * HALF_SHARED_BYTES)
    blocks = 2 * sms if target.hopper and problem.n > 2 * FP8_BAND_ROWS * sms else sms
    return project_schedule(problem, 2, 1, blocks, budget) or project_schedule(problem, 1, 1, blocks, budget)
