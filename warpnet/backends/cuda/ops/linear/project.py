"""Projections of a few rows by csrc/decode/project.cu, and the norm of the float32 residual stream.

`python -m tuning.sweep_decode` times the schedules that the choices here rest on.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

from warpnet.backends.cuda.interface import project
from warpnet.backends.cuda.interface.common import HALF_SHARED_BYTES, Activation, NormKind
from warpnet.backends.cuda.interface.project import NORM_THREADS, PROJECT_STEP, ProjectLayout, ProjectParams
from warpnet.backends.cuda.launch import Launch, is_aligned, present, scratch
from warpnet.backends.cuda.lowering import Lowering
from warpnet.backends.cuda.ops.views import converted
from warpnet.backends.cuda.target import Target, ceil_div, round_up
from warpnet.core.operands import Norm, Quantized, WeightFormat
from warpnet.core.ops import Linear, Normalize
from warpnet.core.tensor import Tensor

_LEAST_RING_BYTES = 48 * 1024  # with less in flight on each SM, a GEMM reads the weight faster
LARGE_SHARE_BYTES = 400 << 10  # of a weight for each SM, from which a deep ring is worth the whole SM


class Projection(NamedTuple):
    """A problem. `n` counts output columns, and `normed` asks for the norm to be included."""

    m: int
    n: int
    k: int
    gated: bool = False
    normed: bool = False
    on_residual_stream: bool = True
    format: WeightFormat | None = None

    @property
    def rows_each(self) -> int:
        """The rows of the weight for each column of the result."""
        return 2 if self.gated else 1


class NormPlan(NamedTuple):
    """`threads` threads hold a row of the residual stream, each `vectors` vectors of four."""

    kernel: str
    vectors: int
    threads: int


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
    shapes = product(project.PRE_NORMS, (32, 64, 128, NORM_THREADS))
    plans = [NormPlan(each.kernel, each.vectors, threads) for each, threads in shapes]
    return [plan for plan in plans if width % 4 == 0 and 0 < width <= 4 * plan.vectors * plan.threads]


@lru_cache(maxsize=64)
def choose_norm(width: int, target: Target) -> NormPlan | None:
    """The plan of a norm that is a launch of its own."""
    return next(iter(norm_plans(width, target)), None)


def pre_norm(lowering: Lowering, x: Tensor, norm: Norm, dtype: str) -> Tensor:
    """Emit the norm of the float32 `x`, and return it rounded to `dtype`."""
    plan = choose_norm(x.shape[1], lowering.target)
    if plan and dtype != "float32" and all(map(is_aligned, (x, *norm.vectors))):
        out = scratch(x, x.shape, dtype)
        params = ProjectParams(x=x, out=out, m=x.shape[0], k=x.shape[1], row_threads=plan.threads)
        _set_norm(params, norm)
        lowering.emit(Launch(f"{plan.kernel}.{dtype}", params, prefetches=norm.vectors))
        return out
    gain, shift = (None if v is None else converted(lowering, v, "float32") for v in (norm.weight, norm.bias))
    return converted(lowering, lowering.compute(Normalize(x, Norm(norm.kind, norm.eps, gain, shift))), dtype)


def norm_is_aligned(op: Linear) -> bool:
    """Whether `op` has a norm that a projection can read."""
    return op.pre_norm is not None and all(map(is_aligned, (op.x, *op.pre_norm.vectors)))


def after_its_norm(lowering: Lowering, op: Linear) -> Linear:
    """Emit the norm as a launch of its own, and return what is left of `op`."""
    assert op.pre_norm
    return replace(op, x=pre_norm(lowering, op.x, op.pre_norm, op.weight.dtype), pre_norm=None)


def kernel_for(
    problem: Projection, target: Target, kernels: tuple[project.ProjectKernel, ...]
) -> tuple[str, int] | None:
    """Which of `kernels` can hold the problem's rows, and the threads that share a row's norm."""
    if problem.m > project.PROJECT_MAX_ROWS:
        return None
    if not problem.normed:
        return next(each.kernel for each in kernels if not each.vectors and problem.m <= 8 * each.halves), 0
    for plan, each in product(norm_plans(problem.k, target), kernels):
        if plan.threads * problem.m <= NORM_THREADS and each.vectors == plan.vectors:
            return each.kernel, plan.threads
    return None


def with_ring(
    layout_of: Callable[[ProjectPlan], ProjectLayout], plan: ProjectPlan, loads: int, most_bytes: int
) -> ProjectPlan | None:
    """`plan` with the deepest ring that fits and that `loads` loads would fill; None if they could not overlap."""
    sizes = layout_of(plan)
    stages = min((most_bytes - sizes.ring) // sizes.stage_bytes, loads, project.PROJECT_MAX_STAGES)
    return plan._replace(stages=stages) if stages >= min(loads, 2) else None


def _pitch(elements: int) -> int:
    """A quarter of a warp reads 64 bytes from each of two rows, which must fall in different banks."""
    return 2 * round_up(elements, 64) + 64


def _x_offset(problem: Projection) -> int:
    """Where x starts in shared memory, after the two buffers of partial sums."""
    return project.SUMS_OFFSET + 2 * problem.m * project.SUM_PITCH * 4


def _ring_offset(problem: Projection) -> int:
    return round_up(_x_offset(problem) + problem.m * _pitch(problem.k), 128)


def layout(problem: Projection, plan: ProjectPlan) -> ProjectLayout:
    """The shared memory of a block."""
    ring, stage_bytes = _ring_offset(problem), plan.tile_columns * problem.rows_each * _pitch(plan.chunk)
    return ProjectLayout(
        x=_x_offset(problem),
        x_pitch=_pitch(problem.k),
        ring=ring,
        weight_pitch=_pitch(plan.chunk),
        stage_bytes=stage_bytes,
        bytes=ring + plan.stages * stage_bytes,
    )


def schedule(
    problem: Projection, target: Target, tile_rows: int, stage_bytes: int, blocks: int, most_bytes: int | None = None
) -> ProjectPlan | None:
    """The plan with even tiles and stages of at most these sizes, and the deepest ring that is of use and fits."""
    if not problem.k or problem.k % PROJECT_STEP or not (kernel := kernel_for(problem, target, project.PROJECTIONS)):
        return None
    blocks = min(blocks, problem.n)
    share, steps = ceil_div(problem.n, blocks), problem.k // PROJECT_STEP
    tiles = ceil_div(share, tile_rows // problem.rows_each)
    columns = ceil_div(share, tiles)
    most_steps = max(stage_bytes // (2 * PROJECT_STEP * columns * problem.rows_each), 1)
    if most_steps < steps:  # eight warps share a chunk's steps, and whole lines of memory are best
        most_steps -= most_steps % 8 if most_steps > 8 else 0
        most_steps = min(most_steps, round_up(ceil_div(steps, ceil_div(steps, most_steps)), 8))
    chunk = PROJECT_STEP * min(most_steps, steps)
    plan, loads = ProjectPlan(*kernel, blocks, columns, chunk, 0), tiles * ceil_div(problem.k, chunk)
    return with_ring(partial(layout, problem), plan, loads, most_bytes or target.shared_budget)


def project_plans(problem: Projection, target: Target) -> list[ProjectPlan]:
    """A spread of plans that give the right answer."""
    sms = target.multiprocessors
    options = product((8, 16, 32), (8 << 10, 16 << 10, 24 << 10, 32 << 10, 48 << 10), (sms, sms // 2, 2 * sms))
    return list(dict.fromkeys(filter(None, (schedule(problem, target, *option) for option in options))))


@lru_cache(maxsize=4096)
def choose_project(problem: Projection, target: Target) -> ProjectPlan | None:
    """The plan that should be fastest, or None if a GEMM is better or the only way.

    The kernel wins only among the other early kernels of a decoder's step, which all work on the residual stream.
    Without dependent launch and bulk copies, a norm and a matrix-vector kernel are faster.
    """
    sms = target.multiprocessors
    weight_bytes = 2 * problem.k * ceil_div(problem.n, sms) * problem.rows_each
    room = target.shared_budget - _ring_offset(problem)
    if not (target.hopper and problem.on_residual_stream) or room < min(weight_bytes, _LEAST_RING_BYTES):
        return None
    if problem.m > (8 if weight_bytes <= room else 2):  # wgmma takes further rows at no cost
        return None
    # Each tile and each stage adds latency after the previous kernel ends, which is the bound while a block's share of
    # the weight fits in shared memory. Beyond that, long contiguous reads of each row are fastest, and for the largest
    # shares a deep ring is worth the whole SM.
    if weight_bytes <= room:
        best = schedule(problem, target, 32, (48 if weight_bytes <= 48 << 10 else 32) << 10, sms)
    elif weight_bytes > LARGE_SHARE_BYTES:
        best = schedule(problem, target, 16, 32 << 10, sms, 2 * HALF_SHARED_BYTES)
    else:
        best = schedule(problem, target, 8 if problem.k >= 8192 else 16, (16 if problem.k >= 8192 else 32) << 10, sms)
    return best or schedule(problem, target, 8, 16 << 10, sms)


def emit_projection(
    lowering: Lowering, op: Linear, out: Tensor, plan: ProjectPlan, sizes: ProjectLayout
) -> ProjectParams:
    """`op` as one launch, on a weight of either kind."""
    weight = op.weight.data if isinstance(op.weight, Quantized) else op.weight
    params = ProjectParams(
        x=op.x,
        weight=weight,
        bias=op.bias,
        residual=op.residual,
        out=out,
        m=out.shape[0],
        n=out.shape[1],
        k=op.weight.shape[1],
        activation=Activation[op.activation or "none"],
        gated=op.gated,
        fp32_out=out.dtype == "float32",
        row_threads=plan.row_threads,
        blocks=plan.blocks,
        tile_columns=plan.tile_columns,
        chunk=plan.chunk,
        stages=plan.stages,
        bulk=lowering.target.hopper,
        evict_first=True,
        layout=sizes,
    )
    prefetches = present(weight, op.bias)
    if op.pre_norm:
        _set_norm(params, op.pre_norm)
        prefetches += op.pre_norm.vectors
    lowering.emit(Launch(f"{plan.kernel}.{op.weight.dtype}", params, prefetches=prefetches))
    return params


def _set_norm(params: ProjectParams, norm: Norm) -> None:
    params.norm = NormKind[norm.kind]
    params.eps = float(norm.eps)
    params.gain = norm.weight
    params.shift = norm.bias
