"""all-MiniLM-L6-v2 without a GPU, against sentence-transformers and ONNX Runtime, each in fresh processes."""

import json
import statistics
import time
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks.harness import accuracy, corpus
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.processes import OFFLINE, run_module
from benchmarks.trials.cpu_encoder import LIBRARIES, ONNX_BATCH_SIZES

_COUNT = 512
_TRIALS = 15
_ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
_REFERENCE, _ONNX = "sentence-transformers", "ONNX Runtime"
_BATCH_SIZES = {WARPNET: (0,), _REFERENCE: (8, 32), _ONNX: ONNX_BATCH_SIZES}


def cases(setup: Setup) -> list[Case]:
    """Throughput, start-up and memory, which all come from the same trials."""
    groups = {
        f"CPU, {_COUNT} sentences": ("seconds", "s"),
        "CPU, process start to first vector": ("start_seconds", "s"),
        "CPU, peak memory": ("peak_mb", "MB"),
    }
    return [
        Case(group, "all-MiniLM-L6-v2", partial(_figures, setup, *figure), partial(encoder_files, setup), limit_s=900)
        for group, figure in groups.items()
    ]


@cache
def encoder_files(setup: Setup) -> dict[str, str]:
    """Download what each library reads, and say where it finds its model."""
    from huggingface_hub import hf_hub_download, snapshot_download

    (setup.scratch / "sentences.json").write_text(json.dumps(corpus.texts(_COUNT)))
    snapshot_download(corpus.MODEL, allow_patterns=["*.json", "*.txt", "README.md", "model.safetensors"])
    hf_hub_download(_ONNX_MODEL, "onnx/model.onnx")
    onnx_folder = Path(hf_hub_download(_ONNX_MODEL, "tokenizer.json")).parent
    return {**dict.fromkeys(LIBRARIES, corpus.MODEL), _ONNX: str(onnx_folder)}


def _trial(setup: Setup, library: str, batch_size: int) -> dict[str, float]:
    files = setup.scratch / "sentences.json", setup.scratch / f"{library}.npy"
    arguments = library, encoder_files(setup)[library], batch_size, *files
    began = time.monotonic()
    found = run_module("benchmarks.trials.cpu_encoder", *arguments, variables=OFFLINE, limit_s=300)
    return {**found, "start_seconds": found["first_vector_at"] - began}


@cache
def _trials(setup: Setup) -> list[dict[str, dict[str, float]]]:
    """A first round finds each peer's best batch size and checks the answers; then the libraries take turns."""
    best = {
        library: min((_trial(setup, library, size)["seconds"], size) for size in sizes)[1]
        for library, sizes in _BATCH_SIZES.items()
    }
    vectors = {library: np.load(setup.scratch / f"{library}.npy") for library in LIBRARIES}
    for library in (WARPNET, _ONNX):
        accuracy.check(library, vectors[library], vectors[_REFERENCE], accuracy.FLOAT32_MODEL)
    return [{library: _trial(setup, library, best[library]) for library in LIBRARIES} for _ in range(_TRIALS)]


def _figures(setup: Setup, key: str, unit: str) -> Figures:
    medians = {library: statistics.median(trial[library][key] for trial in _trials(setup)) for library in LIBRARIES}
    return compare(unit, medians, f"{_COUNT / medians[WARPNET]:.0f} sentences/s" if key == "seconds" else "")
