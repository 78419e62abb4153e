"""The lowering of products with FP8 weights."""

import pytest
from hypothesis import HealthCheck, given, settings

import warpnet as wn
from tests.cuda import fp8
from tests.foreign import test_fp8 as foreign
from tests.models import tiny
from tests.ops.test_fp8 import LINEAR
from tests.tasks import test_fp8 as models


@pytest.mark.parametrize(
    ("check", "kernel"),
    [(check, kernel) for check, pairs in fp8.CHECKS for kernel, dtype in pairs if dtype == "float16"],
)
def test_kernel(backend, check, kernel):
    check(kernel, "float16", small=True)


@settings(suppress_health_check=list(HealthCheck))
@given(case=LINEAR)
def test_linear(either_backend, case):
    fp8.check_as_chosen("cuda", "bfloat16", **case)


@pytest.mark.parametrize("name", ["decoders/llama", "decoders/gpt2"])
def test_decoder(either_backend, name):
    models.check_decoder(name, "cuda")


@pytest.mark.parametrize("name", ["bert", "bert-awkward", "modernbert", "vit"])
def test_encoder(either_backend, name):
    models.check_encoder(name, "cuda")


@pytest.mark.parametrize("name", foreign.FORMATS)
def test_another_programs_checkpoint(either_backend, name):
    foreign.check_logits(name, "cuda", "float16")


def test_norms_and_gemms_narrow_their_own_results(backend):
    """Only the results of the embedding and of attention take a launch of their own."""
    network = models.load_network(models.Checkpoint.open(tiny.FOLDER / "bert"), backend, "float16", "fp8").network
    tiny.run(network, tiny.expected("bert"), "cuda", replayed=True)
    launches = [(kernel.split("_")[1], params) for kernel, params in backend.gpu.graphs[0] if kernel.startswith("fp8")]
    block = [(kind, bool(params.get("norm") or params.get("out_scales"))) for kind, params in launches[-7:]]
    assert block == [
        *[("rows", False), ("gemm", False)],
        *[("rows", False), ("gemm", False)],
        *[("rows", True), ("gemm", True), ("gemm", False)],
    ]


def test_an_encoder_is_not_saved(backend, tmp_path):
    model = wn.load(tiny.FOLDER / "bert", "cuda", quantize="fp8")
    assert model.quantize == "fp8"
    with pytest.raises(wn.UnsupportedError, match="is an encoder, which is quantised as it loads"):
        model.save(tmp_path / "saved")
