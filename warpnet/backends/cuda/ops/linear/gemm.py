"""Picks the GEMM plan that should be fastest, and emits it. Nothing is timed on a user's machine."""

from dataclasses import replace
from functools import lru_cache

from warpnet.backends.cuda.interface.common import Activation, NormKind
from warpnet.backends.cuda.interface.elementwise import RepackParams
from warpnet.backends.cuda.interface.gemm import GEMV_MAX_ROWS, GemmParams
from warpnet.backends.cuda.launch import Launch, is_aligned, scratch
from warpnet.backends.cuda.lowering import Lowering
from warpnet.backends.cuda.ops.linear.fold import FoldedLinear
from warpnet.backends.cuda.ops.linear.gemm_cost import fastest
from warpnet.backends.cuda.ops.linear.gemm_plans import Gemm, GemmPlan, gemm_plans, schedule
from warpnet.backends.cuda.target import Target, ceil_div, round_up
from warpnet.core.ops import Linear
from warpnet.core.tensor import Tensor

_WARP_START = 350  # what starting and ending a warp of gemv_simt costs, in elements of k
_TILED_OUTPUTS = 1200  # for each SM, at which with a long k the two float32 kernels take equally long


def _portable_cost(plan: GemmPlan, problem: Gemm, sms: int) -> float:
    """For few rows, matrix-vector kernels first, and then by the busiest SM's work in multiply-adds.

    Loading an element counts as 32, starting and ending a tile as 128 more of k, and adding up split sums as a
    launch and 4 for each. On an H100, in the shapes that they were fitted to, the choice is 1% slower than the best.
    """
    if plan.kernel == "gemv_simt" and problem.m > GEMV_MAX_ROWS:
        # It reads both operands again for each output, which still beats a few tiles that each walk all of k.
        outputs = problem.m * problem.weight_rows
        return outputs * (problem.k + _WARP_START) / (_TILED_OUTPUTS * sms * max(problem.k, 1))
    if plan.kernel == "gemv_wide":
        return 0.5
    if plan.algorithm == "gemv":
        # Four warps a block are best when there are blocks enough to keep every SM loading.
        return -1 if (plan.kernel == "gemv_4") == (problem.n > 256 * sms) else 0
    if plan.algorithm == "simt":
        return 1
    tiles = problem.batch * ceil_div(problem.m, plan.tile_m) * ceil_div(problem.weight_rows, plan.tile_n)
    each_k = plan.tile_m * plan.tile_n + 32 * (plan.tile_m + plan.tile_n)
    adding = 3e6 + 4 * plan.parts * problem.m * problem.weight_rows if plan.parts > 1 else 0
    return ceil_div(tiles * plan.parts, sms) * each_k * (problem.k / plan.parts + 128) + adding


@lru_cache(maxsize=4096)
def choose_gemm(problem: Gemm, target: Target) -> GemmPlan:
    """The plan with the lowest predicted cost."""
    plans, sms = gemm_plans(problem, target), target.multiprocessors
    hopper = [plan for plan in plans if plan.blocks]
    # In a graph a Hopper kernel fetches more of its weight early, which outweighs a matrix-vector kernel's quick start.
    if hopper and (problem.in_graph or not any(plan.kernel == "gemv_8" for plan in plans)):
        return fastest(hopper, problem, target)
    unwanted = "mma" if target.wmma else "wmma"
    portable = [plan for plan in plans if not plan.blocks and plan.algorithm != unwanted]
    return min(portable, key=lambda plan: _portable_cost(plan, problem, sms))


def operand(lowering: Lowering, matrix: Tensor, batch: int, rows: int, k: int, *, transposed: bool = False) -> Tensor:
    """`matrix` as the GEMM kernels read it: `[batch, rows, k]`, with 16-bit rows in whole, aligned vectors."""
    any_pitch = matrix.dtype == "float32"
    pitch = k if any_pitch else round_up(k, 8)
    if k and pitch == k and (any_pitch or is_aligned(matrix)) and not (transposed and rows > 1):
        return matrix.reshape(batch, rows, k)
    out = scratch(matrix, (batch, rows, pitch or 8))
    params = RepackParams(
        source=matrix, out=out, batch=batch, rows=rows, columns=k, pitch=pitch or 8, transposed=transposed
    )
    lowering.emit(Launch(f"repack.{out.dtype}", params))
    return out


def emit_gemm(lowering: Lowering, op: Linear, x: Tensor, weight: Tensor, out: Tensor) -> None:
    """`op` with the `x` and `weight` that `operand` gave."""
    batch, m, k = x.shape
    n = weight.shape[1] // 2 if op.gated else weight.shape[1]
    fold = op if isinstance(op, FoldedLinear) else None
    aligned = n % 8 == 0 and is_aligned(out) and (op.residual is None or is_aligned(op.residual))
    problem = Gemm(
        m,
        n,
        k,
        weight.dtype,
        batch,
        gated=op.gated,
        activated=bool(op.activation),
        residual=op.residual is not None,
        takes_norm=bool(fold and fold.takes),
        feeds_norm=bool(fold and fold.feeds),
        in_graph=lowering.in_graph,
        fp32_out=out.dtype != weight.dtype,
        misaligned=not aligned,
    )
    plan = choose_gemm(problem, lowering.target)
    params = GemmParams(
        x=x,
        weight=weight,
        bias=op.bias,
        residual=op.residual,
        out=out,
        m=m,
        n=n,
        k=k,
        batch=batch,
        activation=Activation[op.activation or "none"],
        gated=op.gated,
        fp32_out=problem.fp32_out,
    )
    if plan.algorithm == "mma":
        return _emit_mma(lowering, plan, params, weight)
    if plan.blocks:  # a Hopper kernel
        schedule(params, problem, plan)
        params.backwards = lowering.backwards()
        if op.bias is not None and (n % 2 or not is_aligned(op.bias)):
            params.bias = padded = operand(lowering, op.bias, 1, op.bias.size // n, n)
            params.vector_pitch = padded.shape[2]
    if fold:
        _add_fold(lowering, params, fold, out, plan)
    # The float32 epilogue of the other Hopper kernels stores straight from registers.
    by_tma = plan.algorithm == "swapped" or (plan.blocks > 0 and not problem.fp32_out)
    prefetches = [weight] if lowering.in_graph else []
    lowering.emit(Launch(f"{plan.kernel}.{weight.dtype}", params, prefetches=prefetches, stores_by_tma=by_tma))


def _emit_mma(lowering: Lowering, plan: GemmPlan, params: GemmParams, weight: Tensor) -> None:
    """Blocks that share a tile's k store their bare sums, and a second kernel adds those and finishes them."""
    params.cluster = plan.parts
    if plan.parts == 1:
        return lowering.emit(Launch(f"{plan.kernel}.{weight.dtype}", params))
    _, rows, k = weight.shape
    sums = scratch(weight, (plan.parts, params.m, rows), "float32")
    bare = GemmParams(x=params.x, weight=weight, out=sums, m=params.m, n=rows, k=k, fp32_out=True, cluster=plan.parts)
    lowering.emit(Launch(f"{plan.kernel}.{weight.dtype}", bare))
    lowering.emit(Launch(f"finish_gemm.{weight.dtype}", replace(params, x=sums, weight=None)))


def _add_fold(lowering: Lowering, params: GemmParams, op: FoldedLinear, out: Tensor, plan: GemmPlan) -> None:
    """A GEMM that feeds a norm leaves its rows' statistics in the notes, for those that take the norm."""
    if op.takes:
        stored = op.residual if op.residual is not None and op.takes_residual else op.x
        params.stats_in = statistics = lowering.notes[stored._memory]
        params.stats_in_parts = statistics.shape[0]
        params.stats_scale_residual = op.takes_residual
        params.shift = op.shift
        params.eps = float(op.takes.eps)
    if op.feeds:
        params.stats_out = lowering.notes[out._memory] = scratch(out, (params.n // plan.chunk, params.m, 2), "float32")
        params.gain = op.feeds.weight
        params.norm = NormKind[op.feeds.kind]
