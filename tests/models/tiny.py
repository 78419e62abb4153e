"""The tiny checkpoints: running them, and making altered copies."""

import json
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401 (which lets safetensors read bfloat16)
import numpy as np
from safetensors.numpy import load_file, save_file

from warpnet.backends import get_backend
from warpnet.checkpoint import Checkpoint
from warpnet.core.batch import pack, unpack
from warpnet.tasks.loading import load_network

FOLDER = Path(__file__).parents[1] / "data" / "tiny"
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/config.json"))
IMAGE_NAMES = [name for name in NAMES if name.startswith("vit")]
TEXT_NAMES = [name for name in NAMES if name not in IMAGE_NAMES]
DECODERS = sorted(f"decoders/{path.parent.name}" for path in FOLDER.glob("decoders/*/config.json"))


def load(name_or_folder, device="cpu", dtype="float32"):
    return load_network(Checkpoint.open(FOLDER / name_or_folder), get_backend(device), dtype).network


def expected(name):
    """The stored inputs, and transformers' `logits` and chosen `rows` of `hidden` states and `token_logits`."""
    return load_file(FOLDER / name / "expected.safetensors")


def altered(name, destination, *, config=None, drop=(), tensors=None):
    """A copy with `config` merged in, the keys in `drop` removed, and the weights passed through `tensors`."""
    folder = Path(shutil.copytree(FOLDER / name, destination / name, dirs_exist_ok=True))
    settings = json.loads((folder / "config.json").read_text()) | (config or {})
    (folder / "config.json").write_text(json.dumps({key: settings[key] for key in settings if key not in drop}))
    if tensors:
        save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def run(network, inputs, device="cpu", *, replayed=False):
    """Hidden states and logits (or None) in float32: op by op, or padded and through the backend's runner."""
    backend = get_backend(device)
    if "pixels" in inputs:
        capacity, arrays = None, [inputs["pixels"]]
        count, tokens = len(arrays[0]), len(arrays[0]) * network.tokens(arrays[0].shape[1:3])
        scale, offset = (backend.upload(inputs[key]) for key in ("scale", "offset"))
    else:
        ids, lengths = inputs["ids"], [int(length) for length in inputs["lengths"]]
        positions = network.positions(ids, lengths)
        capacity, *arrays = pack(ids, lengths, padded=replayed, positions=positions, types=inputs.get("types"))
        count, tokens = len(lengths), len(ids)

    def forward(classify, tensor):
        if capacity is None:
            hidden, sequences = network.encode(tensor, scale, offset)
        else:
            batch = unpack(capacity, tensor)
            hidden, sequences = network.encode(batch), batch.sequences
        return network.head(hidden, sequences) if classify else hidden

    def output(classify, rows):
        if replayed:
            return backend.runner(forward).submit(classify, *arrays, rows=rows).result().astype(np.float32)
        return forward(classify, backend.upload(arrays[0])).numpy().astype(np.float32)

    return output(False, tokens), output(True, count) if network.head else None


def hidden_error(name, folder):
    """The largest difference between `folder`'s float32 hidden states and those stored for `name`."""
    stored = expected(name)
    return np.abs(run(load(folder), stored)[0][stored["rows"]] - stored["hidden"]).max()
