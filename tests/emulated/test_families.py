"""The launches that run each family in bfloat16 have the right model's settings.

Only 16-bit runs reach the fast kernels, and there rounding hides a small mistake such as the wrong GELU. Float32 shows
every one. So a 16-bit run must also give its kernels the very settings that the float32 run gives to its own.
"""

import operator
from collections import defaultdict

import numpy as np
import pytest

from tests.models import tiny
from tests.models.cached import cached_logits, sequences_of
from tests.models.mistakes import MISTAKES
from tests.models.test_families import TOLERANCE, assert_close

SETTINGS = ("activation", "gated", "norm", "eps", "bias_reach", "rotated")
COMPARED_POSITIONS = 40  # of a rotary table


def settings_of(gpu):
    """The values that each setting takes in the graphs' launches, in order. A repeat counts once, as kernels fuse."""
    found = defaultdict(list)
    for _, params in (launch for graph in gpu.graphs for launch in graph):
        own = {name: params[name] for name in SETTINGS if np.any(params.get(name))}
        if "window" in params:  # an attention, whose lack of a window or of a mask is a setting too
            own |= {name: params[name] for name in ("scale", "causal", "window")}
        if isinstance(own.get("eps"), tuple):
            own["eps of heads"] = own.pop("eps")
        if params.get("angles"):
            own["angles"] = gpu.find(params["angles"], 4 * COMPARED_POSITIONS * params["rotated"]).tobytes()
        for name, value in own.items():
            if found[name][-1:] != [value]:
                found[name].append(value)
    return dict(found)


def run(backend, name, folder, dtype):
    """The hidden states that `name` has stored, from the model in `folder`; and its settings, uncached and cached."""
    network, stored = tiny.load(folder, "cuda", dtype), tiny.expected(name)
    backend.gpu.graphs.clear()
    hidden = tiny.run(network, stored, "cuda", replayed=True)[0][stored["rows"]]
    settings = [settings_of(backend.gpu)]
    if network.lm_head:
        backend.gpu.graphs.clear()
        ids = max(sequences_of(stored), key=len)
        cached_logits(network, [ids], lambda _, done: 1 if done else len(ids) - 1)
        settings.append(settings_of(backend.gpu))
    return hidden, settings


@pytest.mark.parametrize("name", [*tiny.NAMES, *tiny.DECODERS])
def test_bfloat16_has_the_settings_of_float32(either_backend, name):
    (exact, wanted), (rough, found) = (run(either_backend, name, name, dtype) for dtype in ("float32", "bfloat16"))
    assert_close(exact, tiny.expected(name)["hidden"], "float32")
    assert_close(rough, tiny.expected(name)["hidden"], "bfloat16")
    assert found == wanted


@pytest.mark.parametrize(("name", "change"), MISTAKES, ids=str)
def test_that_would_expose_a_small_mistake(either_backend, name, change, tmp_path):
    """A mistake in the positions is in no launch's settings, and must show in the result."""
    _, wanted = run(either_backend, name, name, "float32")
    hidden, found = run(either_backend, name, tiny.altered(name, tmp_path, config=change), "bfloat16")
    if any(map(operator.eq, found, wanted)):
        assert np.abs(hidden - tiny.expected(name)["hidden"]).max() > 2 * TOLERANCE["bfloat16"]
