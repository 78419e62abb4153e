"""Real decoder layers in 16 bits are no further from float32 than PyTorch is. This needs torch and transformers.

The layers are cut from the hub's models, unless WARPNET_TEST_LAYERS names a folder that `cut_layers.py` has filled.
"""

import os
from pathlib import Path

import numpy as np
import pytest

from tests.models import cut_layers, tiny
from tests.models.cached import cached_logits, uncached_logits

READY = os.environ.get("WARPNET_TEST_LAYERS")
PEAKS = {"gpt2": 2_000, "smollm2": 20_000}
IDS = list(range(cut_layers.TOKENS))
PROMPT = 200

pytestmark = [] if READY else [pytest.mark.hub]


@pytest.fixture(scope="module", params=cut_layers.MODELS)
def folder(request, tmp_path_factory):
    pytest.importorskip("torch")
    pytest.importorskip("transformers")
    path = (Path(READY).absolute() if READY else tmp_path_factory.mktemp("layers")) / request.param
    if not READY:
        cut_layers.cut(request.param, path)
    return path


def pytorch(folder, device, dtype):
    """Logits, and the largest value in the residual stream."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)
    peaks, body = [], model.base_model
    final_norm = body.ln_f if folder.name == "gpt2" else body.norm
    final_norm.register_forward_pre_hook(lambda _, inputs: peaks.append(float(inputs[0].abs().max())))
    with torch.no_grad():
        return model(torch.tensor([IDS], device=device)).logits[0].float().cpu().numpy(), peaks[0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_no_further_from_float32_than_pytorch(folder, device, dtype):
    (wanted, peak), (peer, _) = pytorch(folder, "cpu", "float32"), pytorch(folder, device, dtype)
    assert peak > PEAKS[folder.name]
    network = tiny.load(folder, device, dtype)
    (whole,) = uncached_logits(network, [IDS], replayed=True)
    (steps,) = cached_logits(network, [IDS], lambda _, done: PROMPT if done == 1 else 1)
    for label, rows, found in ("uncached", IDS, whole), ("cached", list(steps), np.array(list(steps.values()))):
        ours, theirs = (np.sqrt(np.mean((logits - wanted[rows]) ** 2)) for logits in (found, peer[rows]))
        print(f"{folder.name} {device} {dtype} {label}: RMS error {ours:.2e}, PyTorch {theirs:.2e}; peak {peak:.0f}")
        assert ours <= theirs


def test_float32_matches_pytorch(folder, device):
    wanted, _ = pytorch(folder, "cpu", "float32")
    (found,) = uncached_logits(tiny.load(folder, device), [IDS], replayed=True)
    assert np.linalg.norm(found - wanted) < 1e-5 * np.linalg.norm(wanted)
