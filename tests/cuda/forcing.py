"""Every kernel that has rivals, and a way to make the backend take one of them."""

from contextlib import ExitStack, contextmanager
from unittest import mock

from warpnet.backends.cuda.interface.attention import DECODE_KERNELS as _DECODES
from warpnet.backends.cuda.interface.project import PRE_NORMS, PROJECTIONS
from warpnet.backends.cuda.ops import attention, decode_attention, rows
from warpnet.backends.cuda.ops.linear import gemm, gemm_plans, project
from warpnet.backends.cuda.target import Target
from warpnet.core.dtypes import FLOATS

H100 = Target(132, hopper=True, dependent_launch=True, cluster_room=(0, 132, 132, 117, 120, 110, 102, 105, 120))
# Each chooser's module and name, and the function that lists the plans among which it chooses.
_CHOOSERS = (
    (gemm, "choose_gemm", gemm_plans.gemm_plans),
    (attention, "choose_attention", attention.attention_tiles),
    (rows, "choose_rows", rows.row_plans),
    (project, "choose_project", project.project_plans),
    (project, "choose_norm", project.norm_plans),
    (decode_attention, "choose_decode", decode_attention.decode_plans),
)


def _named(plans, problems):
    return sorted(
        {(plan.kernel, dtype) for dtype in FLOATS for problem in problems(dtype) for plan in plans(problem, H100)}
    )


# Pairs of kernel and dtype.
GEMM_KERNELS = _named(
    gemm_plans.gemm_plans, lambda t: [gemm_plans.Gemm(8, 512, 512, t, gated=g) for g in (False, True)]
)
ATTENTION_KERNELS = _named(attention.attention_tiles, lambda t: [attention.Attend(1, 8, 8, 1, 8, t)])
ROW_KERNELS = _named(rows.row_plans, lambda t: [rows.Rows(family, 1, 1) for family in ("norm", "sumnorm", "softmax")])
FP32_GEMM_KERNELS = [
    pair
    for pair in _named(gemm_plans.gemm_plans, lambda t: [gemm_plans.Gemm(8, 512, 512, t, fp32_out=True)])
    if pair[1] != "float32"
]
PAGED_KERNELS = _named(
    attention.attention_tiles,
    lambda t: [attention.Attend(1, 8, 8, 1, 16, t, paged=True, fp8=fp8) for fp8 in (False, True)],
)
PROJECT_KERNELS, PRE_NORM_KERNELS, DECODE_KERNELS = (
    [(each.kernel, dtype) for each in compiled for dtype in ("float16", "bfloat16")]
    for compiled in (PROJECTIONS, PRE_NORMS, _DECODES)
)


def needs_hopper(kernel):
    return any(word in kernel for word in ("cooperative", "pingpong", "split", "swapped", "wgmma"))


def folds_norms(kernel):
    return needs_hopper(kernel) and "swapped" not in kernel


def tile_of(kernel):
    return next(tile for tile in attention.TILES if tile.kernel == kernel)


@contextmanager
def forced(kernel, variant=0, blocks=None, height=None):
    """Use `kernel` for every problem that it can run, and yield the list of plans with which it was used.

    `variant` picks among its schedules, such as cluster sizes. `blocks` caps the grid of a kernel whose blocks walk
    from tile to tile, so that a small problem makes them do so. `height` sets the rows of a swapped GEMM's tile.
    """
    used = []

    def chooser(plans, usual):
        def choose(problem, target):
            matching = [plan for plan in plans(problem, target) if plan.kernel == kernel]
            if not matching:
                return usual(problem, target)
            plan = matching[variant % len(matching)]
            if blocks and getattr(plan, "persistent", False):
                plan = plan._replace(blocks=min(plan.blocks, blocks * plan.cluster), band=2)
            if blocks and kernel.startswith("project"):
                plan = plan._replace(blocks=min(plan.blocks, blocks), stages=min(plan.stages, 3))
            if height:
                down, across = plan.cluster // plan.cluster_across, plan.cluster_across
                plan = gemm_plans.swapped_plan(problem, height, plan.tile_n, down, across)
            used.append(plan)
            return plan

        return choose

    with ExitStack() as patches:
        for module, name, plans in _CHOOSERS:
            patches.enter_context(mock.patch.object(module, name, chooser(plans, getattr(module, name))))
        if blocks:
            patches.enter_context(mock.patch.object(attention, "attention_blocks", lambda *_: blocks))
        if not kernel.startswith(("project", "decode")):  # it would take the place of a GEMM and its norm
            patches.enter_context(mock.patch.object(project, "choose_project", lambda *_: None))
        yield used
