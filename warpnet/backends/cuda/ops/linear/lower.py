"""Lowers `Linear` to a projection of a few rows or to a GEMM, with a norm or a dequantisation before it if need be."""

import math
from dataclasses import replace

from warpnet.backends.cuda.launch import is_aligned
from warpnet.backends.cuda.lowering import Lowering, lowers
from warpnet.backends.cuda.ops.linear import banded, fp8, gemm, project, quantized
from warpnet.backends.cuda.ops.linear.fold import FoldedLinear
from warpnet.backends.cuda.ops.linear.project import Projection
from warpnet.backends.cuda.ops.views import broadcast
from warpnet.core.operands import Quantized
from warpnet.core.ops import Linear, Matmul
from warpnet.core.tensor import Tensor
from warpnet.formats.fp8 import Fp8


@lowers(Linear, FoldedLinear)
def _linear(lowering: Lowering, op: Linear, out: Tensor) -> None:
    m = out.size // out.shape[-1]
    residual = None if op.residual is None else op.residual.reshape(m, out.shape[-1])
    op = replace(op, x=op.x.reshape(m, op.x.shape[-1]), residual=residual)
    if isinstance(op.weight, Quantized):
        _quantized_linear(lowering, op, op.weight, out.reshape(m, out.shape[-1]))
    else:
        _dense_linear(lowering, op, op.weight, out.reshape(m, out.shape[-1]))


def _dense_linear(lowering: Lowering, op: Linear, weight: Tensor, out: Tensor) -> None:
    (m, n), (rows, k) = out.shape, weight.shape
    on_stream = out.dtype != weight.dtype or (bool(op.pre_norm) and op.residual is None)
    problem = Projection(m, n, k, op.gated, on_residual_stream=on_stream)
    suits = weight.dtype != "float32" and is_aligned(weight) and not isinstance(op, FoldedLinear)
    if op.pre_norm:
        if (
            suits
            and project.norm_is_aligned(op)
            and (plan := project.choose_project(problem._replace(normed=True), lowering.target))
        ):
            project.emit_projection(lowering, op, out, plan, project.layout(problem, plan))
            return
        op = project.after_its_norm(lowering, op)
    if suits and is_aligned(op.x) and (plan := project.choose_project(problem, lowering.target)):
        project.emit_projection(lowering, op, out, plan, project.layout(problem, plan))
        return
    gemm.emit_gemm(lowering, op, gemm.operand(lowering, op.x, 1, m, k), gemm.operand(lowering, weight, 1, rows, k), out)


def _quantized_linear(lowering: Lowering, op: Linear, weight: Quantized, out: Tensor) -> None:
    multiply, dequantize = (
        (fp8.multiply, fp8.dequantize) if isinstance(weight.format, Fp8) else (banded.multiply, quantized.dequantize)
    )
    if rest := multiply(lowering, op, weight, out):
        values = dequantize(lowering, weight)
        _dense_linear(lowering, replace(rest, weight=values), values, out)


@lowers(Matmul)
def _matmul(lowering: Lowering, op: Matmul, out: Tensor) -> None:
    a = op.a if op.a.ndim > 1 else op.a.reshape(1, op.a.size)
    b = op.b if op.b.ndim > 1 else op.b.reshape(op.b.size, 1)
    m, (k, n) = a.shape[-2], b.shape[-2:]
    batch = out.size // (m * n)
    if math.prod(b.shape[:-2]) == 1:  # one product, with every row of `a`
        batch, m = 1, batch * m
    elif k:
        leading = out.shape[: max(a.ndim, b.ndim) - 2]
        a, b = (broadcast(lowering, matrix, (*leading, *matrix.shape[-2:])) for matrix in (a, b))
    x, weight = gemm.operand(lowering, a, batch, m, k), gemm.operand(lowering, b, batch, n, k, transposed=True)
    gemm.emit_gemm(lowering, Linear(x, weight), x, weight, out)
