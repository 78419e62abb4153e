"""The largest decoder in int8 and int4 through `generate`, against WarpNet's own bfloat16."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import accuracy, shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.shapes import Workload
from benchmarks.peers import stock_decoder
from benchmarks.trials import decoder_trials

_PLAIN = "bfloat16"
# A deep network of random weights amplifies every error: in NumPy too, int4 leaves its tokens over half as far below
# the best as tokens picked at random, which are 4.4 deviations below. So these limits catch only a broken model, and
# replies are also held closely to the quantised model's own `forward`. `benchmarks.faithfulness` measures quality.
_MEAN_SHORTFALL = {"int8": 0.25, "int4": 3.3}


def cases(setup: Setup) -> list[Case]:
    """Each format is loaded and timed in a fresh process."""
    shape = shapes.DECODERS[-1]
    prepare, limit_s = partial(decoder_trials.prepare, setup, shape), 2 * decoder_trials.LIMIT_S
    rows = {f"{work}": partial(_speed, work=work) for work in shapes.QUANTIZED_WORKLOADS}
    rows |= {"loading": _loading, "peak GPU memory": _memory}
    return [
        Case(f"Quantised {shape.name}, {row}", name, partial(measure, setup, name), prepare, limit_s=limit_s)
        for row, measure in rows.items()
        for name in _MEAN_SHORTFALL
    ]


def _trial(setup: Setup, name: str = "") -> dict[str, Any]:
    return decoder_trials.trial(setup, shapes.DECODERS[-1], shapes.QUANTIZED_WORKLOADS, name)


def _speed(setup: Setup, name: str, work: Workload) -> Figures:
    ours, plain = (_trial(setup, kind)["workloads"][shapes.QUANTIZED_WORKLOADS.index(work)] for kind in (name, ""))
    if error := ours.get("error") or plain.get("error"):
        return Figures(error=error)
    stock = decoder_trials.stock(setup, shapes.DECODERS[-1])
    if not (mean := stock_decoder.shortfalls(stock, ours["sequences"], work.prompt).mean()) <= _MEAN_SHORTFALL[name]:
        raise accuracy.WrongAnswerError(f"{name}'s tokens are {mean:.2f} deviations below the best, on average")
    if work.reply == 1:
        return compare("ms", {WARPNET: 1000 * ours["first_token_seconds"], _PLAIN: 1000 * plain["first_token_seconds"]})
    accuracy.check_greedy(name, np.array(ours["own_shortfalls"]))
    times = {WARPNET: 1000 * ours["step_seconds"], _PLAIN: 1000 * plain["step_seconds"]}
    return compare("ms a step", times, f"{work.sequences / ours['step_seconds']:,.0f} tokens/s")


def _loading(setup: Setup, name: str) -> Figures:
    return compare("s", {WARPNET: _trial(setup, name)["load_seconds"], _PLAIN: _trial(setup)["load_seconds"]})


def _memory(setup: Setup, name: str) -> Figures:
    ours, plain = _trial(setup, name), _trial(setup)
    note = f"loading and one prompt of 2,048 tokens; {ours['gpu_mb']:,.0f} once all these rows' prompts are cached"
    return compare("MB", {WARPNET: ours["first_call_gpu_mb"], _PLAIN: plain["first_call_gpu_mb"]}, note)
