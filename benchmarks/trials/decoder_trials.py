"""Loads and times a decoder in a fresh process, which never imports PyTorch, while this one watches GPU memory."""

import json
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from benchmarks.harness.cases import Setup
from benchmarks.harness.programs import run_module
from benchmarks.harness.shapes import Decoder, Workload
from benchmarks.peers import stock_decoder

LIMIT_S = 90
_POLL_S = 0.02


@cache
def stock(setup: Setup, shape: Decoder) -> Any:
    return stock_decoder.build(shape, setup.device)


@cache
def prepare(setup: Setup, shape: Decoder) -> str:
    """Save the checkpoint, unless another part has."""
    folder = stock_decoder.checkpoint(setup, shape, partial(stock, setup, shape))
    stock.cache_clear()  # other parts need the room until this one's turn
    torch.cuda.empty_cache()
    return str(folder)


@contextmanager
def _free_memory() -> Iterator[dict[float, int]]:
    """The card's free bytes before, during and after the block, as the driver counts them, by `time.monotonic`."""
    readings, done = {time.monotonic(): torch.cuda.mem_get_info()[0]}, threading.Event()

    def poll() -> None:
        while not done.wait(_POLL_S):
            readings[time.monotonic()] = torch.cuda.mem_get_info()[0]

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()
        readings[time.monotonic()] = torch.cuda.mem_get_info()[0]


@cache
def _attempt(
    setup: Setup, shape: Decoder, workloads: tuple[Workload, ...], quantize: str
) -> dict[str, Any] | Exception:
    """An error is kept too, so that no later row runs the trial again."""
    arguments = setup.device, shape.config["vocab_size"], json.dumps(workloads), quantize
    folder = prepare(setup, shape)
    try:
        with _free_memory() as free:
            found = run_module("benchmarks.trials.generating", folder, *arguments, variables={}, limit_s=LIMIT_S)
    except Exception as error:
        return error
    weights = sum(path.stat().st_size for path in (setup.decoders / shape.name).glob("*.safetensors"))
    used = {when: (max(free.values()) - left) / 1e6 for when, left in free.items()}
    first_mb = max(mb for when, mb in used.items() if when <= found["workloads"][0].get("first_ended", math.inf))
    return {**found, "gpu_mb": max(used.values()), "first_call_gpu_mb": first_mb, "weights_mb": weights / 1e6}


def trial(setup: Setup, shape: Decoder, workloads: tuple[Workload, ...], quantize: str = "") -> dict[str, Any]:
    """What `generating` found, the size of the checkpoint, and peak GPU memory in all and to the first reply."""
    if isinstance(found := _attempt(setup, shape, workloads, quantize), Exception):
        raise found
    return found
