"""Matrix products against cuBLAS."""

from functools import partial

from torch.nn import functional

import warpnet as wn
from benchmarks import operands, shapes
from benchmarks.cases import Case, Figures, Setup, compare_flops


def cases(setup: Setup) -> list[Case]:
    """The main shapes, then other models'."""
    groups = {"GEMM": shapes.GEMM, "GEMM, other models' shapes": shapes.OTHER_GEMM}
    return [
        Case(group, str(shape), partial(measure, shape), operands.start)
        for group, listed in groups.items()
        for shape in listed
    ]


def measure(shape: shapes.Gemm) -> Figures:
    """Time `x @ weight.T`."""
    inputs = operands.Operands((shape.m, shape.k), (shape.n, shape.k))
    return compare_flops(inputs.race(wn.ops.linear, functional.linear, {"cuBLAS": functional.linear}), shape.flops)
