"""Decoders under serving loads, against vLLM: in the same run where it is installed, and otherwise as stored."""

import importlib.util
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import warpnet as wn
from benchmarks.checkpoints import decoders, word_tokenizer
from benchmarks.harness.accuracy import WrongAnswerError
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup
from benchmarks.harness.processes import python_path
from benchmarks.harness.shapes import TINY_LLAMA, Decoder
from benchmarks.load import rows
from benchmarks.load.engine import Engine
from benchmarks.load.rows import VLLM, Row
from benchmarks.load.served_engine import ServedEngine
from benchmarks.load.vllm_engine import VllmEngine
from benchmarks.load.warpnet_engine import WarpNetEngine
from benchmarks.load.workloads import Outcome, Workload
from benchmarks.peers import reference_decoder
from benchmarks.trials import load as trials

_SERVER = "warpnet serve"

Outcomes = dict[Workload, Outcome | str]


def cases(setup: Setup) -> list[Case]:
    """A model's first row runs each engine through all its selected workloads. The other rows read the outcomes."""
    found = []
    for suite in rows.CPU_SUITES if setup.device == "cpu" else rows.GPU_SUITES:
        selected = tuple(row for row in rows.rows(suite, setup.requests) if setup.selects(row.group, row.name))
        prepare = partial(_prepare, setup, suite.shape)
        for row in selected:
            measure = partial(_measure, setup, suite.shape, selected, row)
            found.append(Case(row.group, row.name, measure, prepare, suite.shape.name, limit_s=3 * trials.LIMIT_S))
    return found


@cache
def _prepare(setup: Setup, shape: Decoder) -> tuple[Path, Path]:
    """The checkpoint, and a folder that adds a tokenizer for the server."""
    # A tiny reply reads WarpNet's and CUDA's files from the disk, so that the timed start does not.
    wn.load(decoders.checkpoint(setup.checkpoints, TINY_LLAMA), setup.device).generate([0], max_new_tokens=1)
    reference_decoder.import_transformers()
    served = decoders.with_tokenizer(
        setup.checkpoints, shape, word_tokenizer.files, setup.scratch / f"load-{shape.name}"
    )
    return decoders.checkpoint(setup.checkpoints, shape), served


def _races_vllm(setup: Setup) -> bool:
    if setup.skip_vllm:
        return False
    return bool(setup.vllm_path or (setup.device == "cuda" and importlib.util.find_spec("vllm")))


@cache
def _outcomes(setup: Setup, shape: Decoder, selected: tuple[Row, ...]) -> dict[str, Outcomes]:
    """The engines run one after another, each alone on the GPU."""
    plain, with_tokenizer = _prepare(setup, shape)
    found = {}

    def run(
        name: str,
        engine: Callable[[Path, str], Engine],
        folder: Path,
        its_rows: list[Row],
        variables: Mapping[str, str],
    ) -> None:
        if its_rows:
            label = f"{name}, {shape.name}"
            trial = trials.Trial(label, engine, folder, setup.device, shape.vocabulary, rows.workloads_of(its_rows))
            found[name] = trials.run(trial, variables)

    run(WARPNET, WarpNetEngine, plain, [row for row in selected if not row.served], {})
    run(_SERVER, ServedEngine, with_tokenizer, [row for row in selected if row.served], {})
    if _races_vllm(setup):
        variables = {"PYTHONPATH": python_path(setup.vllm_path)} if setup.vllm_path else {}
        run(VLLM, VllmEngine, plain, list(selected), variables)
    return found


@cache
def _reference(setup: Setup, shape: Decoder) -> Any:
    return reference_decoder.build(shape, setup.device)


@cache
def _checked(setup: Setup, shape: Decoder, selected: tuple[Row, ...], engine: str, work: Workload) -> Outcome | str:
    outcome = _outcomes(setup, shape, selected)[engine][work]
    if isinstance(outcome, str):
        return f"{engine}: {outcome}"
    try:
        for prompt, reply in outcome.samples:
            reference_decoder.check_replies(engine, _reference(setup, shape), [prompt + reply], len(prompt))
    except WrongAnswerError as error:
        return str(error)
    return outcome


def _measure(setup: Setup, shape: Decoder, selected: tuple[Row, ...], row: Row) -> Figures:
    ours = _checked(setup, shape, selected, _SERVER if row.served else WARPNET, row.workload)
    theirs = _checked(setup, shape, selected, VLLM, row.workload) if _races_vllm(setup) else None
    return rows.figures(row, ours, theirs)
