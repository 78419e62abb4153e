"""WarpNet's side of the decoder parts. As a program, it times one model in a process that holds nothing else.

python -m benchmarks.trials.decoder CHECKPOINT DEVICE VOCABULARY WORKLOADS_AS_JSON [int8 | int4]
"""

import json
import sys
import time
import traceback
from statistics import median
from typing import Any, NamedTuple

import numpy as np

import warpnet as wn
from benchmarks.harness import accuracy
from benchmarks.harness.cases import WARPNET
from benchmarks.harness.memory import peak_host_mb
from benchmarks.harness.prompts import Prompts
from benchmarks.harness.shapes import Workload

COPY_BYTES_A_SECOND = 3e12  # what an H100 reaches when it only copies


class Run(NamedTuple):
    """One call. The first two times are those of the sequence that started last, which runs beside all the others."""

    replies: list[wn.Generation]
    first_token_seconds: float
    step_seconds: float
    call_seconds: float
    ended: float  # by `time.monotonic`, which is the same in every process

    @property
    def sequences(self) -> list[list[int]]:
        """Each prompt with its reply."""
        return [reply.prompt_ids + reply.token_ids for reply in self.replies]


def generate(model: wn.Model, prompts: list[list[int]], new_tokens: int, **options: Any) -> Run:
    """Continue prompts that the model has not seen, greedily."""
    before = time.perf_counter()
    replies = model.generate_batch(prompts, max_new_tokens=new_tokens, temperature=0, **options)
    seconds = time.perf_counter() - before
    if any(reply.reused_tokens or len(reply.token_ids) != new_tokens for reply in replies):
        raise RuntimeError("a reply ended early or found its prompt in the cache, so its time would be too short")
    last = replies[-1]
    step = (last.seconds - last.first_token_seconds) / max(new_tokens - 1, 1)
    return Run(replies, last.first_token_seconds, step, seconds, time.monotonic())


def _measure(model: wn.Model, work: Workload, prompts: Prompts) -> dict[str, Any]:
    batches = [prompts.batch(work.sequences, work.prompt) for _ in range(work.warm_ups + work.calls)]
    try:
        runs = [generate(model, batch, work.reply) for batch in batches]
    except Exception as error:
        traceback.print_exc(limit=-3)
        return {"error": f"{type(error).__name__}: {error}"[:300]}
    timed = runs[work.warm_ups :]
    checked = timed if work.reply == 1 else timed[-1:]  # one token alone would prove little
    return {
        "first_token_seconds": median(run.first_token_seconds for run in timed),
        "step_seconds": median(run.step_seconds for run in timed),
        "call_seconds": median(run.call_seconds for run in timed),
        "first_ended": runs[0].ended,
        "sequences": [sequence for run in checked for sequence in run.sequences],
    }


def _forward_shortfalls(model: wn.Model, work: Workload, sequences: list[list[int]]) -> list[float]:
    """Of the first and the last sequence. A long prompt's logits take a gigabyte, so only one of those is checked."""
    checked = sequences[-1:] if work.sequences == 1 else [sequences[0], sequences[-1]]
    found = [accuracy.forward_shortfalls(model, ids[: work.prompt], ids[work.prompt :]) for ids in checked]
    return [float(shortfall) for shortfalls in found for shortfall in shortfalls]


def main(folder: str, device: str, vocabulary: str, workloads_json: str, quantize: str = "") -> None:
    """Print the figures, and the sequences that are to be checked, as JSON."""
    began = time.perf_counter()
    wn.tensor([0.0], device=device).numpy()
    started = time.perf_counter()
    model = wn.load(
        folder, device=device, dtype=None if folder.endswith(".gguf") else "bfloat16", quantize=quantize or None
    )
    found: dict[str, Any] = {"start_seconds": started - began, "load_seconds": time.perf_counter() - started}
    found["load_peak_mb"] = peak_host_mb()
    prompts = Prompts(int(vocabulary))
    workloads = [Workload(*work) for work in json.loads(workloads_json)]
    found["workloads"] = [_measure(model, work, prompts) for work in workloads]
    found |= {"peak_mb": peak_host_mb(), "timing_ended": time.monotonic()}
    for work, result in zip(workloads, found["workloads"], strict=True):
        if model.quantize and "error" not in result:
            result["forward_shortfalls"] = _forward_shortfalls(model, work, result["sequences"])
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])


def check_against_forward(model: wn.Model, reply: wn.Generation) -> None:
    """The reply must be greedy under `forward`, which has no state, no chunks of a prompt and no step kernel."""
    ids = reply.prompt_ids + reply.token_ids[:-1]
    logits = model.forward(ids).rows(len(reply.prompt_ids) - 1, len(ids)).numpy()
    chosen = logits[np.arange(len(logits)), reply.token_ids]
    accuracy.check_greedy(WARPNET, (logits.max(1) - chosen) / logits.std(1))
