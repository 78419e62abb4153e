"""The rows of the `load` part: each one's workload, the figure that it takes from it, and vLLM's stored figure."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from benchmarks.harness import shapes
from benchmarks.harness.cases import WARPNET, Figures, compare
from benchmarks.harness.shapes import Decoder
from benchmarks.load.workloads import (
    FIRST_TOKEN_P50,
    FIRST_TOKEN_P99,
    TOKEN_P50,
    TOKEN_P99,
    Arrivals,
    Batch,
    DecodeStep,
    FirstReply,
    LogNormal,
    Outcome,
    Workload,
)
from benchmarks.peers import vllm_stored

VLLM = "vLLM"
_PER_SECOND = {"s": 1, "ms": 1000}


class Suite(NamedTuple):
    """A model's workloads."""

    shape: Decoder
    arrivals: Arrivals
    steps: Sequence[DecodeStep] = tuple(map(DecodeStep, (1, 8, 32, 64)))
    throughput: Sequence[Batch] = (
        Batch(256, 128, 128),
        Batch(768, 128, 128),
        Batch(96, 1000, 300),
        Batch(48, 2048, 128),
    )
    prefill: Sequence[int] = (2048, 16384)


class Row(NamedTuple):
    """`figure` names one of the workload's times. A `served` row has WarpNet behind its server."""

    group: str
    name: str
    workload: Workload
    figure: str
    unit: str
    stored_seconds: float | None
    served: bool = False


_LENGTHS = LogNormal(median=200, sigma=1.0, most=3000), LogNormal(median=120, sigma=0.6, most=400)
GPU_SUITES = (
    Suite(shapes.LLAMA_1B, Arrivals(100, 1000, *_LENGTHS)),
    Suite(shapes.LLAMA_8B, Arrivals(25, 500, *_LENGTHS)),
)
CPU_SUITES = (
    Suite(
        shapes.TINY_LLAMA,
        Arrivals(100, 20, LogNormal(20, 1.0, 200), LogNormal(8, 0.6, 20)),
        steps=[DecodeStep(1, context=16), DecodeStep(4, context=16)],
        throughput=[Batch(8, 32, 8)],
        prefill=[200],
    ),
)


def rows(suite: Suite, requests: int | None = None) -> list[Row]:
    """In the order in which the workloads must run. `requests` overrides the number of arrivals."""
    model = suite.shape.name

    def stored(kind: str, case: str, scale: float = 1e-3) -> float | None:
        figure = vllm_stored.FIGURES.get(model, {}).get(kind, {}).get(case)
        return figure and scale * figure

    def arrival_rows(group: str, work: Arrivals, served: bool = False) -> list[Row]:
        figures = FIRST_TOKEN_P50, FIRST_TOKEN_P99, TOKEN_P50, TOKEN_P99
        return [Row(group, f"{model}, {name}", work, name, "ms", stored(str(work), name), served) for name in figures]

    fresh = replace(suite.arrivals, count=requests or suite.arrivals.count)
    start = Row("Load, import to first reply", model, FirstReply(), "start", "s", stored("start", "", scale=1))
    found = [start]
    found += arrival_rows("Load, fresh arrivals", fresh)
    found += arrival_rows("Load, warm arrivals", replace(fresh, warm=True))
    for step in suite.steps:
        case = str(step)
        found.append(Row("Load, decode step", f"{model}, {case}", step, "step", "ms", stored("step", case)))
    for batch in suite.throughput:
        case = str(batch)
        rate = stored("throughput", case, scale=1)
        seconds = rate and batch.sequences * batch.reply / rate
        found.append(Row("Load, throughput", f"{model}, {case}", batch, "call", "s", seconds))
    for length in suite.prefill:
        case = f"first token of {length:,}"
        prompt = Batch(1, length, 1, least_calls=3)
        found.append(Row("Load, prefill", f"{model}, {case}", prompt, "call", "ms", stored("prefill", case)))
    found.append(start._replace(group="Load, server start to first reply", served=True))
    return found + arrival_rows("Load, arrivals at a fresh server", fresh, served=True)


def workloads_of(selected: Sequence[Row]) -> list[Workload]:
    """Each row's workload once, after the first reply. Arrivals come first, and warm ones follow fresh ones."""
    workloads = [row.workload for row in selected if not isinstance(row.workload, FirstReply)]
    fresh = [replace(work, warm=False) for work in workloads if isinstance(work, Arrivals)]
    return list(dict.fromkeys([*fresh, *workloads]))


def figures(row: Row, ours: Outcome | str, theirs: Outcome | str | None) -> Figures:
    """The row from both outcomes or errors. `theirs` is None if vLLM was not run."""
    sides = {WARPNET: ours, VLLM: theirs}
    seconds = {name: side.seconds[row.figure] for name, side in sides.items() if isinstance(side, Outcome)}
    if VLLM not in seconds and row.stored_seconds:
        seconds[vllm_stored.NAME] = row.stored_seconds
    values = {name: _PER_SECOND[row.unit] * value for name, value in seconds.items()}
    errors = [side for side in (ours, theirs) if isinstance(side, str)]
    return replace(compare(row.unit, values, _note(row, seconds)), error="; ".join(errors))


def _note(row: Row, seconds: Mapping[str, float]) -> str:
    work = row.workload
    notes = []
    if isinstance(work, Arrivals):
        notes.append(f"{work.count:,} requests at {work.rate:g} a second")
    if isinstance(work, Batch) and work.reply > 1 and WARPNET in seconds:
        rates = [f"{work.sequences * work.reply / value:,.0f}" for value in seconds.values()]
        notes.append(f"{' against '.join(rates)} output tokens/s")
    if row.served and seconds.keys() - {WARPNET}:
        notes.append("vLLM without its server")
    return "; ".join(notes)
