"""Every kind of plan for a mixture of experts, forced in turn."""

from unittest import mock

from tests.ops.expert_cases import FORMS, check_experts
from warpnet.backends.cuda.ops import expert_plans
from warpnet.core.ops.experts import Clamp

KINDS = ("simt", "gathered", "grouped", "wgmma")
_ALL = {"bias", "scales", "gate", "residual", "all"}
# Ragged tiles, experts with no rows and with several tiles, and rings that wrap around.
CASES = (
    {"rows": 1, "count": 5, "active": 3, "sizes": (1088, 192), "options": _ALL, "activation": Clamp(1.0, 1.702)},
    {"rows": 1, "count": 9, "active": 8, "sizes": (64, 576)},
    {"rows": 7, "count": 40, "active": 2, "sizes": (128, 64), "options": {"norm", "shared"}, "padding": "lengths"},
    {"rows": 150, "count": 3, "active": 1, "sizes": (448, 64), "options": _ALL, "activation": Clamp(1.0, 1.702)},
    {"rows": 135, "count": 3, "active": 3, "sizes": (64, 448), "options": {"residual"}, "padding": "table"},
    {"rows": 281, "count": 2, "active": 2, "sizes": (320, 192), "options": {"bias"}, "activation": "gelu_tanh"},
)


def forms_of(kind):
    return FORMS if kind in ("gathered", "grouped") else ("plain",)


def check_kind(kind, form, dtype, cases=CASES):
    """With the last plan of this kind that each case has, which is the one with the tallest tiles, or the lone one."""

    def choose(problem, target):
        return [plan for plan in expert_plans.mixing_plans(problem, target) if plan.kernel == kind][-1]

    with mock.patch.object(expert_plans, "choose_mixing", choose):
        for case in cases:
            check_experts("cuda", dtype, form=form, **case)


def check_small(kernel, dtype, small):
    """For compute-sanitizer."""
    _, kind, form = kernel.split("_")
    check_kind(kind, form, dtype, (CASES[0], CASES[2], CASES[3]))


CHECKS = [(check_small, [(f"experts_{kind}_{form}", "bfloat16") for kind in KINDS for form in forms_of(kind)])]
