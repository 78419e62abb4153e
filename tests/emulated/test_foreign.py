"""Other programs' checkpoints on a GPU."""

import numpy as np
import pytest

import warpnet as wn
from tests.foreign import test_safetensors as foreign
from tests.foreign.gguf_files import FOLDER
from tests.foreign.test_tiled import check_mixed
from tests.models import tiny

IDS = list(range(40))


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "float16"), ("llama-3", "bfloat16"), ("qwen3", "bfloat16")])
def test_a_gguf_of_floats_runs_as_its_original_does(backend, name, dtype):
    model, original = wn.load(FOLDER / f"{name}.gguf", "cuda"), wn.load(tiny.FOLDER / "decoders" / name, "cuda")
    assert model.dtype == dtype
    np.testing.assert_array_equal(model.forward(IDS).numpy(), original.forward(IDS).numpy())


def test_gpt_oss_takes_bfloat16_though_its_file_names_no_dtype(backend):
    assert wn.load(FOLDER.parent / "mixtures/gpt-oss-mxfp4.gguf", "cuda").dtype == "bfloat16"


@pytest.mark.parametrize("act_order", [False, True])
def test_a_short_last_group(backend, act_order, tmp_path):
    foreign.check_short_last_group("cuda", act_order, tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_gguf_of_every_type_runs_as_on_the_cpu(either_backend, dtype):
    check_mixed(dtype)


@pytest.mark.parametrize("name", foreign.NAMES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_integer_weights_run_packed(backend, name, dtype):
    foreign.check_logits(name, "cuda", dtype)
