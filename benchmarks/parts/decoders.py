"""Greedy decoding of one sequence through `generate`, against tuned PyTorch."""

import math
import sys
import time
from functools import cache, partial
from statistics import median
from typing import Any

import warpnet as wn
from benchmarks.checkpoints import decoders
from benchmarks.harness import shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.processes import until
from benchmarks.harness.prompts import Prompts
from benchmarks.harness.shapes import Decoder
from benchmarks.peers import reference_decoder
from benchmarks.peers.encoder_comparison import TUNED, or_none
from benchmarks.peers.tuned_decoder import TunedDecoder
from benchmarks.trials.decoder import generate

_WORK = shapes.ONE_SEQUENCE
_GRACE_S = 4  # compiling the peer stops this long before the deadline, at which WarpNet's figure would be lost too


def cases(setup: Setup) -> list[Case]:
    """Each model in a process of its own."""
    return [
        Case(
            "Decoders at batch 1",
            shape.name,
            partial(_measure, setup, shape),
            partial(_prepare, setup, shape),
            process=shape.name,
            limit_s=60,
        )
        for shape in shapes.DECODERS
    ]


@cache
def _prepare(setup: Setup, shape: Decoder) -> tuple[Any, Any, TunedDecoder | None]:
    reference = reference_decoder.build(shape, setup.device)
    model = wn.load(decoders.checkpoint(setup.checkpoints, shape), device=setup.device, dtype="bfloat16")
    return reference, model, None if setup.skip_tuned_decoders else or_none(partial(_tune, setup, shape, reference))


def _tune(setup: Setup, shape: Decoder, reference: Any) -> TunedDecoder:
    before = time.monotonic()
    with until(setup.prepare_deadline - _GRACE_S):
        peer = TunedDecoder(reference, _WORK.prompt + _WORK.reply, setup.scratch / "tuning.lock")
    print(f"Compiled {TUNED} for {shape.name} in {time.monotonic() - before:.0f} s", file=sys.stderr, flush=True)
    return peer


def _checked(peer: TunedDecoder, reference: Any, prompt: list[int]) -> TunedDecoder:
    peer.capture()
    reference_decoder.check_replies(TUNED, reference, [peer.generate(prompt)[0]], _WORK.prompt)
    return peer


def _measure(setup: Setup, shape: Decoder) -> Figures:
    reference, model, peer = _prepare(setup, shape)
    prompts = Prompts(shape.vocabulary).batch(_WORK.warm_ups + _WORK.calls, _WORK.prompt)
    warm = [generate(model, [prompt], _WORK.reply).sequences[0] for prompt in prompts[: _WORK.warm_ups]]
    reference_decoder.check_replies(WARPNET, reference, warm, _WORK.prompt)
    peer = peer and or_none(partial(_checked, peer, reference, prompts[0]))
    samples: dict[str, list[float]] = {WARPNET: []} if setup.skip_tuned_decoders else {WARPNET: [], TUNED: []}
    for prompt in prompts[_WORK.warm_ups :]:
        samples[WARPNET].append(generate(model, [prompt], _WORK.reply).step_seconds)
        if peer:
            samples[TUNED].append(peer.generate(prompt)[1])
    times = {name: 1e6 * median(found) if found else math.nan for name, found in samples.items()}
    rates = " against ".join(f"{1e6 / times[name]:,.0f}" for name, found in samples.items() if found)
    return compare("µs a token", times, f"{rates} tokens/s")
