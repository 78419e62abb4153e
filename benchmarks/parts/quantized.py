"""The largest decoder in int8 and int4 through `generate`, against WarpNet's own bfloat16.

Thirty-two random blocks amplify int4's rounding until its tokens have little to do with the unquantised model's, so
that comparison cannot tell a right kernel from a wrong one. Two sharper checks take its place:

- The logits of a single block of the same widths stay near the unquantised ones. This tests the quantiser, and the
  kernels that unpack whole matrices for `forward` and for long prompts.
- The timed replies are greedy under the same model's `forward`. This tests the decode kernels.
"""

from functools import cache, partial
from typing import Any

import numpy as np

import warpnet as wn
from benchmarks.checkpoints import decoders
from benchmarks.harness import accuracy, shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.prompts import Prompts
from benchmarks.harness.shapes import Decoder, Workload
from benchmarks.trials import decoder_launcher

_PLAIN = "bfloat16"
# The relative error of one block's logits. NumPy's definitions give 0.044 and 0.31 at the 8B model's widths.
ONE_BLOCK_ERROR = {"int8": 0.06, "int4": 0.38}
_BLOCK_VOCABULARY = 4096
_BLOCK_TOKENS = 256


def cases(setup: Setup) -> list[Case]:
    """Each format is loaded and timed in a fresh process."""
    shape = shapes.DECODERS[-1]
    rows = {f"{work}": partial(_speed, work=work) for work in shapes.QUANTIZED_WORKLOADS}
    rows |= {"loading": _loading, "peak GPU memory": _memory}
    return [
        Case(
            f"Quantised {shape.name}, {row}",
            form,
            partial(measure, setup, form),
            partial(_prepare, setup, form),
            limit_s=2 * decoder_launcher.LIMIT_S,
        )
        for row, measure in rows.items()
        for form in ONE_BLOCK_ERROR
    ]


def one_block(shape: Decoder) -> Decoder:
    """A model with one block of this shape, and a small vocabulary."""
    vocabulary = min(shape.vocabulary, _BLOCK_VOCABULARY)
    return Decoder(f"{shape.name}-block", {**shape.config, "num_hidden_layers": 1, "vocab_size": vocabulary})


def check_block(form: str, quantised: wn.Model, plain: wn.Model, vocabulary: int) -> None:
    """Raise unless the quantised model's logits are as near the plain one's as this format's rounding allows."""
    prompt = Prompts(vocabulary).one(_BLOCK_TOKENS)
    found, expected = (model.forward(prompt).numpy() for model in (quantised, plain))
    error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    if not error <= ONE_BLOCK_ERROR[form]:
        allowed = ONE_BLOCK_ERROR[form]
        raise accuracy.WrongAnswerError(f"one block in {form} is off by {error:.3g}, and {allowed} is allowed")


@cache
def _prepare(setup: Setup, form: str) -> None:
    block = one_block(shapes.DECODERS[-1])
    load = partial(wn.load, decoders.checkpoint(setup.checkpoints, block), setup.device, "bfloat16")
    check_block(form, load(quantize=form), load(), block.vocabulary)
    decoder_launcher.prepare(setup, shapes.DECODERS[-1])


def _trial(setup: Setup, form: str = "") -> dict[str, Any]:
    return decoder_launcher.trial(setup, shapes.DECODERS[-1], shapes.QUANTIZED_WORKLOADS, form)


def _speed(setup: Setup, form: str, work: Workload) -> Figures:
    index = shapes.QUANTIZED_WORKLOADS.index(work)
    ours = _trial(setup, form)["workloads"][index]
    plain = _trial(setup)["workloads"][index]
    if error := ours.get("error") or plain.get("error"):
        return Figures(error=error)
    accuracy.check_greedy(form, np.array(ours["forward_shortfalls"]))
    if work.reply == 1:
        return compare("ms", {WARPNET: 1000 * ours["first_token_seconds"], _PLAIN: 1000 * plain["first_token_seconds"]})
    times = {WARPNET: 1000 * ours["step_seconds"], _PLAIN: 1000 * plain["step_seconds"]}
    return compare("ms a step", times, f"{work.sequences / ours['step_seconds']:,.0f} tokens/s")


def _loading(setup: Setup, form: str) -> Figures:
    return compare("s", {WARPNET: _trial(setup, form)["load_seconds"], _PLAIN: _trial(setup)["load_seconds"]})


def _memory(setup: Setup, form: str) -> Figures:
    ours, plain = _trial(setup, form), _trial(setup)
    note = f"loading and one prompt of 2,048 tokens; {ours['gpu_mb']:,.0f} once all these rows' prompts are cached"
    return compare("MB", {WARPNET: ours["first_call_gpu_mb"], _PLAIN: plain["first_call_gpu_mb"]}, note)
