"""What the choosers pick, and that the extension has it."""

import pytest

import warpnet as wn
from tests.cuda import decoding, forcing
from tests.cuda.forcing import H100
from warpnet.backends.cuda import probe
from warpnet.backends.cuda.ops.linear.gemm import choose_gemm
from warpnet.backends.cuda.ops.linear.gemm_plans import Gemm, gemm_plans
from warpnet.backends.cuda.ops.rows import Rows, row_plans


def test_every_rival_kernel_is_compiled_and_forced_through_the_tests():
    pytest.importorskip("warpnet._kernels")
    families = ("gemm_", "gemv_", "attention_", "norm_", "sumnorm_", "softmax_")
    compiled = {name for name in probe.extension().names if name.startswith(families)}
    groups = (forcing.GEMM_KERNELS, forcing.ATTENTION_KERNELS, forcing.ROW_KERNELS, *dict(decoding.CHECKS).values())
    hopper = any("pingpong" in name for name in compiled)
    forced = {".".join(pair) for pairs in groups for pair in pairs if hopper or not forcing.needs_hopper(pair[0])}
    assert compiled == {name for name in forced if name.startswith(families)}


@pytest.mark.parametrize("sms", [114, 132])
@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("shape", [(200_000, 4096, 4096), (16384, 128256, 4096), (8192, 8192, 60000)])
def test_products_larger_than_any_timed_get_large_tiles(shape, in_graph, sms):
    target = H100._replace(multiprocessors=sms, cluster_room=tuple(room * sms // 132 for room in H100.cluster_room))
    plan = choose_gemm(Gemm(*shape, "bfloat16", in_graph=in_graph), target)
    assert plan.blocks == sms and plan.tile_m * plan.tile_n >= 128 * 128


@pytest.mark.parametrize("shape", [(16, 64, 4096), (300, 1024, 4096), (5000, 768, 768)])
def test_a_small_partition_gets_no_cluster_that_it_cannot_place(shape):
    target = H100._replace(multiprocessors=16, cluster_room=(0, 16, 16, 15, 12, 10, 12, 0, 0))
    problem = Gemm(*shape, "float16")
    plans = [*gemm_plans(problem, target), *row_plans(Rows("softmax", 4, 16000), target)]
    assert 2 <= max(plan.cluster for plan in plans) <= 6
    assert 0 < choose_gemm(problem, target).blocks <= 48


@pytest.mark.parametrize(
    ("kernels", "shape", "kernel", "parts"),
    [
        ("portable", (4096, 4096, 4096), "gemm_mma_128x256", 1),
        ("portable", (32, 4096, 14336), "gemm_mma_32x64", 2),
        ("wmma", (4096, 4096, 4096), "gemm_wmma_128x128", 1),
    ],
)
def test_the_portable_gemm_splits_a_narrow_product_and_wmma_can_be_chosen(backend, kernels, shape, kernel, parts):
    with wn.use_kernels(kernels):
        plan = choose_gemm(Gemm(*shape, "bfloat16"), backend.target)
    assert (plan.kernel, plan.parts) == (kernel, parts)
