"""Mixtures of experts through `generate`, with random weights and even routing, against vLLM's stored figures.

Before a row is timed, one layer's experts are held to their NumPy definition at that row's number of tokens. The timed
replies must also be greedy under the same model's `forward`.
"""

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import warpnet as wn
from benchmarks.harness import accuracy
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.prompts import Prompts
from benchmarks.load.warpnet_engine import WarpNetEngine
from benchmarks.load.workloads import Batch, DecodeStep
from benchmarks.peers import vllm_stored
from tuning.random_mixtures import CONFIGS, MixtureSource
from warpnet.backends import get_backend
from warpnet.checkpoint import Config
from warpnet.core.operands import Norm, Quantized, Sequences
from warpnet.core.ops.experts import Router
from warpnet.core.tensor import Tensor
from warpnet.models.builder import Builder
from warpnet.models.layers import Forward
from warpnet.models.layers.experts import Mixture
from warpnet.models.registry import build_network
from warpnet.tasks.loading import Loaded

_PROMPT = Batch(1, 2048, 1, least_calls=3)
WORKLOADS: Mapping[tuple[str, str], tuple[DecodeStep | Batch, ...]] = {
    ("Qwen3-30B-A3B", "bfloat16"): (*map(DecodeStep, (1, 8, 64)), Batch(256, 128, 128, least_calls=2), _PROMPT),
    ("Qwen3-30B-A3B", "int4"): (DecodeStep(1), DecodeStep(8), _PROMPT),
    ("gpt-oss-20b", "mxfp4"): (DecodeStep(1), DecodeStep(8), _PROMPT),
}
_CHECKED_ROWS = 3
_LONGEST_CHECKED_PROMPT = 256  # `forward` gives the logits after every token


class _Subject(NamedTuple):
    model: wn.Model
    engine: WarpNetEngine
    prompts: Prompts
    layers: tuple[Mixture, Mixture]
    """The first layer's mixture, and its copy on the CPU."""


def cases(setup: Setup) -> list[Case]:
    """Each model has a process of its own, since the largest fills the card."""
    return [
        Case(
            f"Experts, {name} in {form}",
            _case(work)[1],
            partial(_measure, setup, name, form, work),
            tuple,
            name + form,
            60,
        )
        for (name, form), workloads in WORKLOADS.items()
        for work in workloads
    ]


def _case(work: DecodeStep | Batch) -> tuple[str, str]:
    """The kind of row and its name, as `vllm_stored` has them."""
    if isinstance(work, DecodeStep):
        return "step", str(work)
    return ("throughput", str(work)) if work.reply > 1 else ("prefill", f"first token of {work.prompt:,}")


@cache
def _load(scratch: Path, name: str, form: str) -> _Subject:
    """As `wn.load` gives it, but for where the weights come from."""
    folder, config = scratch / f"{name}-{form}", CONFIGS[name]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({**config, "dtype": "bfloat16"}))
    source = MixtureSource(get_backend("cuda"), form)
    network = build_network(Builder(Config(dict(config), name), source, "bfloat16"))
    mixture = network.blocks[0].mlp
    with mock.patch("warpnet.tasks.model.load_network", return_value=Loaded(network)):
        model, engine = wn.load(folder, "cuda"), WarpNetEngine(folder, "cuda")
    return _Subject(model, engine, Prompts(config["vocab_size"]), (mixture, _on_cpu(mixture)))


def _on_cpu(layer: Any) -> Any:
    if isinstance(layer, Tensor):
        return get_backend("cpu").upload(layer.numpy())
    if isinstance(layer, Mixture | Router | Quantized):
        return replace(layer, **{name: _on_cpu(value) for name, value in vars(layer).items()})
    return layer


def _check_layer(subject: _Subject, rows: int) -> None:
    x = np.random.default_rng(rows).standard_normal((rows, subject.layers[0].up.shape[1]), np.float32)
    kept = np.linspace(0, rows - 1, min(rows, _CHECKED_ROWS), dtype=int)
    run = {"forward": Forward(Sequences(1)), "pre_norm": Norm("rms", 1e-6)}
    with wn.use_kernels("numpy"):
        wanted = subject.layers[1](wn.tensor(x[kept]), **run).numpy()
    found = subject.layers[0](wn.tensor(x, device="cuda"), **run).numpy()[kept]
    accuracy.check("a layer of experts", found, wanted, accuracy.BFLOAT16)


def _measure(setup: Setup, name: str, form: str, work: DecodeStep | Batch) -> Figures:
    subject, (kind, case) = _load(setup.scratch, name, form), _case(work)
    _check_layer(subject, work.prompt if kind == "prefill" else work.sequences)
    outcome = work.run(subject.engine, subject.prompts)
    prompt, reply = outcome.samples[-1]
    if len(prompt) <= _LONGEST_CHECKED_PROMPT:
        accuracy.check_greedy(name, accuracy.forward_shortfalls(subject.model, prompt, reply))
    (seconds,), stored = outcome.seconds.values(), vllm_stored.FIGURES.get(name, {}).get(kind, {}).get(case)
    tokens = work.sequences * (1 if kind == "step" else work.reply)
    times = {WARPNET: 1000 * seconds}
    if stored and form == "bfloat16":
        times[vllm_stored.NAME] = 1000 * tokens / stored if kind == "throughput" else stored
    return compare("ms", times, "" if kind == "prefill" else f"{tokens / seconds:,.0f} output tokens/s")
