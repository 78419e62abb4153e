"""Ragged cases of each convolution kernel and of the kernels on whole tensors, for `small_shapes` and the tests."""

from contextlib import contextmanager
from unittest import mock

from tests.ops import tensor_cases
from tests.ops.convolution_cases import check_convolve, check_pixels, check_pool_windows
from warpnet.backends.cuda.interface.convolution import CONV_TILES
from warpnet.backends.cuda.ops import convolution
from warpnet.core.dtypes import FLOATS
from warpnet.core.ops.convolve import Slide

_FUSED = {"bias": True, "activation": "relu", "residual": True}
_PADDED = Slide(before=(1, 1), after=(1, 1))


@contextmanager
def forced(kernel, blocks=None, splits=1):
    """Use `kernel` wherever a Hopper kernel can run, with at most `blocks` blocks; yields the plans used."""
    used = []

    def choose(problem, target):
        plans = convolution.conv_plans(problem, target)
        plan = next(plan for plan in plans if (plan.tile.kernel, plan.splits) == (kernel, splits))
        used.append(plan._replace(blocks=min(plan.blocks, blocks or plan.blocks)))
        return used[-1]

    with mock.patch.object(convolution, "choose_conv", choose):
        yield used


def check_tile(kernel, dtype, small=False):
    """Several tiles a block, a result smaller than a tile, the stacked first layer, and divided slices."""
    cases = [
        (2, (3, (13, 15), 72, 264, (3, 3), _PADDED), _FUSED),
        (1, (3, (14, 15), 64, 264, (1, 1)), _FUSED),
        (None, (1, (5, 6), 40, 24, (2, 3), Slide((2, 1), (0, 2), (1, 0), (1, 2))), {"activation": "gelu"}),
        (None, (2, (45, 37), 3, 64, (7, 7), Slide((2, 2), (3, 3), (3, 3))), {"bias": True}),
        (3, (5, (28, 27), 128, 256, (3, 3), Slide((2, 2), (1, 1), (1, 1))), _FUSED),
    ]
    for blocks, shape, options in cases[:4] if small else cases:
        with forced(kernel, blocks) as used:
            check_convolve("cuda", dtype, *shape, **options)
        assert used
    for splits in (2, 4, 8) if any(tile.splits for tile in CONV_TILES if tile.kernel == kernel) else ():
        with forced(kernel, splits=splits) as used:
            check_convolve("cuda", dtype, 1, (7, 10), 136, 72, (3, 3), _PADDED, **_FUSED)
            check_convolve("cuda", dtype, 1, (5, 5), 1160, 24, (1, 1))
        assert len(used) == 2


def check_portable(_, dtype, small=False):
    """The cases are small already."""
    for channels, outputs, groups in (3, 67, 1), (33, 5, 1), (16, 12, 3), (1, 2, 5):
        check_convolve("cuda", dtype, 2, (9, 11), channels, outputs, (3, 2), _PADDED, groups, **_FUSED)
    for channels, mode in (8, "max"), (3, "mean"):
        check_pool_windows("cuda", dtype, 2, (9, 11), channels, mode, (3, 3), (2, 2), padded=True)
    check_pixels("cuda", dtype, 2, (9, 11), 3, as_bytes=True)


def check_tensors(_, dtype, small=False):
    """The cases are small already."""
    for check, _, case in tensor_cases.CHECKS.values():
        check("cuda", dtype, **case)
    tensor_cases.check_arithmetic("cuda", dtype, [(5, 3, 7), (3, 1)], "sub")
    for view in ((67, 70), [1, 0]), ((72, 80), [1, 0]), ((9, 33), (slice(None, None, -2), slice(1, None))):
        tensor_cases.check_select("cuda", dtype, view)
    for shape in (3, 70001), (3, 9001, 3), (1, 3000, 24):
        tensor_cases.check_cumsum("cuda", dtype, shape, 1)
        for mode in ("sum", "max", "argmax"):
            tensor_cases.check_reduce("cuda", dtype, (shape, 1), mode)


CHECKS = (
    (check_tile, [(tile.kernel, dtype) for tile in CONV_TILES for dtype in ("float16", "bfloat16")]),
    (check_portable, [("conv_portable", dtype) for dtype in FLOATS]),
    (check_tensors, [("tensors", dtype) for dtype in FLOATS]),
)
