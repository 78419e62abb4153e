"""The tiny decoders with heads enough for four ranks, and the comparison of a split model with the whole one."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.models import tiny
from warpnet.backends.numpy import CPU
from warpnet.checkpoint import Checkpoint
from warpnet.models.builder import Builder
from warpnet.models.registry import build_network, open_weights
from warpnet.models.sources import WeightSource

DATA = tiny.FOLDER.parent
IDS = np.random.default_rng(0).integers(3, 48, 150).tolist()
GREEDY = {"temperature": 0, "ignore_eos": True}


def widened(name, folder, **settings):
    """A copy with 8 heads on 2 of keys, and these `settings`. Tensors that change shape are drawn from their values."""
    config = json.loads((tiny.FOLDER / "decoders" / name / "config.json").read_text())
    text = config.get("text_config", config)
    if "n_head" in text:
        text |= {"n_head": 8, "n_embd": 128, "n_inner": 200}
    else:
        if not text.get("head_dim"):
            text["hidden_size"] = 128
        sizes = {"moe_intermediate_size": 72, "linear_num_value_heads": 8, "linear_num_key_heads": 2}
        text |= {"num_attention_heads": 8, "num_key_value_heads": 2, "intermediate_size": 200}
        text |= {key: size for key, size in sizes.items() if text.get(key)}
    text |= settings
    folder = tiny.altered(f"decoders/{name}", Path(folder), config=config)
    checkpoint, random, drawn = Checkpoint.open(folder), np.random.default_rng(0), {}
    weights = open_weights(checkpoint)
    stored, find = set(weights._arrays), weights._find

    def redraw(name, shape):
        if (old := weights._arrays[name]).shape != shape:
            weights._arrays[name] = random.choice(old.reshape(-1), shape)
        if name in stored:
            drawn[name] = weights._arrays[name].copy()
        return find(name, shape)

    weights._find = redraw
    build_network(Builder(checkpoint.config, WeightSource(weights, CPU), "float32"))
    for path in folder.glob("model*"):  # which are still mapped
        path.unlink()
    save_file(drawn, folder / "model.safetensors")
    return folder


def assert_near(found, expected, tolerance=2e-5):
    """Within a fraction of the largest value."""
    found, expected = (np.asarray(values, np.float32) for values in (found, expected))
    error = np.abs(found - expected).max() / np.abs(expected).max()
    assert error <= tolerance, f"off by {error:.2g} of the largest value"


def assert_same(split, whole, tolerance=2e-5, length=70):
    """The same logits for a prompt, and the same steps through the cache after prompts of two lengths."""
    assert_near(split.forward(IDS[:length]).numpy(), whole.forward(IDS[:length]).numpy(), tolerance)
    if whole.can_generate:
        options = {"max_new_tokens": 4, "logprobs": 0, **GREEDY}
        batches = (model.generate_batch([IDS[:length], IDS[5:8]], **options) for model in (split, whole))
        for found, expected in zip(*batches, strict=True):
            assert found.token_ids == expected.token_ids
            np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=50 * tolerance)
