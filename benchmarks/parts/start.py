"""Process start to first vector on the GPU with the real all-MiniLM-L6-v2, against sentence-transformers."""

import time
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import accuracy, corpus
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.processes import OFFLINE, run_module

_PEER = "sentence-transformers"
_ROUNDS = 2


def cases(setup: Setup) -> list[Case]:
    """One row: each library's best time, after a process that has read its files and cached its bytecode."""
    measure, prepare = partial(_figures, setup.device), partial(_prepare, setup.device)
    return [Case("Process start to first vector", "all-MiniLM-L6-v2", measure, prepare, limit_s=120)]


def _prepare(device: str) -> None:
    for library in (_PEER, WARPNET):
        run_module(
            "benchmarks.trials.first_vector",
            *(library, corpus.MODEL, device),
            variables={"PYTHONDONTWRITEBYTECODE": ""},
            limit_s=170,
        )


def _trial(library: str, device: str) -> tuple[dict[str, float], Any]:
    """The seconds that each stage took, and the vector."""
    began = time.monotonic()
    found = run_module("benchmarks.trials.first_vector", library, corpus.MODEL, device, variables=OFFLINE, limit_s=90)
    stages = np.diff([began, *found["ends"].values()]).tolist()
    return dict(zip(found["ends"], stages, strict=True)), np.array(found["vector"], np.float32)


def _figures(device: str) -> Figures:
    trials: dict[str, list[dict[str, float]]] = {WARPNET: [], _PEER: []}
    for _ in range(_ROUNDS):
        vectors = {}
        for library, its_trials in trials.items():
            stages, vectors[library] = _trial(library, device)
            its_trials.append(stages)
        accuracy.check(WARPNET, vectors[WARPNET], vectors[_PEER], accuracy.FLOAT16_MODEL)
    best = {library: min(found, key=lambda stages: sum(stages.values())) for library, found in trials.items()}
    note = ", ".join(f"{stage} {seconds:.2f} s" for stage, seconds in best[WARPNET].items())
    return compare("s", {library: sum(stages.values()) for library, stages in best.items()}, note)
