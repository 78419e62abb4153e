"""The table of docs/quantization.md: each weight format's size, speed and quality, side by side."""

from collections.abc import Sequence

from benchmarks.harness.cases import WARPNET, Figures
from benchmarks.harness.results import Result
from benchmarks.report import tables

_PLAIN = "bfloat16"
_FORMS = (_PLAIN, "fp8", "int8", "int4")
# How the parts `quantized` and `fp8` name each workload.
_ONE = "128-token prompt", "step, batch 1"
_MANY = "64 sequences", "step, batch 64"
_PROMPT = "2,048-token prompt", "first token of 2,048"
_HEADER = ("Format", "Size, MB", "KL", "Tokens/s, 1 sequence", "Tokens/s, 64 sequences", "First token of 2,048, ms")


def block(measured: Sequence[Result]) -> str:
    """A cell stays empty if its benchmark has not been run."""
    rows = {(row.group, row.name): row.figures for result in measured for row in result.rows}

    def value(group: str, name: str, of: str = WARPNET) -> float | None:
        return rows.get((group, name), Figures()).values.get(of)

    def milliseconds(form: str, work: tuple[str, str]) -> float | None:
        if form == "fp8":
            return value("FP8, Llama-3.1-8B", work[1])
        group = f"Quantised Llama-3.1-8B, {work[0]}"
        return value(group, "int8", _PLAIN) if form == _PLAIN else value(group, form)

    lines = []
    for form in _FORMS:
        one, many, prompt = (milliseconds(form, work) for work in (_ONE, _MANY, _PROMPT))
        cells = (
            (value("Size of the matrices", form), ".0f"),
            (value("KL from float32", form), ".4f"),
            (one and 1000 / one, ",.0f"),
            (many and 64_000 / many, ",.0f"),
            (prompt, ".1f"),
        )
        lines.append([form, *("" if number is None else format(number, style) for number, style in cells)])
    return tables.table(_HEADER, lines)
