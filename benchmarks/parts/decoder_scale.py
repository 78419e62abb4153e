"""The larger decoders without a peer: many sequences, long prompts, loading and memory."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from benchmarks import random_decoders, shapes
from benchmarks.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.programs import run_module
from benchmarks.shapes import Decoder, Workload

_POLL_S = 0.02
_TRIAL_S = 90


def cases(setup: Setup) -> list[Case]:
    """All of a model's rows come from one fresh process, which never imports PyTorch."""
    found = []
    for shape, workloads in shapes.DECODER_WORKLOADS.items():
        rows: list[tuple[str, str, Callable[..., Figures]]] = [
            ("First token" if work.reply == 1 else "Decoding at scale", f", {work}", partial(_speed, work=work))
            for work in workloads
        ]
        rows += [("Loading a decoder", "", _loading), ("Peak GPU memory", "", _gpu), ("Peak host memory", "", _host)]
        prepare = partial(_prepare, setup, shape)
        found += [
            Case(group, shape.name + detail, partial(measure, setup, shape), prepare, shape.name, _TRIAL_S + 30)
            for group, detail, measure in rows
        ]
    return found


@cache
def _stock(setup: Setup, shape: Decoder) -> Any:
    return random_decoders.build(shape, setup.device)


@cache
def _prepare(setup: Setup, shape: Decoder) -> str:
    """Save the checkpoint, and start the libraries that the check needs."""
    folder = random_decoders.checkpoint(setup, shape, partial(_stock, setup, shape))
    _stock(setup, shape)(torch.zeros((1, 8), dtype=torch.int64, device=setup.device), use_cache=False)
    _stock.cache_clear()  # other parts need the room until this one's turn
    torch.cuda.empty_cache()
    return str(folder)


@contextmanager
def _free_memory() -> Iterator[list[int]]:
    """The card's free bytes before, during and after the block, as the driver counts them."""
    readings, done = [torch.cuda.mem_get_info()[0]], threading.Event()

    def poll() -> None:
        while not done.wait(_POLL_S):
            readings.append(torch.cuda.mem_get_info()[0])

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()
        readings.append(torch.cuda.mem_get_info()[0])


@cache
def _attempt(setup: Setup, shape: Decoder) -> dict[str, Any] | Exception:
    """An error is kept too, so that no later row runs the trial again."""
    arguments = setup.device, shape.config["vocab_size"], json.dumps(shapes.DECODER_WORKLOADS[shape])
    folder = _prepare(setup, shape)
    try:
        with _free_memory() as free:
            found = run_module("benchmarks.generating", folder, *arguments, variables={}, limit_s=_TRIAL_S)
    except Exception as error:
        return error
    weights = sum(path.stat().st_size for path in (setup.decoders / shape.name).glob("*.safetensors"))
    return {**found, "gpu_mb": (max(free) - min(free)) / 1e6, "weights_mb": weights / 1e6}


def _trial(setup: Setup, shape: Decoder) -> dict[str, Any]:
    if isinstance(found := _attempt(setup, shape), Exception):
        raise found
    return found


def _speed(setup: Setup, shape: Decoder, work: Workload) -> Figures:
    found = _trial(setup, shape)["workloads"][shapes.DECODER_WORKLOADS[shape].index(work)]
    if "error" in found:
        return Figures(error=found["error"])
    random_decoders.check_replies(WARPNET, _stock(setup, shape), found["sequences"], work.prompt)
    if work.reply == 1:
        return compare("ms", {WARPNET: 1000 * found["first_token_seconds"]})
    note = f"{work.sequences / found['step_seconds']:,.0f} tokens/s"
    if work.sequences > 1:
        note += f"; {work.sequences * work.reply / found['call_seconds']:,.0f} over the whole call, prompts included"
    return compare("ms a step", {WARPNET: 1000 * found["step_seconds"]}, note)


def _loading(setup: Setup, shape: Decoder) -> Figures:
    found = _trial(setup, shape)
    rate = found["weights_mb"] / found["load_seconds"] / 1000
    note = f"{rate:.1f} GB/s, after {found['start_seconds']:.1f} s to start CUDA"
    return compare("s", {WARPNET: found["load_seconds"]}, note)


def _gpu(setup: Setup, shape: Decoder) -> Figures:
    peak, weights, cached = (_trial(setup, shape)[key] for key in ("gpu_mb", "weights_mb", "cache_mb"))
    note = f"{weights:,.0f} of weights, {cached:,.0f} of cache and {peak - weights - cached:,.0f} besides"
    return compare("MB", {WARPNET: peak}, note)


def _host(setup: Setup, shape: Decoder) -> Figures:
    found = _trial(setup, shape)
    return compare("MB", {WARPNET: found["peak_mb"]}, f"{found['load_peak_mb']:,.0f} by the end of loading")
