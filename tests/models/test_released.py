"""The settings of released models, at a few layers, against transformers' stored outputs."""

import shutil

import numpy as np
import pytest

from tests.models import released, tiny
from tests.models.cached import cached_logits, uncached_logits

TOLERANCE = {"float32": 2e-5, "float16": 5e-3, "bfloat16": 4e-2}  # of the error's norm over the outputs'
PROMPT = 66


@pytest.mark.parametrize("name", released.NAMES)
def test_matches_transformers(name, device, tmp_path):
    """The CPU computes in float32 whatever the dtype, so the tiny checkpoints cover its other two."""
    shapes, wanted = released.stored(name)
    folder = released.write(name, shapes, tmp_path)
    for dtype in ["float32"] if device == "cpu" else TOLERANCE:
        network = tiny.load(folder, device, dtype)
        if network.lm_head:
            found = uncached_logits(network, [released.IDS], replayed=True)
            (steps,) = cached_logits(network, [released.IDS], lambda _, done: 1 if done else PROMPT)
            found.append(np.concatenate([found[0][: PROMPT - 1], list(steps.values())]))
        else:
            found = tiny.run(network, {"ids": np.array(released.IDS), "lengths": [len(released.IDS)]}, device)[:1]
        for outputs in found:
            assert np.linalg.norm(outputs[released.KEPT] - wanted) < TOLERANCE[dtype] * np.linalg.norm(wanted)
    shutil.rmtree(folder)
