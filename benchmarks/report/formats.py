"""The table of docs/quantization.md: each weight format's size, speed and quality, side by side."""

from collections.abc import Sequence

from benchmarks.harness.cases import WARPNET, Figures
from benchmarks.harness.results import Result
from benchmarks.report import tables

_PLAIN, _UNMEASURED = "bfloat16", "not measured"
_FORMS = (_PLAIN, "fp8", "int8", "int4")
# How the parts `quantized` and `fp8` name each workload.
_ONE = "128-token prompt", "step, batch 1"
_MANY = "64 sequences", "step, batch 64"
_PROMPT = "2,048-token prompt", "first token of 2,048"
_SPEEDS = {"1 sequence": (1, _ONE), "64 sequences": (64, _MANY)}


def block(measured: Sequence[Result]) -> str:
    """A column is left out if none of its benchmarks has been run."""
    rows = {(row.group, row.name): row.figures for result in measured for row in result.rows}

    def value(group: str, name: str, of: str = WARPNET) -> float | None:
        return rows.get((group, name), Figures()).values.get(of)

    def milliseconds(form: str, work: tuple[str, str]) -> float | None:
        if form == "fp8":
            return value("FP8, Llama-3.1-8B", work[1])
        group = f"Quantised Llama-3.1-8B, {work[0]}"
        return value(group, "int8", _PLAIN) if form == _PLAIN else value(group, form)

    def rate(sequences: int, step: float | None) -> float | None:
        return step and 1000 * sequences / step

    columns = {
        "Size, MB": [_cell(value("Size of the matrices", form), ".0f") for form in _FORMS],
        "KL": [_cell(value("KL from float32", form), ".4f") for form in _FORMS],
        **{
            f"Tokens/s, {name}": [_cell(rate(sequences, milliseconds(form, work)), ",.0f") for form in _FORMS]
            for name, (sequences, work) in _SPEEDS.items()
        },
        "First token of 2,048, ms": [_cell(milliseconds(form, _PROMPT), ".1f") for form in _FORMS],
    }
    kept = {name: cells for name, cells in columns.items() if set(cells) != {_UNMEASURED}}
    return tables.table(["Format", *kept], list(zip(_FORMS, *kept.values(), strict=True)))


def _cell(number: float | None, style: str) -> str:
    return _UNMEASURED if number is None else format(number, style)
