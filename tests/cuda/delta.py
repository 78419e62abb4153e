"""Ragged cases for each schedule of gated DeltaNet's kernels."""

from unittest import mock

from tests.ops import delta_cases as cases
from warpnet.backends import get_backend
from warpnet.backends.cuda.ops import delta
from warpnet.core.dtypes import FLOATS


def check_chunks(kernel, dtype, small=False):
    for plan in delta.ScanPlan(4, 2), delta.ScanPlan(2, 4 if get_backend("cuda").kernel_set == "hopper" else 2):
        with mock.patch.object(delta, "choose_scan", return_value=plan):
            lengths = [70, 0, 3, 9] if small else [400, 0, 3, *[9, 65] * 20]
            cases.check_gated_delta("cuda", dtype, lengths, (4, 2, 128, 128, 4, True), padding=3, spare=1)
            cases.check_delta_steps("cuda", dtype, (2, 1, 128, 128, 3), 62, 70, split=True)


def check_step(kernel, dtype, small=False):
    cases.check_delta_steps("cuda", dtype, (2, 1, 7, 13, 4), 60, 9, drafts=3, accepted=2)
    cases.check_delta_steps("cuda", dtype, (1, 1, 128, 128, 2), 3, 2, drafts=7, accepted=7)


def check_gates(kernel, dtype, small=False):
    for size in (26, 256):
        cases.check_gates("cuda", dtype, 3, (5, 1), size)


CHECKS = (
    (check_chunks, [("delta_scan", dtype) for dtype in ("float16", "bfloat16")]),
    (check_step, [("delta_step", dtype) for dtype in FLOATS]),
    (check_gates, [("gates", dtype) for dtype in FLOATS]),
)
