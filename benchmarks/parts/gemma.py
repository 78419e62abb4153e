"""Attention with heads of 256 against cuDNN, and Gemma 3 12B against what its weights and its windows need."""

from functools import cache, partial
from math import prod
from statistics import median

import warpnet as wn
from benchmarks.checkpoints import decoders
from benchmarks.harness import shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.prompts import Prompts
from benchmarks.harness.shapes import Attention, Decoder
from benchmarks.trials.decoder import COPY_BYTES_A_SECOND, check_against_forward, generate

WIDE_ATTENTION = (
    Attention(4, 4096, 8, 8, 256),
    Attention(4, 4096, 8, 8, 256, causal=True),
    Attention(1, 8192, 16, 8, 256, causal=True),
    Attention(1, 2048, 16, 4, 256, causal=True),
    Attention(8, 1024, 16, 8, 256, causal=True),
    Attention(2, 3001, 8, 4, 256, causal=True),
    Attention(32, 512, 3, 1, 256),
    Attention(64, 128, 3, 1, 256),
)
_RELEASED = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48, "vocab_size": 262208}
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "sliding_window": 1024}
GEMMA = Decoder("Gemma-3-12B", {"model_type": "gemma3_text", **_RELEASED, **_HEADS})
STEP, LONG_TOKENS = shapes.ONE_SEQUENCE, 32768
_PERIOD = 6  # the last of every six layers has no window


def cases(setup: Setup) -> list[Case]:
    """The cache is measured first, while no other prompt has left pages in it."""
    from benchmarks.parts import attention  # which needs torch

    wide = [
        Case("Attention, heads of 256", str(shape), partial(attention.measure, shape, [attention.CUDNN]), plan)
        for shape in WIDE_ATTENTION
        for plan in [partial(attention.plan, shape)]
    ]
    rows = [(f"{GEMMA.name}, cache", f"{LONG_TOKENS:,} tokens", cache_size), (f"{GEMMA.name}, a step", f"{STEP}", step)]
    prepare = partial(decoders.checkpoint, setup.checkpoints, GEMMA)
    return wide + [Case(group, name, partial(measure, setup), prepare, "decoder", 60) for group, name, measure in rows]


@cache
def _load(setup: Setup) -> tuple[wn.Model, Prompts]:
    return wn.load(decoders.checkpoint(setup.checkpoints, GEMMA), setup.device, "bfloat16"), Prompts(GEMMA.vocabulary)


def cache_size(setup: Setup) -> Figures:
    """The memory that the cache has taken once one sequence has `LONG_TOKENS` tokens."""
    (model, prompts), config = _load(setup), GEMMA.config
    run = generate(model, [prompts.one(LONG_TOKENS - 8)], 8)
    whole, each = config["num_hidden_layers"] // _PERIOD, 4 * config["num_key_value_heads"] * config["head_dim"]
    needed = each * (whole * LONG_TOKENS + (config["num_hidden_layers"] - whole) * config["sliding_window"])
    taken = model._require_generator().engine().counters().cache_bytes
    note = f"{taken / needed:.2f} times as much; first token after {run.first_token_seconds:.2f} s"
    return compare("MB", {WARPNET: taken / 1e6, "what its windows need": needed / 1e6}, note)


def step(setup: Setup) -> Figures:
    """A step of one sequence, against the time that reading the weights once takes."""
    model, prompts = _load(setup)
    runs = [generate(model, [prompts.one(STEP.prompt)], STEP.reply) for _ in range(STEP.warm_ups + STEP.calls)]
    check_against_forward(model, runs[-1].replies[0])
    seconds = median(run.step_seconds for run in runs[STEP.warm_ups :])
    least = 2 * sum(map(prod, decoders.tensor_shapes(GEMMA.config).values())) / COPY_BYTES_A_SECOND
    times = {WARPNET: 1000 * seconds, "its weights at 3 TB/s": 1000 * least}
    return compare("ms a step", times, f"{1 / seconds:,.0f} tokens/s")
