"""Runs `benchmarks.trials.decoder` in a fresh process, while this one watches GPU memory."""

import json
import math
from functools import cache
from typing import Any

from benchmarks.checkpoints import decoders
from benchmarks.harness import memory
from benchmarks.harness.cases import Setup
from benchmarks.harness.processes import run_module
from benchmarks.harness.shapes import Decoder, Workload

LIMIT_S = 90


def prepare(setup: Setup, shape: Decoder) -> None:
    """Write the checkpoint, unless another part has, and create this process's CUDA context."""
    decoders.checkpoint(setup.checkpoints, shape)
    memory.free_bytes(setup.device)


def trial(setup: Setup, shape: Decoder, workloads: tuple[Workload, ...], quantize: str = "") -> dict[str, Any]:
    """What the trial found, the size of the checkpoint, and peak GPU memory in all and up to the first reply."""
    found = _attempt(setup, shape, workloads, quantize)
    if isinstance(found, Exception):
        raise found
    return found


@cache
def _attempt(
    setup: Setup, shape: Decoder, workloads: tuple[Workload, ...], quantize: str
) -> dict[str, Any] | Exception:
    """An error is cached too, so that no later row runs the trial again."""
    folder = decoders.checkpoint(setup.checkpoints, shape)
    arguments = folder, setup.device, shape.vocabulary, json.dumps(workloads), quantize
    try:
        with memory.watch(setup.device) as use:
            found = run_module("benchmarks.trials.decoder", *arguments, variables={}, limit_s=LIMIT_S)
    except Exception as error:
        return error
    return {
        **found,
        "gpu_mb": use.peak_mb(until=found["timing_ended"]),
        "first_call_gpu_mb": use.peak_mb(until=found["workloads"][0].get("first_ended", math.inf)),
        "weights_mb": sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1e6,
    }
