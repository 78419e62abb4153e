"""Runs `benchmarks.trials.decoder` in a fresh process, while this one watches GPU memory."""

import json
import math
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.checkpoints import decoders, gguf_files
from benchmarks.harness import memory
from benchmarks.harness.cases import Setup
from benchmarks.harness.processes import run_module
from benchmarks.harness.shapes import Decoder, Workload

LIMIT_S = 90


def prepare(setup: Setup, shape: Decoder, quantize: str = "") -> None:
    """Write the checkpoint, unless another part has, and create this process's CUDA context."""
    _checkpoint(setup, shape, quantize)
    memory.free_bytes(setup.device)


def _checkpoint(setup: Setup, shape: Decoder, quantize: str) -> Path:
    """`quantize` is a format of WarpNet's, or a type of GGUF file."""
    if quantize in gguf_files.TYPES:
        return gguf_files.checkpoint(setup.checkpoints, shape, quantize)
    return decoders.checkpoint(setup.checkpoints, shape)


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
    stored = _checkpoint(setup, shape, quantize)
    arguments = stored, setup.device, shape.vocabulary, json.dumps(workloads), quantize if stored.is_dir() else ""
    try:
        with memory.watch(setup.device) as use:
            found = run_module("benchmarks.trials.decoder", *arguments, variables={}, limit_s=LIMIT_S)
    except Exception as error:
        return error
    return {
        **found,
        "gpu_mb": use.peak_mb(until=found["timing_ended"]),
        "first_call_gpu_mb": use.peak_mb(until=found["workloads"][0].get("first_ended", math.inf)),
        "weights_mb": sum(
            path.stat().st_size for path in (stored.glob("*.safetensors") if stored.is_dir() else [stored])
        )
        / 1e6,
    }
