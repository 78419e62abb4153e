"""Encoders from token ids on the host to mean-pooled vectors on the host, against tuned and eager PyTorch."""

import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

import warpnet as wn
from benchmarks.checkpoints.encoders import random_checkpoint
from benchmarks.harness import shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.peers import tuned_encoder
from benchmarks.peers.encoder_comparison import Comparison

_CONFIGS: dict[str, dict[str, int]] = {
    "MiniLM-L6": {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    "BERT-base": {},  # transformers' defaults
}


def cases(setup: Setup) -> list[Case]:
    """Each model at each batch, in a process of its own. A large batch is also timed under sustained load."""
    found = []
    for name, batch in itertools.product(_CONFIGS, shapes.ENCODER_BATCHES):
        if batch.count == 1:
            groups = {"Encoders at batch 1": _measure}
        else:
            groups = {"Encoders at large batches": _measure, "Encoders under sustained load": _measure_sustained}
        row = f"{name}, {batch}"
        prepare = partial(_prepare, setup, name, batch)
        for group, measure in groups.items():
            found.append(Case(group, row, partial(measure, setup, name, batch), prepare, process=row, limit_s=60))
    return found


@cache
def _prepare(setup: Setup, name: str, batch: shapes.Rows) -> tuple[Comparison, Any, Callable[[np.ndarray], np.ndarray]]:
    reference, folder = random_checkpoint("BertModel", setup.scratch, **_CONFIGS[name])
    reference.pooler = None
    model = wn.load(folder, device="cuda", dtype="float16")
    ids = np.random.default_rng(0).integers(reference.config.vocab_size, size=batch, dtype=np.int32)
    expected = _eager(reference, ids)
    eager = partial(_eager, reference.half())
    eager(ids)
    return Comparison(tuned_encoder.bert(folder, reference.config), ids, expected), model, eager


def _eager(reference: Any, ids: np.ndarray) -> np.ndarray:
    with torch.inference_mode():
        hidden = reference(input_ids=torch.from_numpy(ids).to("cuda")).last_hidden_state
        return np.asarray(hidden.mean(1, dtype=torch.float32).cpu().numpy())


def _measure(setup: Setup, name: str, batch: shapes.Rows) -> Figures:
    comparison, model, eager = _prepare(setup, name, batch)
    _check(comparison, model)
    return _figures(comparison, comparison.race(model.embed, {"eager transformers": eager}))


def _measure_sustained(setup: Setup, name: str, batch: shapes.Rows) -> Figures:
    comparison, model, _ = _prepare(setup, name, batch)
    _check(comparison, model)
    return _figures(comparison, comparison.race_sustained(model.embed))


def _check(comparison: Comparison, model: wn.Model) -> None:
    for _ in range(3):  # the first call builds the graph, and later ones replay it
        comparison.check(WARPNET, model.embed(comparison.inputs))


def _figures(comparison: Comparison, times: dict[str, float]) -> Figures:
    return compare("ms", times, f"{1000 * comparison.inputs.size / times[WARPNET]:,.0f} tokens/s")
