"""What the choosers pick, and that the extension has it."""

import pytest

from tests.cuda import decoding, forcing
from tests.cuda.forcing import H100
from warpnet.backends.cuda import probe
from warpnet.backends.cuda.choose_gemm import choose_gemm
from warpnet.backends.cuda.gemm_plans import Gemm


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
    plan = choose_gemm(Gemm(*shape, "bfloat16", in_graph=in_graph), H100._replace(multiprocessors=sms))
    assert plan.blocks == sms and plan.tile_m * plan.tile_n >= 128 * 128
