"""Rotary tables at real models' sizes against transformers' own. This needs torch and transformers."""

import numpy as np
import pytest

from warpnet.checkpoint import Config
from warpnet.models.layers import rope

CONTEXT = 131_072
ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, ORIGINAL: 32_768}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    ORIGINAL: 4096,
    "short_factor": np.linspace(1, 2.8, 64).tolist(),
    "long_factor": np.linspace(1.08, 64, 64).tolist(),
}
SETTINGS = [
    {"rope_type": "default", "rope_theta": 1e5},
    {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0},
    {
        "rope_type": "llama3",
        "rope_theta": 5e5,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        ORIGINAL: 8192,
    },
    YARN,
    YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False, "attention_factor": 1.3},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    YARN | {"mscale": 0.7},
    LONGROPE,
    LONGROPE | {"factor": 8.0},
    LONGROPE | {"attention_factor": 1.1},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: settings["rope_type"])
def test_table_matches_transformers(settings):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.LlamaConfig(max_position_embeddings=CONTEXT, rope_parameters=dict(settings))
    found = rope.read(Config({"rope_parameters": settings}, "config.json"), 128, CONTEXT, phi=False)
    for length in 4096, CONTEXT:
        positions = np.array([0, 1, 257, 2049, length - 1])
        module = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config)
        cos, sin = (part[0, :, :64].numpy() for part in module(torch.zeros(1), torch.from_numpy(positions)[None]))
        offset = found.short_tokens if length > (found.short_tokens or CONTEXT) else 0
        # A power may differ in its last bit, and an angle is that frequency times the position.
        allowed = 1e-6 + 2**-21 * positions[:, None] * np.tile(module.inv_freq.numpy(), 2)
        assert (abs(found.table()[positions + offset] - np.concatenate([cos, sin], 1)) <= allowed).all()
