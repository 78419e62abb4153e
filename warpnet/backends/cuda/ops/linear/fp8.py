"""Products with FP8 weights. A few rows keep their 16 bits; on Hopper, more are narrowed to FP8 themselves.

Where it can, the kernel that makes those rows narrows them: the norm before the product, or the FP8 GEMM before it.
"""

from dataclasses import replace

from warpnet.backends.cuda.interface import fp8
from warpnet.backends.cuda.interface.common import Activation, NormKind
from warpnet.backends.cuda.interface.fp8 import (
    FP8_BAND_ROWS,
    FP8_PROJECT_ROWS,
    FP8_ROW_THREADS,
    FP8_SLICE,
    Fp8GemmParams,
    Fp8MatrixParams,
    Fp8RowParams,
)
from warpnet.backends.cuda.interface.gemm import Result
from warpnet.backends.cuda.interface.rows import RowParams
from warpnet.backends.cuda.launch import Launch, is_aligned, present, scratch
from warpnet.backends.cuda.lowering import Lowering
from warpnet.backends.cuda.ops.linear import fp8_plans, project
from warpnet.backends.cuda.ops.linear.fp8_plans import Product, padded_rows
from warpnet.backends.cuda.ops.linear.project import Projection
from warpnet.backends.cuda.target import Target, ceil_div, round_up
from warpnet.core.operands import Quantized
from warpnet.core.ops import Linear
from warpnet.core.tensor import Tensor
from warpnet.errors import InputError
from warpnet.formats.fp8 import Fp8

# Without the GEMM, up to this many rows move fewer bytes through a projection for each few than by dequantising.
_MOST_SLICED_ROWS = 4 * FP8_PROJECT_ROWS
_WIDEST_NORM = 8 * FP8_ROW_THREADS * fp8.FP8_ROWS[-1].vectors
_SINGLE_USE = "an FP8 GEMM's result that only the next op reads"


def multiply(lowering: Lowering, op: Linear, weight: Quantized, out: Tensor) -> Linear | None:
    """Emit `op`, whose x and `out` are matrices. If no kernel reads the codes, return what is left to do."""
    form, (m, n), k = weight.format, out.shape, weight.shape[1]
    assert isinstance(form, Fp8)
    if not is_aligned(weight.data):
        raise InputError("the data of a quantised matrix must start on 16 bytes")
    if weight.dtype == "float32" or k % 8 or form.group not in (0, FP8_SLICE) or (op.gated and n % FP8_BAND_ROWS):
        return op
    whole_blocks = form.square and not (op.gated and n % FP8_SLICE)
    aligned = n % 8 == 0 and all(map(is_aligned, present(op.bias, op.residual, out)))
    has_gemm = lowering.target.hopper and aligned and (whole_blocks or not form.group)
    few = m <= (FP8_PROJECT_ROWS if has_gemm else _MOST_SLICED_ROWS)
    if few and (op.residual is None or out.dtype == "float32"):
        return _project(lowering, op, form, out)
    if not has_gemm:
        return op
    if op.pre_norm and not (project.norm_is_aligned(op) and k <= _WIDEST_NORM):
        op = project.after_its_norm(lowering, op)
    if not is_aligned(op.x):
        return op
    _emit_gemm(lowering, op, weight, *_narrowed(lowering, op), out)
    return None


def dequantize(lowering: Lowering, matrix: Quantized) -> Tensor:
    """Emit the launch that writes all of a matrix's values, rounded to its dtype, and return them."""
    assert isinstance(matrix.format, Fp8)
    (rows, columns), values = matrix.shape, scratch(matrix.data, matrix.shape, matrix.dtype)
    params = Fp8MatrixParams(
        source=matrix.data,
        out=values,
        rows=rows,
        columns=columns,
        group=matrix.format.group or round_up(columns, 8),
        band_bytes=matrix.data.shape[1],
    )
    lowering.emit(Launch(f"fp8_dequantize.{matrix.dtype}", params))
    return values


def _project(lowering: Lowering, op: Linear, form: Fp8, out: Tensor) -> Linear | None:
    problem, target = Projection(out.shape[0], out.shape[1], op.x.shape[1], op.gated, format=form), lowering.target
    if op.pre_norm:
        normed = problem._replace(normed=True)
        if project.norm_is_aligned(op) and (plan := fp8_plans.choose_project(normed, target)):
            project.emit_projection(lowering, op, out, plan, fp8_plans.project_layout(normed, plan))
            return None
        op = project.after_its_norm(lowering, op)
    if not is_aligned(op.x):
        return op
    rows = min(problem.m, FP8_PROJECT_ROWS)
    if not fp8_plans.choose_project(problem._replace(m=rows), target):  # as in 99 KB of shared memory
        rows = FP8_PROJECT_ROWS // 2
    for start in range(0, problem.m, rows):
        span = start, min(start + rows, problem.m)
        part = problem._replace(m=span[1] - start)
        plan = fp8_plans.choose_project(part, target)
        assert plan
        sliced = replace(op, x=op.x.rows(*span), residual=None if op.residual is None else op.residual.rows(*span))
        project.emit_projection(lowering, sliced, out.rows(*span), plan, fp8_plans.project_layout(part, plan))
    return None


def _narrowed(lowering: Lowering, op: Linear) -> tuple[Tensor, Tensor]:
    """The codes and scales of `op`'s normalised x. The last launch is changed to write them, if it made x and can."""
    x, (m, k), dtype = op.x, op.x.shape, op.weight.dtype
    codes = scratch(x, (padded_rows(m), round_up(k, FP8_SLICE)), "uint8")
    scales = scratch(x, (ceil_div(k, FP8_SLICE), padded_rows(m)), "float32")
    last = lowering.launches[-1] if lowering.launches and not op.pre_norm else None
    maker = last and last.params
    if isinstance(maker, Fp8GemmParams) and _is(maker.out, x) and lowering.notes.get(_SINGLE_USE) is maker.out:
        maker.out, maker.out_scales = codes, scales
        return codes, scales
    kernel, threads = _row_plan(m, k, lowering.target)
    params = Fp8RowParams(x=x, codes=codes, scales=scales, m=m, k=k, padded_rows=padded_rows(m), row_threads=threads)
    if last and isinstance(maker, RowParams) and _is(maker.out, x) and (operands := _plain_norm(maker)):
        params.x, params.out, params.backwards = operands[0], x, maker.backwards
        params.norm, params.eps, params.gain, params.shift = maker.norm, maker.eps, maker.weight, maker.bias
        last.kernel, last.params, last.prefetches = f"{kernel}.{dtype}", params, operands[1:]
        return codes, scales
    if norm := op.pre_norm:
        params.fp32_x, params.norm, params.eps = True, NormKind[norm.kind], float(norm.eps)
        params.gain, params.shift = norm.weight, norm.bias
    params.backwards = lowering.backwards()
    lowering.emit(Launch(f"{kernel}.{dtype}", params, prefetches=norm.vectors if norm else ()))
    return codes, scales


def _is(out: object, x: Tensor) -> bool:
    """Whether a launch's `out` is the matrix x."""
    if not isinstance(out, Tensor) or out._memory is not x._memory:
        return False
    return (out._offset, out.size, out.shape[-1]) == (x._offset, x.size, x.shape[-1])


def _plain_norm(params: RowParams) -> list[Tensor]:
    """The input and the vectors of a norm whose place the narrowing kernel can take; otherwise nothing."""
    operands = [each for each in (*params.sources, params.weight, params.bias) if isinstance(each, Tensor)]
    plain = params.norm in (NormKind.layer, NormKind.rms) and len(params.sources) == 1 and not params.ids
    return operands if plain and params.width <= _WIDEST_NORM and all(map(is_aligned, operands)) else []


def _row_plan(m: int, k: int, target: Target) -> tuple[str, int]:
    """The narrowing kernel, and the threads that share a row. A few rows are spread over more threads."""
    few, many = fp8.FP8_ROWS
    spread = k <= 8 * few.vectors * (FP8_ROW_THREADS if m <= 2 * target.multiprocessors else 32)
    kernel = few if spread else many
    return kernel.kernel, min(max(1 << (ceil_div(k, 8 * kernel.vectors) - 1).bit_length(), 32), FP8_ROW_THREADS)


def _emit_gemm(lowering: Lowering, op: Linear, weight: Quantized, codes: Tensor, scales: Tensor, out: Tensor) -> None:
    assert isinstance(weight.format, Fp8)
    (m, n), k = out.shape, weight.shape[1]
    result = Result.gated if op.gated else Result.fp32 if out.dtype == "float32" else Result.plain
    plan = fp8_plans.choose_gemm(Product(m, n, k, result), lowering.target)
    params = Fp8GemmParams(
        x=codes,
        x_scales=scales,
        weight=weight.data,
        bias=op.bias,
        residual=op.residual,
        out=out,
        m=m,
        n=n,
        k=k,
        padded_rows=padded_rows(m),
        band_bytes=weight.data.shape[1],
        block_scaled=bool(weight.format.group),
        activation=Activation[op.activation or "none"],
        blocks=plan.blocks,
        pair=plan.pair,
        split=plan.split,
        band=plan.band,
        backwards=lowering.backwards(),
        stages=plan.stages,
        evict_first=m <= 64 * plan.tile.groups * plan.pair,  # no other block will want the same part of the weight
        layout=fp8_plans.gemm_layout(m, plan.tile, plan.stages),
    )
    if op.single_use:
        lowering.notes[_SINGLE_USE] = out
    prefetches = present(weight.data, op.bias)
    lowering.emit(Launch(f"{plan.kernel}.{weight.dtype}", params, prefetches=prefetches, stores_by_tma=True))
