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


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_gguf_of_every_type_runs_as_on_the_cpu(either_backend, dtype):
    check_mixed(dtype)


@pytest.mark.parametrize("name", foreign.NAMES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_integer_weights_run_packed(backend, name, dtype):
    foreign.check_logits(name, "cuda", dtype)
