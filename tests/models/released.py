"""Released models' settings at a few layers, with seeded weights that are too large to store.

Each JSON file in `FOLDER` has the `config` of a released model, or of its text model, and what is `cut` from it.
With torch and transformers installed, `python -m tests.models.released [NAME ...]` stores beside it the shapes of the
tensors and transformers' outputs.
"""

import json
import math
import sys
import tempfile
import zlib
from functools import cache
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

FOLDER = Path(__file__).parents[1] / "data" / "released"
NAMES = sorted(path.stem for path in FOLDER.glob("*.json"))
IDS = [index * 37 % 251 for index in range(70)]
KEPT = np.s_[::3, :64]  # of the logits, or of an encoder's hidden states
_COMMON_CUT = {"vocab_size": 256, **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 1)}
_POOL_SIZE = 65521  # a prime, so that no two rows start alike


def settings(name):
    stated = json.loads((FOLDER / f"{name}.json").read_text())
    return stated["config"] | _COMMON_CUT | stated["cut"]


@cache
def _pool(mean, deviation):
    """Versions of ml_dtypes round float64 differently, but float32 alike."""
    values = mean + deviation * np.random.RandomState(0).standard_normal(_POOL_SIZE)
    return values.astype(np.float32).astype(ml_dtypes.bfloat16)


def _weight(name, shape):
    """Keeps activations near 1. Norms lie near a half, which suits those that add 1 as well as those that do not."""
    if name.endswith("A_log"):
        pool = _pool(-2, 1)
    elif len(shape) == 1:
        pool = _pool(0.5 * name.endswith("weight"), 0.1)
    else:
        pool = _pool(0, 1 if "embed" in name else shape[-1] ** -0.5)
    period = np.roll(pool.view(np.uint16), zlib.crc32(name.encode()) % _POOL_SIZE)
    size = math.prod(shape)
    return np.tile(period, -(-size // _POOL_SIZE))[:size].view(pool.dtype).reshape(shape)


def write(name, shapes, folder):
    """Fill `folder` with the checkpoint."""
    (folder / "config.json").write_text(json.dumps(settings(name)))
    save_file({key: _weight(key, shape) for key, shape in shapes.items()}, folder / "model.safetensors")
    return folder


def stored(name):
    """The shape of each tensor, and the outputs."""
    with safe_open(FOLDER / f"{name}.safetensors", "np") as file:
        return json.loads(file.metadata()["shapes"]), file.get_tensor("outputs")


def _store(name, folder):
    import torch
    import transformers

    kind = getattr(transformers, settings(name)["architectures"][0])
    kind(kind.config_class(**settings(name))).bfloat16().save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "pt") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    model = kind.from_pretrained(write(name, shapes, folder), dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        outputs = model(torch.tensor([IDS]), use_cache=False)[0][0].numpy()[KEPT]
    save_file({"outputs": outputs.copy()}, FOLDER / f"{name}.safetensors", {"shapes": json.dumps(shapes)})


if __name__ == "__main__":
    for model_name in sys.argv[1:] or NAMES:
        with tempfile.TemporaryDirectory() as path:
            _store(model_name, Path(path))
