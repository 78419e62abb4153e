"""Matrix products against cuBLAS."""

from functools import partial

from torch.nn import functional

import warpnet as wn
from benchmarks.harness import operands, shapes
from benchmarks.harness.cases import Case, Figures, Setup, compare_flops


def cases(setup: Setup) -> list[Case]:
    """The main shapes, then other models'."""
    groups = {"GEMM": shapes.GEMM, "GEMM, other models' shapes": shapes.OTHER_GEMM}
    return [
        Case(group, str(shape), partial(measure, shape), operands.start)
        for group, listed in groups.items()
        for shape in listed
    ]


def race(shape: shapes.Gemm) -> dict[str, float]:
    """The microseconds of `x @ weight.T`, by WarpNet and by cuBLAS."""
    inputs = operands.Operands((shape.m, shape.k), (shape.n, shape.k))
    return inputs.race(wn.ops.linear, functional.linear, {"cuBLAS": functional.linear})


def measure(shape: shapes.Gemm) -> Figures:
    """The race as a row of the results."""
    return compare_flops(race(shape), shape.flops)
