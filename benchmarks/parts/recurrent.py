"""Qwen3.5-9B through `generate`: a step against the limit of memory, and first tokens against WarpNet's own Llama."""

from functools import cache, partial
from statistics import median

import numpy as np

import warpnet as wn
from benchmarks.checkpoints import decoders
from benchmarks.harness import shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.prompts import Prompts
from benchmarks.harness.shapes import Decoder, Workload
from benchmarks.trials.decoder import COPY_BYTES_A_SECOND, Run, check_against_forward, generate

_RELEASED = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32, "vocab_size": 248320}
_HEADS = {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256}
_DELTA_HEADS = {"linear_num_key_heads": 16, "linear_num_value_heads": 32}
QWEN = Decoder("Qwen3.5-9B", {"model_type": "qwen3_5_text", **_RELEASED, **_HEADS, **_DELTA_HEADS})
PEER = shapes.LLAMA_8B
STEPS = (shapes.ONE_SEQUENCE, Workload(64, 128, 32, warm_ups=1, calls=2))
FIRST_TOKENS = (Workload(1, 2048, 1, warm_ups=3, calls=9), Workload(1, 16384, 1, warm_ups=1, calls=3))
_MOST_CHECKED = 8192  # tokens of a prompt, whose logits take 8 GB


def cases(setup: Setup) -> list[Case]:
    """Both models stay loaded in one process."""
    rows = [(f"{QWEN.name}, a step", _step, STEPS), (f"{QWEN.name}, first token", _first_token, FIRST_TOKENS)]
    return [
        Case(group, f"{work}", partial(measure, setup, work), partial(_prepare, setup), limit_s=60)
        for group, measure, workloads in rows
        for work in workloads
    ]


def _prepare(setup: Setup) -> None:
    for each in QWEN, PEER:
        decoders.checkpoint(setup.checkpoints, each)


@cache
def _load(setup: Setup) -> dict[Decoder, tuple[wn.Model, Prompts]]:
    load = partial(wn.load, device=setup.device, dtype="bfloat16")
    return {
        each: (load(decoders.checkpoint(setup.checkpoints, each)), Prompts(each.vocabulary)) for each in (QWEN, PEER)
    }


def _runs(setup: Setup, work: Workload) -> tuple[list[Run], list[Run]]:
    """Qwen's and the peer's, which take turns so that both meet the same clocks."""
    models = _load(setup).values()
    turns = [
        [generate(model, prompts.batch(work.sequences, work.prompt), work.reply) for model, prompts in models]
        for _ in range(work.warm_ups + work.calls)
    ][work.warm_ups :]
    return [turn[0] for turn in turns], [turn[1] for turn in turns]


def _step(setup: Setup, work: Workload) -> Figures:
    ours, theirs = _runs(setup, work)
    check_against_forward(_load(setup)[QWEN][0], ours[-1].replies[-1])
    seconds, peer = (median(run.step_seconds for run in runs) for runs in (ours, theirs))
    note = f"{work.sequences / seconds:,.0f} tokens/s"
    if work.sequences == 1:
        sizes = decoders.tensor_shapes(QWEN.config)
        read = 2 * sum(np.prod(shape) for name, shape in sizes.items() if "embed_tokens" not in name)
        note += f"; {read / COPY_BYTES_A_SECOND / seconds:.0%} of the limit that its weights set at 3 TB/s"
    return compare("ms a step", {WARPNET: 1000 * seconds, PEER.name: 1000 * peer}, note)


def _first_token(setup: Setup, work: Workload) -> Figures:
    model, prompts = _load(setup)[QWEN]
    check_against_forward(model, generate(model, [prompts.one(min(work.prompt, _MOST_CHECKED))], 8).replies[0])
    ours, theirs = (median(run.first_token_seconds for run in runs) for runs in _runs(setup, work))
    return compare("ms", {WARPNET: 1000 * ours, PEER.name: 1000 * theirs})
