"""Models that release 0.1.0 saved in format 1 load, compute and save as they did."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file

import warpnet as wn
from tests.compatibility.results import DATA
from tests.compatibility.saves import PROMPT, SAVES

pytestmark = pytest.mark.parametrize("name", SAVES)

LOGITS = load_file(DATA / "logits.safetensors")
CORRECTION = "lm_head.correction"

# The recorded logits are float32's, and reach 4. In float32 only the order of sums differs, on either device; the limit
# is fifty times below GPT-2's head correction. float16, which takes a GPU's fast kernels, gets three times the worst
# that NumPy shows in that dtype, 0.0064. That is half of the least that quantising itself changes, 0.041.
TOLERANCE = {"float32": 1e-4, "float16": 0.02}


def weights_and_metadata(folder):
    with safe_open(Path(folder, "model.safetensors"), "np") as file:
        return load_file(Path(folder, "model.safetensors")), file.metadata()


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_released_save_gives_its_logits(name, device, dtype):
    model = wn.load(DATA / name, device, dtype)
    assert model.quantize == name.split("-")[1]
    assert_allclose(model.forward(PROMPT).numpy(), LOGITS[name], rtol=0, atol=TOLERANCE[dtype])
    # Generation has a path of its own through the head. Rounding may tip a near tie, and nothing else.
    replies = model.generate_batch([PROMPT[: length + 1] for length in range(len(PROMPT))], max_new_tokens=1)
    chosen = LOGITS[name][range(len(PROMPT)), [reply.token_ids[0] for reply in replies]]
    assert_allclose(chosen, LOGITS[name].max(axis=1), rtol=0, atol=2 * TOLERANCE[dtype])


def test_saving_a_released_save_again_gives_the_same_tensors(name, device):
    wn.load(DATA / name, device).save("again")
    found, metadata = weights_and_metadata("again")
    released, released_metadata = weights_and_metadata(DATA / name)
    assert found.keys() == released.keys()
    assert released_metadata.items() <= metadata.items()
    for key in released:
        assert_array_equal(found[key], released[key], err_msg=key, strict=True)
    assert wn.load("again", "cpu").generate("the cat", max_new_tokens=1).prompt_ids == [34, 27, 3, 35]


def test_quantising_the_same_source_gives_the_released_weights(name):
    """A pickled model is quantised again when it is opened, so it relies on this."""
    source, form = name.split("-")
    wn.load(source, "cpu", quantize=form).save("today")
    found, _ = weights_and_metadata("today")
    released, _ = weights_and_metadata(DATA / name)
    assert found.keys() == released.keys()
    if source == "gpt2":
        assert np.abs(released[CORRECTION]).max() > 50 * TOLERANCE["float32"]
        assert_allclose(found.pop(CORRECTION), released.pop(CORRECTION), rtol=0, atol=1e-5)  # float32 sums
    for key in released:
        assert_array_equal(found[key], released[key], err_msg=key, strict=True)
