"""Schedules the projection of a few rows by csrc/decode/project.cu, and the norm of the float32 stream."""

from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from warpnet.backends.cuda.gemm_plans import HALF_SHARED_BYTES, ceil_div
from warpnet.backends.cuda.settings import Target

MAX_ROWS, WARPS = 16, 8
_MAX_STAGES, _STEP, _NORM_THREADS = 16, 32, 32 * WARPS
_PORTABLE_SHARED_BYTES = 99 * 1024
_LEAST_RING_BYTES = 48 * 1024  # with less in flight on each SM, a GEMM reads the weight faster
_LARGE_SHARE_BYTES = 400 * 1024


class Projection(NamedTuple):
    """A problem. `n` counts output columns, and `normed` asks for the norm to be included."""

    m: int
    n: int
    k: int
    gated: bool = False
    normed: bool = False
    bits: int = 16  # of the weight; `choose_packed` takes those with fewer


class NormPlan(NamedTuple):
    """`threads` threads hold a row of the stream, each `vectors` vectors of four."""

    vectors: int
    threads: int

    @property
    def kernel(self) -> str:
        """Its name in the extension, without the dtype."""
        return f"stream_norm_{self.vectors}"


class ProjectPlan(NamedTuple):
    """A kernel, and the schedule fields of its params."""

    kernel: str
    row_threads: int
    blocks: int
    tile_columns: int
    chunk: int
    stages: int


def norm_plans(width: int, _: Target) -> list[NormPlan]:
    """Every way to hold a row, those with the fewest vectors first; none if it is too wide or not whole vectors."""
    plans = [NormPlan(*shape) for shape in product((1, 2, 4, 8), (32, 64, 128, _NORM_THREADS))]
    return [plan for plan in plans if width % 4 == 0 and 0 < width <= 4 * plan.vectors * plan.threads]


def choose_norm(width: int, target: Target) -> NormPlan | None:
    """The plan of a norm that is a launch of its own."""
    return next(iter(norm_plans(width, target)), None)


def fused_norm_plans(problem: Projection, target: Target) -> list[NormPlan]:
    """The plans with which one block holds all of a projection's rows at once."""
    return [plan for plan in norm_plans(problem.k, target) if plan.threads * problem.m <= _NORM_THREADS]


def shared_budget(target: Target) -> int:
    """The shared memory that a block of a decoder's step takes at most, as a rule. On Hopper two such share an SM."""
    return HALF_SHARED_BYTES if target.hopper else _PORTABLE_SHARED_BYTES


def ring_stages(bytes_with: Callable[[int], int], loads: int, most_bytes: int) -> int:
    """The depth of the deepest ring that fits and that `loads` loads would fill; 0 if they could not overlap in it."""
    fixed = bytes_with(0)
    stages = min((most_bytes - fixed) // (bytes_with(1) - fixed), loads, _MAX_STAGES)
    return stages if stages >= min(loads, 2) else 0


def _pitch(elements: int) -> int:
    return ceil_div(elements, 64) * 128 + 64


def shared_bytes(problem: Projection, tile_columns: int, chunk: int, stages: int) -> int:
    """`Layout` in csrc/decode/project.cu."""
    before_ring = ceil_div(512 + problem.m * (2 * 72 * 4 + _pitch(problem.k)), 128) * 128
    return before_ring + stages * (tile_columns << problem.gated) * _pitch(chunk)


def _kernel(problem: Projection, target: Target) -> tuple[str, int] | None:
    """The kernel that can run `problem`, and the threads that share a row's norm."""
    if not (problem.m <= MAX_ROWS and problem.k > 0 and problem.k % _STEP == 0):
        return None
    if not problem.normed:
        return "project_8" if problem.m <= 8 else "project_16", 0
    return next(((f"project_norm_{plan.vectors}", plan.threads) for plan in fused_norm_plans(problem, target)), None)


def schedule(
    problem: Projection, target: Target, tile_rows: int, stage_bytes: int, blocks: int, most_bytes: int | None = None
) -> ProjectPlan | None:
    """The plan with even tiles and stages of at most these sizes, and the deepest ring that is of use and fits."""
    if not (kernel := _kernel(problem, target)):
        return None
    blocks = min(blocks, problem.n)
    each, steps = ceil_div(problem.n, blocks), problem.k // _STEP
    tiles = ceil_div(each, tile_rows >> problem.gated)
    columns = ceil_div(each, tiles)
    most_steps = max(stage_bytes // (2 * _STEP * columns << problem.gated), 1)
    if most_steps < steps:  # eight warps share a chunk's steps, and whole lines of memory are best
        most_steps -= most_steps % 8 if most_steps > 8 else 0
        most_steps = min(most_steps, ceil_div(steps, 8 * ceil_div(steps, most_steps)) * 8)
    chunk = _STEP * min(most_steps, steps)
    loads = tiles * ceil_div(problem.k, chunk)
    stages = ring_stages(partial(shared_bytes, problem, columns, chunk), loads, most_bytes or shared_budget(target))
    return ProjectPlan(*kernel, blocks, columns, chunk, stages) if stages else None


def project_plans(problem: Projection, target: Target) -> list[ProjectPlan]:
    """A spread of plans that give the right answer."""
    sms = target.multiprocessors
    options = product((8, 16, 32), (8 << 10, 16 << 10, 24 << 10, 32 << 10, 48 << 10), (sms, sms // 2, 2 * sms))
    return list(dict.fromkeys(filter(None, (schedule(problem, target, *option) for option in options))))


@lru_cache(maxsize=4096)
def choose_project(problem: Projection, target: Target) -> ProjectPlan | None:
    """The plan that should be fastest, or None if a GEMM is better or the only way."""
    sms = target.multiprocessors
    rows = ceil_div(problem.n, sms) << problem.gated
    weight_bytes = 2 * problem.k * rows
    room = shared_budget(target) - shared_bytes(problem, 0, 0, 0)
    if room < min(weight_bytes, _LEAST_RING_BYTES):
        return None
    if target.hopper and problem.m > (8 if weight_bytes <= room else 2):  # wgmma takes further rows at no cost
        return None
    # Each tile and each stage adds to the path after the wait, which is what counts while a block's share fits.
    # Beyond that memory likes long runs of each row, and for the largest shares a deep ring is worth the whole SM.
    if weight_bytes <= room:
        best = schedule(problem, target, 32, (48 if weight_bytes <= 48 << 10 else 32) << 10, sms)
    elif target.hopper and weight_bytes > _LARGE_SHARE_BYTES:
        best = schedule(problem, target, 16, 32 << 10, sms, 2 * HALF_SHARED_BYTES)
    else:
        best = schedule(problem, target, 8 if problem.k >= 8192 else 16, (16 if problem.k >= 8192 else 32) << 10, sms)
    return best or schedule(problem, target, 8, 16 << 10, sms)
