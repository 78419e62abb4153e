"""The kernels that cards older than Hopper run."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import warpnet as wn
from benchmarks.checkpoints import decoders
from benchmarks.harness import operands, shapes
from benchmarks.harness.cases import WARPNET, Case, Figures, Setup, compare
from benchmarks.harness.prompts import Prompts
from benchmarks.load.warpnet_engine import WarpNetEngine
from benchmarks.load.workloads import DecodeStep
from benchmarks.parts import attention, gemm
from benchmarks.peers import reference_decoder

_DECODER = shapes.LLAMA_8B


def cases(setup: Setup) -> list[Case]:
    """The GEMM at 4096 cubed and at two of a model's shapes, attention at the main shapes, and a decoder's step."""
    products = shapes.Gemm(4096, 4096, 4096), shapes.Gemm(8192, 768, 3072), shapes.Gemm(32, 4096, 4096)
    rows = [("Portable GEMM", str(shape), partial(gemm.measure, shape)) for shape in products]
    for shape in shapes.ATTENTION:
        rows.append(("Portable attention", str(shape), partial(attention.measure, shape, (attention.FLASH,))))
    found = [Case(group, name, partial(_portably, measure), operands.start) for group, name, measure in rows]
    for step in map(DecodeStep, (1, 16)):
        name = f"{_DECODER.name}, {step}"
        found.append(
            Case("Portable decode step", name, partial(_step, setup, step), partial(_prepare, setup), "decoder", 60)
        )
    return found


def _portably(measure: Callable[[], Figures]) -> Figures:
    with wn.use_kernels("portable"):
        return measure()


def _prepare(setup: Setup) -> None:
    decoders.checkpoint(setup.checkpoints, _DECODER)
    reference_decoder.import_transformers()


@cache
def _models(setup: Setup) -> tuple[WarpNetEngine, Any, Prompts]:
    engine = WarpNetEngine(decoders.checkpoint(setup.checkpoints, _DECODER), setup.device)
    return engine, reference_decoder.build(_DECODER, setup.device), Prompts(_DECODER.vocabulary)


def _step(setup: Setup, step: DecodeStep) -> Figures:
    engine, reference, prompts = _models(setup)
    milliseconds = {}
    for name, kernels in ((WARPNET, "portable"), ("the Hopper kernels", "auto")):
        with wn.use_kernels(kernels):
            outcome = step.run(engine, prompts)
        replies = [prompt + reply for prompt, reply in outcome.samples]
        reference_decoder.check_replies(name, reference, replies, step.context)
        milliseconds[name] = 1000 * outcome.seconds["step"]
    return compare("ms", milliseconds)
