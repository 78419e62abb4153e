"""The ops' properties, with each compiled kernel forced in turn."""

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

from tests.cuda.folding import Chain
from tests.cuda.forcing import (
    ATTENTION_KERNELS,
    FP32_GEMM_KERNELS,
    GEMM_KERNELS,
    ROW_KERNELS,
    folds_norms,
    forced,
    needs_hopper,
    tile_of,
)
from tests.ops import cases, decoder_cases
from warpnet.backends import get_backend

pytestmark = pytest.mark.gpu

few = settings(max_examples=max(settings().max_examples // 2, 1), phases=[Phase.explicit, Phase.generate])
SCHEDULES = st.fixed_dictionaries({"variant": st.integers(0, 35), "blocks": st.sampled_from([None, 1, 3])})
FUSED = {"bias": True, "activation": "gelu", "residual": True}


@pytest.mark.parametrize(("kernel", "dtype"), GEMM_KERNELS)
@few
@given(case=cases.LINEAR, schedule=SCHEDULES)
# Several tiles a block, with a count of slices that is no multiple of the ring's length; alone, then in clusters.
@example(case={"m": 600, "n": 520, "k": 840, **FUSED}, schedule={"variant": 0, "blocks": 2})
@example(case={"m": 600, "n": 520, "k": 840, **FUSED}, schedule={"variant": 1, "blocks": 2})
@example(case={"m": 600, "n": 520, "k": 840, **FUSED}, schedule={"variant": -1, "blocks": 2})
@example(case={"m": 300, "n": 777, "k": 333, **FUSED}, schedule={"variant": 1, "blocks": 1})
@example(case={"m": 1100, "n": 1000, "k": 64}, schedule={"variant": 1, "blocks": 5})
@example(case={"m": 70, "n": 200, "k": 2600, **FUSED}, schedule={"variant": 2})
@example(case={"m": 9, "n": 200, "k": 5000, **FUSED}, schedule={"variant": 0})
@example(case={"m": 33, "n": 200, "k": 2600, **FUSED}, schedule={"variant": -1})
def test_linear(kernel, dtype, case, schedule):
    case = {**case, "m": case["m"] if case["m"] and isinstance(case["m"], int) else 8, "n": case["n"] or 1}
    if kernel.startswith("gemv") and kernel != "gemv_simt":
        case["m"] = (case["m"] - 1) % 8 + 1
    if needs_hopper(kernel):
        case["gated"] = "gated" in kernel
    if "swapped" in kernel:  # it writes whole, aligned vectors
        case.update(n=-(-case["n"] // 8) * 8, layout="plain")
    with forced(kernel, **schedule) as used:
        cases.check_linear("cuda", dtype, **case)
    assert used


@pytest.mark.parametrize(
    ("kernel", "dtype"), [pair for pair in GEMM_KERNELS + FP32_GEMM_KERNELS if "swapped" in pair[0]]
)
def test_every_height_of_a_swapped_tile(kernel, dtype):
    """Each height is a main loop of its own. The last tile overlaps its neighbour, and the ring is refilled."""
    for height in range(8, 257 if kernel.endswith("_128") else 193, 8):
        rows, residual = 3 * height + 5, height <= (64 if "fp32" in kernel else 128)
        with forced(kernel, variant=height // 8 * 5, height=height) as used:
            if "fp32" in kernel:
                decoder_cases.check_project("cuda", dtype, rows, 760, 1160, None, "residual" if residual else "float32")
            else:
                cases.check_linear("cuda", dtype, rows, 760, 1160, True, "silu", residual, "gated" in kernel)
        assert [plan.tile_m for plan in used] == [height]


@pytest.mark.parametrize(("kernel", "dtype"), [pair for pair in GEMM_KERNELS if folds_norms(pair[0])])
@pytest.mark.parametrize(
    ("rows", "width", "kind", "mean", "variant"),
    [(333, 384, "layer", 0, 0), (150, 768, "layer", 20, 1), (17, 192, "rms", 1, 3)],
)
def test_folded_norms(kernel, dtype, rows, width, kind, mean, variant):
    with forced(kernel, variant, blocks=2) as used:
        Chain(dtype, width, kind, mean).check(rows, amplification=max(mean / 2, 1))
    assert used


def _attention_case(kernel, case):
    """`case`, changed as little as lets `kernel` run it."""
    tile, case = tile_of(kernel), dict(case)
    case["size"] = min(case["size"], tile.size)
    if tile.family not in ("unaligned", "simt"):
        case.update(size=-(-case["size"] // 8) * 8, layout="plain")
    if tile.family in ("mma", "wgmma"):
        case.pop("reach", None)
        case["scale"] = abs(case.get("scale") or 0) or None
    return case


LONG = {"batch": 2, "queries": 700, "keys": 700, "heads": (4, 2), "size": 128}


@pytest.mark.parametrize(("kernel", "dtype"), ATTENTION_KERNELS)
@few
@given(case=cases.ATTENTION, schedule=SCHEDULES)
@example(case={**LONG, "deviation": 6.0}, schedule={"blocks": 3})  # the maximum keeps rising, so outputs are rescaled
@example(case={**LONG, "causal": True}, schedule={"blocks": 3})
@example(case={**LONG, "keys": 333, "causal": True, "window": 150}, schedule={})
def test_attention(kernel, dtype, case, schedule):
    case = _attention_case(
        kernel, {**case, "batch": case["batch"] or 1, "queries": case["queries"] or 1, "keys": case["keys"] or 1}
    )
    with forced(kernel, **schedule) as used:
        cases.check_attention("cuda", dtype, **case)
    assert used


@pytest.mark.parametrize(("kernel", "dtype"), ATTENTION_KERNELS)
@few
@given(case=cases.PACKED_ATTENTION, schedule=SCHEDULES)
@example(case={"lengths": [5, 400, 0, 129, 64], "heads": (2, 2), "size": 128, "padding": 70}, schedule={"blocks": 2})
def test_packed_attention(kernel, dtype, case, schedule):
    with forced(kernel, **schedule) as used:
        cases.check_packed_attention(
            "cuda", dtype, **_attention_case(kernel, {**case, "lengths": [3, *case["lengths"]]})
        )
    assert used


@pytest.mark.parametrize(("kernel", "dtype"), [pair for pair in ATTENTION_KERNELS if tile_of(pair[0]).general])
def test_scores_options(kernel, dtype):
    """Sinks and soft caps, on the widest heads that the kernel takes."""
    tile = tile_of(kernel)
    for options in {"causal": True, "sinks": True}, {"window": 90, "cap": 4.0, "scale": 0.4}:
        with forced(kernel, blocks=2) as used:
            cases.check_packed_attention("cuda", dtype, [5, 333, 0, 129], (2, 1), tile.size, padding=3, **options)
        assert used


@pytest.mark.parametrize(("kernel", "dtype"), ROW_KERNELS)
@few
@given(softmax=cases.SOFTMAX, norm=cases.NORM, variant=st.integers(0, 3))
@example(
    softmax={"rows": 5, "width": 2**17, "masked": True}, norm={"kind": "layer", "rows": 5, "width": 2**15}, variant=-1
)
@example(softmax={"rows": 9, "width": 50257}, norm={"kind": "layer", "rows": 9, "width": 20001}, variant=-1)
def test_rows(kernel, dtype, softmax, norm, variant):
    family, vectors = kernel.split("_")
    check, case = (
        (cases.check_softmax, softmax)
        if family == "softmax"
        else (cases.check_norm, {**norm, "residual": family == "sumnorm"})
    )
    per_vector, blocks = 4 if dtype == "float32" else 8, 8 if family == "softmax" and _has_clusters() else 1
    widest = 2**20 if vectors == "streaming" else (int(vectors) * 512 * blocks - 1) * per_vector - case["width"] % 2
    case = {
        **case,
        "rows": 2 if case["rows"] in (0, (2, 0)) else case["rows"],
        "width": min(case["width"] or 1, widest),
    }
    with forced(kernel, variant) as used:
        check("cuda", dtype, **case)
    assert used


def _has_clusters():
    return get_backend("cuda").kernel_set == "hopper"
