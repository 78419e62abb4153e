"""WarpNet's side of the decoder parts. As a program, it times one model in a process that holds nothing else.

python -m benchmarks.trials.generating FOLDER DEVICE VOCABULARY WORKLOADS_AS_JSON [int8 | int4]
"""

import json
import sys
import time
import traceback
from statistics import median
from typing import Any, NamedTuple

import numpy as np

import warpnet as wn
from benchmarks.harness.shapes import Workload
from benchmarks.trials.cpu_trial import peak_mb


class Run(NamedTuple):
    """One call. The times are those of the sequence that started last, which has all the others beside it."""

    sequences: list[list[int]]
    first_token_seconds: float
    step_seconds: float
    call_seconds: float
    ended: float  # by `time.monotonic`, which is the same in every process


def generate(model: Any, prompts: list[list[int]], new_tokens: int) -> Run:
    """Continue prompts that the model has not seen, greedily."""
    options = {"max_new_tokens": new_tokens, "temperature": 0}
    before = time.perf_counter()
    replies = model.generate_batch(prompts, **options) if len(prompts) > 1 else [model.generate(prompts[0], **options)]
    seconds = time.perf_counter() - before
    if any(reply.reused_tokens or len(reply.token_ids) != new_tokens for reply in replies):
        raise RuntimeError("a reply ended early or found its prompt in the cache, so its time would flatter it")
    last = replies[-1]
    step = (last.seconds - last.first_token_seconds) / max(new_tokens - 1, 1)
    return Run(
        [reply.prompt_ids + reply.token_ids for reply in replies],
        last.first_token_seconds,
        step,
        seconds,
        time.monotonic(),
    )


def _measure(model: Any, vocabulary: int, work: Workload, random: np.random.Generator) -> dict[str, Any]:
    prompts = random.integers(vocabulary, size=(work.warm_ups + work.calls, work.sequences, work.prompt)).tolist()
    try:
        runs = [generate(model, batch, work.reply) for batch in prompts]
    except Exception as error:
        traceback.print_exc(limit=-3)
        return {"error": f"{type(error).__name__}: {error}"[:300]}
    first_ended, runs = runs[0].ended, runs[work.warm_ups :]
    times = {field: median(getattr(run, field) for run in runs) for field in Run._fields[1:-1]}
    checked = runs if work.reply == 1 else runs[-1:]  # one token alone would prove little
    return {
        **times,
        "first_ended": first_ended,
        "sequences": [sequence for run in checked for sequence in run.sequences],
    }


def _shortfalls(model: Any, sequence: list[int], prompt: int) -> list[float]:
    """How many deviations each token of a reply is below the best of `forward`, which runs other kernels."""
    logits = model.forward(sequence[:-1]).numpy()[prompt - 1 :]
    return ((logits.max(1) - logits[np.arange(len(logits)), sequence[prompt:]]) / logits.std(1)).tolist()


def main(folder: str, device: str, vocabulary: str, workloads: str, quantize: str = "") -> None:
    """Print the figures, and the sequences that are to be checked, as JSON."""
    began = time.perf_counter()
    wn.tensor([0.0], device=device).numpy()
    started = time.perf_counter()
    model = wn.load(folder, device=device, dtype="bfloat16", quantize=quantize or None)
    found: dict[str, Any] = {"start_seconds": started - began, "load_seconds": time.perf_counter() - started}
    found["load_peak_mb"], random = peak_mb(), np.random.default_rng(0)
    found["workloads"] = [_measure(model, int(vocabulary), Workload(*work), random) for work in json.loads(workloads)]
    if quantize:
        for work, result in zip(json.loads(workloads), found["workloads"], strict=True):
            if "error" not in result and Workload(*work).reply > 1:
                result["own_shortfalls"] = _shortfalls(model, result["sequences"][-1], Workload(*work).prompt)
    cache_bytes = model._require_generator().counters().cache_bytes
    print(json.dumps({**found, "peak_mb": peak_mb(), "cache_mb": cache_bytes / 1e6}))


if __name__ == "__main__":
    main(*sys.argv[1:])
