"""For each kernel of csrc/quantized, the shapes and schedules that reach its edges. Checks are as `decoding`'s."""

from contextlib import contextmanager
from itertools import product
from unittest import mock

import numpy as np

import warpnet as wn
from tests.cuda.decoding import ENDINGS
from tests.cuda.random_decoder import Decoder
from tests.ops import quantized_cases
from tests.ops.decoder_cases import check_project
from tests.ops.foreign_cases import SOURCES, columns_step
from warpnet.backends.cuda.interface.common import HOPPER_SHARED_BYTES, PORTABLE_SHARED_BYTES
from warpnet.backends.cuda.interface.project import BANDED_PROJECTIONS
from warpnet.backends.cuda.interface.tiles import TILED_GEMMS
from warpnet.backends.cuda.ops.linear import banded, tiled_gemm
from warpnet.backends.cuda.ops.linear.banded import quantized_plans
from warpnet.backends.cuda.ops.linear.tiled_gemm import hopper_plan, tiled_plans
from warpnet.core.dtypes import FLOATS
from warpnet.core.sampling import Sampling

# Rows and widths that lead to each kernel. Some leave warps without a tile, and some go round the slots of x.
_PROJECTIONS = {
    "8": ((1, 3648), (8, 64), (5, 576)),
    "16": ((9, 2112), (16, 192), (13, 576)),
}


@contextmanager
def forced(variant, blocks, bands):
    """Use one of each problem's plans, perhaps with few blocks and passes of `bands`; yields the kernels used."""
    used = []

    def choose(problem, target):
        plans = [plan for plan in quantized_plans(problem, target) if plan.kernel != banded.RESIDENT]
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
        kind = (None, None, "rms")[index // 2 % 3]
        case = (m, n + -n % 16 if ending == "gated" else n, k, kind, ending, activation, index % 3 < 2)
        with wn.use_kernels("portable" if index % 5 == 1 else "auto"), forced(*schedule) as used:
            check_project("cuda", dtype, *case, ("offset", "spiked", "unit")[index % 3], seed=index, bits=int(form[3:]))
        assert used == [kernel]


def _fitting(source, k):
    """The least width from `k` that this kind of matrix can have."""
    return k + -k % (8 if source in (4, 8) else columns_step(source))


def check_foreign_project(kernel, dtype, small=False):
    """Each kind of matrix once, and each schedule with several."""
    schedules = [(0, 2, 2, 80), (1, 1, 2, 37), (2, None, 0, 150), (-1, 1, 1, 33)]
    shapes = (1, 1280), (8, 64), (5, 576)
    for index, source in enumerate(SOURCES[:: 5 if small else 1]):
        (*schedule, n), (m, k), (ending, activation) = (
            schedules[index % 4],
            shapes[index % len(shapes)],
            ENDINGS[index // 2 % 4],
        )
        kind = (None, "rms")[index % 2]
        case = (
            m,
            n + -n % 16 if ending == "gated" else n,
            _fitting(source, k),
            kind,
            ending,
            activation,
            index % 3 < 2,
        )
        with wn.use_kernels("portable" if index % 5 == 1 else "auto"), forced(*schedule) as used:
            check_project("cuda", dtype, *case, seed=index, bits=source)
        assert used == [kernel]


def check_resident_project(kernel, dtype, small=False):
    """Every kind of matrix, with and without a norm. A few blocks make several passes round a short ring."""
    shapes = (1, 2368, 301), (2, 576, 600), (8, 64, 101), (1, 4160, 48), (5, 1024, 150), (3, 320, 33), (2, 4096, 40)
    sources, used = [4, 8] * 7 + SOURCES, []

    def choose(problem, target):
        plan = banded.resident_plan(problem, target, (1, 2, 132)[index % 3], PORTABLE_SHARED_BYTES)
        used.append(plan := plan and plan._replace(stages=min(plan.stages, 2 + index % 2)))
        return plan

    for index in range(0, len(sources), 5 if small else 1):
        (m, k, n), (ending, activation) = shapes[index % 7], ENDINGS[(index + index // 4) % 4]
        kind, stream = (None, "rms", "layer")[index // 2 % 3], ("offset", "spiked", "unit")[index % 3]
        case = (m, n + -n % 16 if ending == "gated" else n, _fitting(sources[index], k), kind, ending, activation)
        with (
            wn.use_kernels("portable" if index % 5 == 1 else "auto"),
            mock.patch.object(banded, "choose_quantized", choose),
        ):
            check_project("cuda", dtype, *case, index % 5 < 3, stream, seed=index, bits=sources[index])
        assert used.pop().kernel == kernel


def check_tiled_gemm(kernel, dtype, small=False):
    """Every kind of matrix, at each height of the kernel: by clusters, by blocks that walk, and a tile to a block."""
    portable, used = kernel == "tiled_mma", []
    most = 128 if portable else int(kernel.rpartition("_")[2])

    def choose(problem, target):
        if portable:
            plans = tiled_plans(problem, target)
        else:
            splits = range(2, 9) if index % 3 == 0 else (1,)
            options = product((1, 2, 3, 4), splits, (1, 2, 4, 8), (HOPPER_SHARED_BYTES,))
            card = target._replace(cluster_room=(0, 2)) if index % 3 == 1 else target
            plans = list(filter(None, (hopper_plan(problem, card, height, *option) for option in options)))
        used.append(plans[(7 * index + 3) % len(plans)])
        return used[-1]

    sources = [4, 8] * 6 + SOURCES
    for index in range(0, len(sources), 5 if small else 1):
        height, (ending, activation) = most - 16 * (index // 2 % 4), ENDINGS[(index + index // 4) % 4]
        m = (height - 5, 2 * height - 9, height)[(index + index // 3) % 3]
        n, k = (301, 144, 272, 52)[index // 3 % 4], _fitting(sources[index], (1088, 200, 576, 1352)[index % 4])
        case = (m, n + -n % 16 if ending == "gated" else n, k, None, ending, activation, index % 5 < 3)
        with (
            wn.use_kernels("portable" if portable else "auto"),
            mock.patch.object(banded, "choose_quantized", lambda *_: None),
            mock.patch.object(tiled_gemm, "choose_tiled", choose),
        ):
            check_project("cuda", dtype, *case, padding=index % 2, seed=index, bits=sources[index])
        assert used.pop().kernel == kernel


def check_conversions(kernel, dtype, small=False):
    """The kernels that have no rivals. A ragged width or a ragged gate makes a projection unpack its weight."""
    if kernel == "conversions_integers":
        for source in SOURCES[:: 4 if small else 1]:
            quantized_cases.check_lookup("cuda", dtype, source, 35, _fitting(source, 150), 40)
            check_project("cuda", dtype, 20, 19, _fitting(source, 90), "rms", "gated", "silu", bits=source)
        return
    bits = int(kernel[-1])
    for rows, columns in ((1, 1), (19, 77), (35, 200), *([] if small else [(300, 1024)])):
        quantized_cases.check_quantize("cuda", dtype, bits, rows, columns)
        quantized_cases.check_lookup("cuda", dtype, bits, rows, columns, 9)
        check_project("cuda", dtype, 70, rows, columns, "rms", "gated", "silu", bits=bits)


def _in_16_bits(kernels):
    return list(product(kernels, ("float16", "bfloat16")))


CHECKS = (
    (check_quantized_project, _in_16_bits(f"project_int{bits}_{size}" for bits in (4, 8) for size in _PROJECTIONS)),
    (check_foreign_project, _in_16_bits(each.kernel for each in BANDED_PROJECTIONS if not each.bits)),
    (check_resident_project, _in_16_bits([banded.RESIDENT])),
    (check_tiled_gemm, _in_16_bits(["tiled_mma", *(each.kernel for each in TILED_GEMMS)])),
    (check_conversions, list(product(("conversions_int4", "conversions_int8", "conversions_integers"), FLOATS))),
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
