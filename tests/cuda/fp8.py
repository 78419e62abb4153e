"""For each FP8 kernel, the shapes and schedules that reach its edges. Checks are as `decoding`'s."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

import warpnet as wn
from tests.ops import formulas, fp8_cases
from tests.ops.inputs import Inputs
from warpnet.backends import get_backend
from warpnet.backends.cuda.interface.fp8 import FP8_GEMMS, FP8_PROJECTIONS
from warpnet.backends.cuda.ops.linear import fp8_plans
from warpnet.core.dtypes import FLOATS, NUMPY
from warpnet.core.operands import Norm
from warpnet.core.program import record
from warpnet.models.layers import Mlp, Projection
from warpnet.models.layers.dense import normalize

HALVES = ("float16", "bfloat16")


@contextmanager
def forced(kernel="", pair=1, split=1, blocks=None, stages=99, variant=0):
    """Use `kernel` in this kind of cluster where it can run, perhaps with few blocks and stages; yields the plans."""
    used, usual = [], fp8_plans.choose_gemm

    def choose_gemm(problem, target):
        plans = [
            p for p in fp8_plans.gemm_plans(problem, target) if (p.kernel, p.pair, p.split) == (kernel, pair, split)
        ]
        plan = plans[-1] if plans else usual(problem, target)
        if plans and split == 1:
            plan = plan._replace(
                blocks=min(plan.blocks, (blocks or 999) * pair), stages=min(plan.stages, stages), band=2
            )
        used.append(plan)
        return plan

    def choose_project(problem, target):
        if not (plans := fp8_plans.project_plans(problem, target)):
            return None
        plan = plans[variant % len(plans)]
        if blocks:
            columns = 16 if problem.gated or variant % 2 else 32
            plan = plan._replace(blocks=min(plan.blocks, blocks), tile_columns=columns, stages=2)
            plan = plan._replace(chunk=min(plan.chunk, 1024))
        used.append(plan)
        return plan

    with mock.patch.multiple(fp8_plans, choose_gemm=choose_gemm, choose_project=choose_project):
        yield used


def check_as_chosen(device, dtype, **case):
    """With whichever kernels the backend chooses, of which only the GEMM narrows x."""
    with mock.patch.object(fp8_plans, "choose_gemm", wraps=fp8_plans.choose_gemm) as chooser:
        fp8_cases.check_linear(device, dtype, **case, narrows=lambda: chooser.called, rounds=device != "cpu")


# The rows, columns and depth, then the pair, the split, the most clusters and the most stages.
_GEMM_CASES = (
    ((140, 264, 648), (1, 1, 1, 3)),
    ((300, 400, 392), (2, 1, 2, 2)),
    ((150, 256, 776), (2, 2)),
    ((70, 136, 1152), (1, 3)),
    ((9, 384, 2048), (1, 8)),
    ((64, 16, 8), (1, 1)),
    ((41, 640, 4224), (1, 4)),
    ((520, 1152, 1024), (2, 1)),
    ((256, 512, 4096), (2, 4)),
)


def check_gemm(kernel, dtype, small=False):
    """Coarse values have sums that the tensor cores add exactly, so only float32's noise is allowed in them."""
    endings = ("gated",) if "gated" in kernel else ("residual", "float32") if "fp32" in kernel else ("added", "plain")
    for index, ((m, n, k), schedule) in enumerate(_GEMM_CASES[:4] if small else 2 * _GEMM_CASES):
        form, kind = ("row", "block")[index % 2], (None, "rms", None, "layer", None)[index % 5]
        n += -n % (128 if form == "block" else 16) * ("gated" in kernel)
        m += 64 * (m <= 64 and "128x" in kernel)
        case = form, kind, endings[index // 2 % len(endings)], ("gelu", None, "silu")[index % 3], index % 4 < 3
        with forced(kernel, *schedule) as used:
            options = {"narrows": lambda: True, "coarse": index % 5 in (0, 2), "padding": index % 3, "seed": index}
            fp8_cases.check_linear("cuda", dtype, m, n, k, *case, **options)
        assert [(plan.kernel, plan.split) for plan in used] == [(kernel, schedule[1])]


# Rows and widths that lead to each kernel. Some leave warps without a tile, and some go round the slots of x.
_PROJECTIONS = {
    "0": ((1, 5256), (8, 8), (5, 3200), (4, 576)),
    "4": ((1, 4096), (7, 264), (2, 1160), (3, 576)),
    "8": ((1, 4160), (8, 1024), (3, 1096), (2, 4096)),
}


def check_project(kernel, dtype, small=False):
    """A few blocks make many passes round a short ring, and many take a band each; by both kinds of copy."""
    size = kernel.rpartition("_")[2]
    for index in range(4 if small else 12):
        (m, k), ending = _PROJECTIONS[size][(index + index // 4) % 4], ("gated", "residual", "plain")[index % 3]
        n, form = (96, 101, 33, 400)[index % 4], ("row", "slice", "row", "row", "block")[index % 5]
        kind = None if size == "0" else ("layer", "rms")[index % 2]
        case = m, n + -n % 16 * (ending == "gated"), k, form, kind, ending, "silu", index % 4 < 3
        kernels = "portable" if index % 6 == 1 else "auto"
        with wn.use_kernels(kernels), forced(blocks=(2, 1, None)[index // 2 % 3], variant=index) as used:
            fp8_cases.check_linear("cuda", dtype, *case, seed=index)
        assert {plan.kernel.removesuffix("_block") for plan in used} == {kernel}


def check_conversions(_, dtype, small=False):
    """A ragged width makes a product widen its whole weight."""
    for rows, columns in ((1, 1), (19, 77), (35, 300), *([] if small else [(300, 1028)])):
        fp8_cases.check_quantize("cuda", dtype, rows, columns)
        for form in fp8_cases.FORMS:
            fp8_cases.check_linear("cuda", dtype, 40, rows, columns, form, "rms", "float32", rounds=True)


def check_chain(kernel, dtype, small=False):
    """An encoder's norm and MLP as one graph, in which the norm and the first GEMM narrow their own results."""
    gated = "gated" in kernel
    for m, width, inner, split in ((70, 264, 400, 1), (150, 256, 128, 2), *([] if small else [(700, 1024, 1536, 1)])):
        make = Inputs("cuda", dtype, seed=m)
        (up, packed_up), (down, packed_down) = (
            fp8_cases.random_matrix(make, *shape) for shape in ((inner << gated, width), (width, inner))
        )
        x, gain, shift, bias = make.normal(m, width), *make.normal(2, width), make.normal(inner << gated)
        mlp = Mlp(Projection(packed_up, make.tensor(bias), "gelu", gated), Projection(packed_down))
        norm, backend = Norm("layer", 1e-5, make.tensor(gain), make.tensor(shift)), get_backend("cuda")

        def block(rows, mlp=mlp, norm=norm):
            rows = normalize(rows, norm)
            return [mlp(rows, residual=rows)]

        with forced(kernel, split=split, blocks=2) as used:
            (result,) = backend.replayer(record(block, backend, [(x.shape, dtype)]))([make.tensor(x)])
        assert used[0].kernel == kernel
        rows = formulas.norm(x, "layer", 1e-5, gain, shift).values.astype(NUMPY[dtype]).astype(np.float64)
        sums = fp8_cases.narrowed(rows) @ up.T + bias
        hidden = formulas.ACTIVATIONS["gelu"](sums[:, :inner]) * (sums[:, inner:] if gated else 1)
        added = fp8_cases.narrowed(hidden) @ down.T
        # A few codes of `hidden` go the other way. Narrowing it differently would be off by 0.035.
        errors = np.linalg.norm(result.numpy().astype(np.float64) - rows - added, axis=1) / np.linalg.norm(
            added, axis=1
        )
        assert errors.mean() < 0.01 and errors.max() < 0.05, (m, errors.mean(), errors.max())


GEMM_KERNELS = [(each.kernel, dtype) for each in FP8_GEMMS for dtype in HALVES]
CHECKS = (
    (check_gemm, GEMM_KERNELS),
    (check_chain, [pair for pair in GEMM_KERNELS if "fp32" not in pair[0]]),
    (check_project, [(each.kernel, dtype) for each in FP8_PROJECTIONS for dtype in HALVES]),
    (check_conversions, [("fp8_conversions", dtype) for dtype in FLOATS]),
)
