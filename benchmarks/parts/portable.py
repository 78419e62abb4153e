"""The kernels that cards older than Hopper run."""

from collections.abc import Callable
from functools import partial

import warpnet as wn
from benchmarks.harness import operands, shapes
from benchmarks.harness.cases import Case, Figures, Setup
from benchmarks.parts import attention, gemm


def cases(setup: Setup) -> list[Case]:
    """The GEMM at 4096 cubed and at two of a model's shapes, and attention at the main shapes."""
    products = shapes.Gemm(4096, 4096, 4096), shapes.Gemm(8192, 768, 3072), shapes.Gemm(32, 4096, 4096)
    rows = [("Portable GEMM", str(shape), partial(gemm.measure, shape)) for shape in products]
    for shape in shapes.ATTENTION:
        rows.append(("Portable attention", str(shape), partial(attention.measure, shape, (attention.FLASH,))))
    return [Case(group, name, partial(_portably, measure), operands.start) for group, name, measure in rows]


def _portably(measure: Callable[[], Figures]) -> Figures:
    with wn.use_kernels("portable"):
        return measure()
