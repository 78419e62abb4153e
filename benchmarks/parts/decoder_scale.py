"""The larger decoders without a peer: many sequences, long prompts, loading and memory."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from benchmarks.harness import shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.shapes import Decoder, Workload
from benchmarks.peers import reference_decoder
from benchmarks.trials import decoder_launcher


def cases(setup: Setup) -> list[Case]:
    """All of a model's rows come from one fresh process."""
    found = []
    for shape, workloads in shapes.DECODER_WORKLOADS.items():
        rows: list[tuple[str, str, Callable[..., Figures]]] = [
            ("First token" if work.reply == 1 else "Decoding at scale", f", {work}", partial(_speed, work=work))
            for work in workloads
        ]
        rows += [("Loading a decoder", "", _loading), ("Peak GPU memory", "", _gpu), ("Peak host memory", "", _host)]
        prepare = partial(_prepare, setup, shape)
        found += [
            Case(
                group,
                shape.name + detail,
                partial(measure, setup, shape),
                prepare,
                shape.name,
                decoder_launcher.LIMIT_S + 30,
            )
            for group, detail, measure in rows
        ]
    return found


def _prepare(setup: Setup, shape: Decoder) -> None:
    decoder_launcher.prepare(setup, shape)
    reference_decoder.import_transformers()


@cache
def _reference(setup: Setup, shape: Decoder) -> Any:
    return reference_decoder.build(shape, setup.device)


def _trial(setup: Setup, shape: Decoder) -> dict[str, Any]:
    return decoder_launcher.trial(setup, shape, shapes.DECODER_WORKLOADS[shape])


def _speed(setup: Setup, shape: Decoder, work: Workload) -> Figures:
    found = _trial(setup, shape)["workloads"][shapes.DECODER_WORKLOADS[shape].index(work)]
    if "error" in found:
        return Figures(error=found["error"])
    reference_decoder.check_replies(WARPNET, _reference(setup, shape), found["sequences"], work.prompt)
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
    found = _trial(setup, shape)
    peak, weights = found["gpu_mb"], found["weights_mb"]
    note = f"{weights:,.0f} of weights, and {peak - weights:,.0f} of cache, scratch and CUDA context"
    return compare("MB", {WARPNET: peak}, note)


def _host(setup: Setup, shape: Decoder) -> Figures:
    found = _trial(setup, shape)
    return compare("MB", {WARPNET: found["peak_mb"]}, f"{found['load_peak_mb']:,.0f} by the end of loading")
