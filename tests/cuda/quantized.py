"""For each kernel of csrc/quantized, the shapes and schedules that reach its edges. Checks are as `decoding`'s."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

import warpnet as wn
from tests.cuda.decoding import ENDINGS
from tests.cuda.random_decoder import Decoder
from tests.ops import quantized_cases
from tests.ops.decoder_cases import check_project
from warpnet.backends.cuda.ops.linear import banded
from warpnet.backends.cuda.ops.linear.banded import quantized_plans
from warpnet.core.dtypes import FLOATS
from warpnet.core.sampling import Sampling

# Rows and widths that lead to each kernel. Some leave warps without a tile, and some go round the slots of x.
_PROJECTIONS = {
    "8": ((1, 3648), (8, 64), (5, 576)),
    "16": ((9, 2112), (16, 192), (13, 576)),
    "norm_2": ((1, 1984), (7, 256), (2, 576)),
    "norm_4": ((1, 4096), (5, 320), (4, 768)),
    "norm_8": ((1, 4160), (8, 1024), (3, 1088)),
}


@contextmanager
def forced(variant, blocks, bands):
    """Use one of each problem's plans, perhaps with few blocks and passes of `bands`; yields the kernels used."""
    used = []

    def choose(problem, target):
        plans = quantized_plans(problem, target)
        if not plans:
            return None
        plan = plans[variant % len(plans)]
        if blocks:
            columns = 16 * max(bands >> problem.gated, 1)
            plan = plan._replace(
                blocks=min(plan.blocks, blocks), tile_columns=columns, chunk=512, stages=2 + variant % 2
            )
        used.append(plan.kernel)
        return plan

    with mock.patch.object(banded, "choose_quantized", choose):
        yield used


def check_quantized_project(kernel, dtype, small=False):
    """A few blocks make many passes round a short ring, and many take a band each; by both kinds of copy."""
    _, form, size = kernel.split("_", 2)
    schedules = [(0, 2, 4, 112), (1, 1, 3, 101), (2, None, 0, 301), (3, 2, 4, 150), (4, None, 0, 4320), (-1, 1, 1, 33)]
    for index, (*schedule, n) in enumerate(schedules[:4] if small else 2 * schedules):
        (m, k), (ending, activation) = _PROJECTIONS[size][(index + index // 6) % 3], ENDINGS[index % 4]
        n = n if k < 1500 else min(n, 400)
        kind = ("layer", "rms")[index // 2 % 2] if "norm" in size else None
        case = (m, n + -n % 16 if ending == "gated" else n, k, kind, ending, activation, index % 3 < 2)
        with wn.use_kernels("portable" if index % 5 == 1 else "auto"), forced(*schedule) as used:
            check_project("cuda", dtype, *case, ("offset", "spiked", "unit")[index % 3], seed=index, bits=int(form[3:]))
        assert used == [kernel]


def check_conversions(kernel, dtype, small=False):
    """The kernels that have no rivals. A ragged width makes a projection unpack its weight."""
    bits = int(kernel[-1])
    for rows, columns in ((1, 1), (19, 77), (35, 200), *([] if small else [(300, 1024)])):
        quantized_cases.check_quantize("cuda", dtype, bits, rows, columns)
        quantized_cases.check_lookup("cuda", dtype, bits, rows, columns, 9)
        check_project("cuda", dtype, 70, rows, columns, "rms", "gated", "silu", bits=bits)


PROJECT_KERNELS = [
    (f"project_int{b}_{size}", t) for b in (4, 8) for size in _PROJECTIONS for t in ("float16", "bfloat16")
]
CHECKS = (
    (check_quantized_project, PROJECT_KERNELS),
    (check_conversions, [(f"conversions_int{bits}", dtype) for bits in (4, 8) for dtype in FLOATS]),
)


def check_steps(bits, lengths):
    """At this temperature the noise picks the tokens, so both devices follow the same ones."""
    sampling = Sampling(1e4, seed=3)
    expected, found = (
        Decoder(device, "float16", bits=bits).generate(lengths, 3, sampling) for device in ("cpu", "cuda")
    )
    np.testing.assert_array_equal(found[0], expected[0])
    # Logits have about unit deviation, and about twenty roundings of 2^-11 lie before them.
    assert np.abs(found[1] - expected[1]).max() < 20 * 2.0**-11
