"""The objects whose pickles are kept, and what is compared of each."""

import copy
import dataclasses
import pickle
import warnings
from pathlib import Path

import warpnet as wn
from tests.compatibility.program.models import IDS, LONG, properties, reply_fields
from tests.compatibility.program.tensors import Block, seeded, with_seeded_weights
from tests.compatibility.results import DATA, caught, kinds

HUB_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def folders():
    """The folders that pickled models name. The checkpoints are in the current one."""
    return {"embedder": Path("embedder").resolve(), "llama": Path("llama").resolve(), "save": DATA / "llama-int4"}


class Pickler(pickle.Pickler):
    """Writes an ordinary pickle, but with a placeholder for a model's absolute folder."""

    def persistent_id(self, value):
        placeholders = {str(folder): name for name, folder in folders().items()}
        return placeholders.get(value) if isinstance(value, str) else None


class Unpickler(pickle.Unpickler):
    """Puts today's folder in the placeholder's place."""

    def persistent_load(self, name):
        return str(folders()[name])


def make_objects():
    """What to pickle, by the name of its file."""
    nn, embedder, decoder = wn.nn, wn.load("embedder", "cpu"), wn.load("llama", "cpu")
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        embedder.embed([LONG, LONG])
    with wn.profile("A profile") as report:
        embedder.embed("the cat")
    network = with_seeded_weights(nn.Sequential(nn.Linear(8, 8), nn.GELU(), wn.ops.tanh, Block()))
    layers = [nn.LayerNorm(8, eps=0.1), nn.RMSNorm(8, eps=0.1), nn.MultiheadAttention(8, 2, causal=True, window=2)]
    activations = [nn.GELU(), nn.GELU("tanh"), nn.ReLU(), nn.SiLU(), nn.Tanh(), nn.Softmax()]
    errors = [wn.WarpNetError, wn.InputError, wn.InputTypeError, wn.CheckpointError, wn.MissingFileError]
    errors += [wn.UnsupportedError, wn.NumericError, wn.DeviceError, wn.OutOfMemoryError]
    return {
        "model": embedder,
        "hub_model": wn.load(HUB_MODEL, "cpu"),
        "quantized_model": wn.load("llama", "cpu", "float32", "int8"),
        "saved_model": wn.load(folders()["save"], "cpu"),
        "tensors": [*(seeded(0, 2, 3).to(dtype=dtype) for dtype in ("float32", "float16", "bfloat16")), wn.tensor(IDS)],
        "modules": [network, *map(with_seeded_weights, [*layers, nn.Embedding(9, 8)]), *activations],
        "graph": wn.graph(network, max_recordings=3),
        "generation": decoder.generate("the cat", max_new_tokens=4),
        "report": report,
        "errors": [caught(embedder.embed, ["a", None]), *(kind("a message") for kind in errors)],
        "warnings": [warned[0].message, wn.WarpNetWarning("a message")],
    }


def describe(value):
    """What a program can see of an unpickled object."""
    if isinstance(value, list):
        return [describe(item) for item in value]
    if isinstance(value, wn.Model):
        return [properties(value), value.forward(IDS), value.embed("the cat")]
    if isinstance(value, wn.Tensor):
        return value
    if isinstance(value, wn.Generation):
        # These read every field, so one that was added without a default fails here.
        assert repr(value) and copy.copy(value) == value
        return dataclasses.asdict(value) | reply_fields(value)
    if isinstance(value, Exception):
        attributes = {name: getattr(value, name) for name in ("index", "reason", "count") if hasattr(value, name)}
        # A TruncationWarning builds its text from its attributes, and the wording may improve.
        return [kinds(value), attributes, bool(str(value)) if "count" in attributes else str(value)]
    if hasattr(value, "passes"):
        rows = [(row.name, row.shape, row.flops, row.seconds) for row in value.passes[0].rows]
        texts = [str(value), value.to_html(), value.to_json()]
        return [rows, value.block_seconds, ["A profile" in text for text in texts]]
    x = wn.tensor([IDS]) if isinstance(value, wn.nn.Embedding) else seeded(1, 1, 3, 8) * 3
    return [value(x), value.state_dict() if isinstance(value, wn.nn.Module) else None]
