"""The examples built from layers run as a user would run them."""

import re

from tests.examples.running import ROOT, run


def accuracy(output):
    return float(re.search(r"accuracy ([\d.]+)%", output)[1])


def test_the_mlp_classifies_new_points(device):
    output = run("mlp.py", "--device", device)
    assert accuracy(output) > 99 and f"on {device}" in output


def test_the_training_script_makes_weights_as_good(tmp_path):
    run("mlp_train.py", tmp_path / "new.safetensors")
    assert accuracy(run("mlp.py", "--weights", tmp_path / "new.safetensors")) > 99


def test_the_transformer_block(device):
    errors = re.findall(r"on the CPU (\S+)", run("transformer_block.py", "--device", device))
    # The values reach 4, where a float16 step is 0.004, and they are rounded three times.
    assert len(errors) == 2 and all(float(error) <= (0 if device == "cpu" else 0.01) for error in errors)


def test_the_cnn_classifies_new_pictures(device):
    output = run("cnn.py", "--device", device)
    assert accuracy(output) > 99 and f"on {device}" in output


def test_the_llama_block_matches_the_loaded_model(device):
    output = run("llama_block.py", ROOT / "tests/data/tiny/decoders/llama", "--device", device)
    assert float(re.search(r"by (\S+) on average", output)[1]) < 1e-5
