"""The largest decoder in FP8 against vLLM's stored FP8 figures, and BERT-large in FP8 against WarpNet's float16.

Thirty-two random blocks amplify FP8's rounding until no token can be predicted. So the answers that are checked are
those of a single block of the same widths, under the same workloads and so on the same kernels.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import numpy as np

import warpnet as wn
from benchmarks.checkpoints import decoders
from benchmarks.checkpoints.encoders import random_checkpoint
from benchmarks.harness import accuracy, host_timing, shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.prompts import Prompts
from benchmarks.load.warpnet_engine import WarpNetEngine
from benchmarks.load.workloads import Batch, DecodeStep
from benchmarks.parts.quantized import one_block
from benchmarks.peers import vllm_stored

SHAPE = shapes.LLAMA_8B
# Each row's workload and `cache_dtype`.
ROWS: dict[str, tuple[Batch | DecodeStep, str | None]] = {
    **{f"step, {step}": (step, None) for step in map(DecodeStep, (1, 8, 32, 64))},
    **{f"{batch}": (batch, None) for batch in (Batch(256, 128, 128), Batch(96, 1000, 300))},
    "first token of 2,048": (Batch(1, 2048, 1, least_calls=3), None),
    "96 x 1000/300, FP8 cache": (Batch(96, 1000, 300), "fp8"),
}
BERT_LARGE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
_ENCODER_BATCH = shapes.Rows(32, 512)
# Both sides reach the power limit, so in short turns each starts at the clocks that the other has left.
_ENCODER_LOADS = {"in short turns": host_timing.host_times, "sustained": host_timing.sustained_times}
# In standard deviations of a row of logits. FP8 moves one block's by about 0.2, and a random token is 3.6 short.
_SHORTFALL = 1.5
_ENCODER_ERROR = 0.2  # of a vector, after 24 random blocks


def cases(setup: Setup) -> list[Case]:
    """The decoder's rows share a process for each kind of cache."""
    found = [
        Case(f"FP8, {SHAPE.name}", row, partial(_decoder, setup, row), partial(_checkpoints, setup), str(kind), 40)
        for row, (_, kind) in ROWS.items()
    ]
    for load, timer in _ENCODER_LOADS.items():
        row, measure = f"BERT-large, {_ENCODER_BATCH}, {load}", partial(_encoder, setup, timer)
        found.append(Case("FP8 encoder", row, measure, partial(_encoders, setup), "encoder"))
    return found


def _checkpoints(setup: Setup) -> list[Path]:
    return [decoders.checkpoint(setup.checkpoints, shape) for shape in (SHAPE, one_block(SHAPE))]


@cache
def _engines(setup: Setup, cache_dtype: str | None) -> tuple[WarpNetEngine, WarpNetEngine, wn.Model]:
    """The whole model and its single block in FP8, and that block in bfloat16."""
    whole, block = _checkpoints(setup)
    engine = partial(WarpNetEngine, device=setup.device, quantize="fp8", cache_dtype=cache_dtype)
    return engine(whole), engine(block), wn.load(block, setup.device)


@cache
def _prompts(vocabulary: int) -> Prompts:
    return Prompts(vocabulary)


def _decoder(setup: Setup, row: str) -> Figures:
    work, cache_dtype = ROWS[row]
    whole, block, plain = _engines(setup, cache_dtype)
    brief = Batch(work.sequences, work.context, 8) if isinstance(work, DecodeStep) else work
    for prompt, reply in brief.run(block, _prompts(one_block(SHAPE).vocabulary)).samples:
        accuracy.check_greedy(WARPNET, accuracy.forward_shortfalls(plain, prompt, reply), _SHORTFALL)
    [seconds] = work.run(whole, _prompts(SHAPE.vocabulary)).seconds.values()
    theirs = vllm_stored.FP8_FIGURES[str(work)]
    if isinstance(work, DecodeStep) or work.reply == 1:
        return compare("ms", {WARPNET: 1000 * seconds, vllm_stored.FP8_NAME: theirs})
    tokens = work.sequences * work.reply
    note = f"{tokens / seconds:,.0f} against {theirs:,} output tokens/s"
    return compare("s", {WARPNET: seconds, vllm_stored.FP8_NAME: tokens / theirs}, note)


@cache
def _encoders(setup: Setup) -> dict[str, wn.Model]:
    _, folder = random_checkpoint("BertModel", setup.scratch, **BERT_LARGE)
    forms = {WARPNET: "fp8", "float16": None}
    return {name: wn.load(folder, setup.device, "float16", form) for name, form in forms.items()}


def _encoder(setup: Setup, timer: Callable[[host_timing.Functions], dict[str, float]]) -> Figures:
    ids = np.random.default_rng(0).integers(30000, size=_ENCODER_BATCH, dtype=np.int32)
    calls = {name: partial(model.embed, ids) for name, model in _encoders(setup).items()}
    accuracy.check(WARPNET, calls[WARPNET](), calls["float16"](), _ENCODER_ERROR)
    times = timer(calls)
    return compare("ms", times, f"{1000 * ids.size / times[WARPNET]:,.0f} tokens/s")
