"""Other programs' checkpoints on a GPU."""

import numpy as np
import pytest

import warpnet as wn
from tests.foreign import test_safetensors as foreign
from tests.foreign.gguf_files import FOLDER
from tests.models import tiny

IDS = list(range(40))


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "float16"), ("llama-3", "bfloat16"), ("qwen3", "bfloat16")])
def test_a_gguf_of_floats_runs_as_its_original_does(backend, name, dtype):
    model, original = wn.load(FOLDER / f"{name}.gguf", "cuda"), wn.load(tiny.FOLDER / "decoders" / name, "cuda")
    assert model.dtype == dtype
    np.testing.assert_array_equal(model.forward(IDS).numpy(), original.forward(IDS).numpy())


def test_a_type_without_a_kernel_is_refused_by_name(backend):
    with pytest.raises(wn.UnsupportedError, match="is in Q8_0, for which WarpNet has no GPU kernel"):
        wn.load(FOLDER / "mixed.gguf", "cuda")


@pytest.mark.parametrize("name", foreign.BANDED)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_weights_that_fit_the_banded_layouts_run_on_their_kernels(either_backend, name, dtype):
    foreign.check_logits(name, "cuda", dtype)


@pytest.mark.parametrize("name", sorted(set(foreign.NAMES) - set(foreign.BANDED)))
def test_other_integer_weights_are_refused_by_name(backend, name):
    with pytest.raises(wn.UnsupportedError, match=r"is in \S+ int\d, for which WarpNet has no GPU kernel"):
        wn.load(foreign.FOLDER / name, "cuda")
