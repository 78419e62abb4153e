"""Every kernel that has rivals, and a way to make the backend take one of them."""

from contextlib import contextmanager
from unittest import mock

from warpnet.backends.cuda import (
    choose_attention,
    choose_decode,
    choose_project,
    choose_rows,
    gemm_plans,
    lower,
    lower_decoder,
)
from warpnet.backends.cuda.settings import Target
from warpnet.core.dtypes import FLOATS

H100 = Target(132, hopper=True, dependent_launch=True, cluster_room=(0, 132, 132, 117, 120, 110, 102, 105, 120))
_PLANS = {
    "choose_gemm": gemm_plans.gemm_plans,
    "choose_attention": choose_attention.attention_tiles,
    "choose_rows": choose_rows.row_plans,
}
_DECODER_PLANS = {
    "choose_project": choose_project.project_plans,
    "choose_norm": choose_project.norm_plans,
    "choose_decode": choose_decode.decode_plans,
}


def _named(plans, problems):
    return sorted(
        {(plan.kernel, dtype) for dtype in FLOATS for problem in problems(dtype) for plan in plans(problem, H100)}
    )


# Pairs of kernel and dtype.
GEMM_KERNELS = _named(
    gemm_plans.gemm_plans, lambda t: [gemm_plans.Gemm(8, 512, 512, t, gated=g) for g in (False, True)]
)
ATTENTION_KERNELS = _named(choose_attention.attention_tiles, lambda t: [choose_attention.Attend(1, 8, 8, 1, 8, t)])
ROW_KERNELS = _named(
    choose_rows.row_plans, lambda t: [choose_rows.Rows(family, 1, 1) for family in ("norm", "sumnorm", "softmax")]
)
WIDE_GEMM_KERNELS = [
    pair
    for pair in _named(gemm_plans.gemm_plans, lambda t: [gemm_plans.Gemm(8, 512, 512, t, wide=True)])
    if pair[1] != "float32"
]
PAGED_KERNELS = _named(
    choose_attention.attention_tiles, lambda t: [choose_attention.Attend(1, 8, 8, 1, 8, t, paged=True)]
)
PROJECT_KERNELS, STREAM_NORM_KERNELS, DECODE_KERNELS = (
    [(f"{family}_{size}", dtype) for size in sizes for dtype in ("float16", "bfloat16")]
    for family, sizes in (
        ("project", (8, 16, "norm_1", "norm_2", "norm_4", "norm_8")),
        ("stream_norm", (1, 2, 4, 8)),
        ("decode_attention", (64, 128)),
    )
)


def needs_hopper(kernel):
    return any(word in kernel for word in ("cooperative", "pingpong", "split", "swapped", "wgmma"))


def folds_norms(kernel):
    return needs_hopper(kernel) and "swapped" not in kernel


def tile_of(kernel):
    return next(tile for tile in choose_attention.TILES if tile.kernel == kernel)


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
            if blocks and getattr(plan, "family", "") in gemm_plans.PERSISTENT_TILES:
                plan = plan._replace(blocks=min(plan.blocks, blocks * plan.cluster), band=2)
            if blocks and kernel.startswith("project"):
                plan = plan._replace(blocks=min(plan.blocks, blocks), stages=min(plan.stages, 3))
            if height:
                tall, wide = plan.cluster // plan.cluster_across, plan.cluster_across
                plan = gemm_plans.swapped_plan(problem, height, plan.tile_n, tall, wide)
            used.append(plan)
            return plan

        return choose

    choosers = {name: chooser(plans, getattr(lower, name)) for name, plans in _PLANS.items()}
    if blocks:
        choosers["attention_blocks"] = lambda *_: blocks
    decoders = {name: chooser(plans, getattr(lower_decoder, name)) for name, plans in _DECODER_PLANS.items()}
    if not kernel.startswith(("project", "decode")):  # it would take the place of a GEMM and its norm
        decoders["choose_project"] = lambda *_: None
    with mock.patch.multiple(lower, **choosers), mock.patch.multiple(lower_decoder, **decoders):
        yield used
