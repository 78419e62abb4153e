"""A matrix product with bias and the exact GELU, against cuBLASLt's fused tanh form and against two kernels."""

from functools import partial

import torch
from torch.nn import functional

import warpnet as wn
from benchmarks.harness import operands, shapes
from benchmarks.harness.cases import Case, Figures, Setup, compare_flops


def cases(setup: Setup) -> list[Case]:
    """The main shapes, then other models'."""
    groups = {
        "GEMM + bias + GELU": shapes.GEMM_GELU,
        "GEMM + bias + GELU, other models' shapes": shapes.OTHER_GEMM_GELU,
    }
    return [
        Case(group, str(shape), partial(_measure, shape), operands.start)
        for group, listed in groups.items()
        for shape in listed
    ]


def _measure(shape: shapes.Gemm) -> Figures:
    # Scaled weights keep the products where GELU curves.
    inputs = operands.Operands((shape.m, shape.k), (shape.n, shape.k), (shape.n,), deviations={1: shape.k**-0.5})
    peers = {"cuBLASLt fused tanh GELU": _fused, "cuBLAS then erf GELU": _separate}
    return compare_flops(inputs.race(partial(wn.ops.linear, activation="gelu"), _separate, peers), shape.flops)


def _fused(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch._addmm_activation(bias, x, weight.t(), use_gelu=True)


def _separate(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.gelu(functional.linear(x, weight, bias))
