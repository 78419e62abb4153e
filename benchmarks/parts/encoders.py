"""Encoders from token ids on the host to mean-pooled vectors on the host, against tuned and eager PyTorch."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

import warpnet as wn
from benchmarks.harness import shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.peers import tuned
from benchmarks.peers.checkpoints import random_checkpoint
from benchmarks.peers.contest import Contest
from warpnet.core.dtypes import Array

_CONFIGS: dict[str, dict[str, int]] = {
    "MiniLM-L6": {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    "BERT-base": {},  # transformers' defaults
}


def cases(setup: Setup) -> list[Case]:
    """Each model at each batch, in a process of its own."""
    return [
        Case(
            "Encoders at batch 1" if batch.count == 1 else "Encoders at large batches",
            f"{name}, {batch}",
            partial(_measure, setup, name, batch),
            partial(_prepare, setup, name, batch),
            process=f"{name}, {batch}",
            limit_s=60,
        )
        for name in _CONFIGS
        for batch in shapes.ENCODER_BATCHES
    ]


@cache
def _prepare(setup: Setup, name: str, batch: shapes.Rows) -> tuple[Contest, Any, Callable[[Array], Array]]:
    stock, folder = random_checkpoint("BertModel", setup.scratch, **_CONFIGS[name])
    stock.pooler = None
    model = wn.load(folder, device="cuda", dtype="float16")
    ids = np.random.default_rng(0).integers(stock.config.vocab_size, size=batch, dtype=np.int32)
    expected = _eager(stock, ids)
    eager = partial(_eager, stock.half())
    eager(ids)
    return Contest(tuned.bert(folder, stock.config), ids, expected), model, eager


def _eager(stock: Any, ids: Array) -> Array:
    with torch.inference_mode():
        hidden = stock(input_ids=torch.from_numpy(ids).to("cuda")).last_hidden_state
        return np.asarray(hidden.mean(1, dtype=torch.float32).cpu().numpy())


def _measure(setup: Setup, name: str, batch: shapes.Rows) -> Figures:
    contest, model, eager = _prepare(setup, name, batch)
    for _ in range(3):  # the recording, and replays on each stream
        contest.check(WARPNET, model.embed(contest.inputs))
    times = contest.race(model.embed, {"eager transformers": eager})
    return compare("ms", times, f"{1000 * contest.inputs.size / times[WARPNET]:,.0f} tokens/s")
