"""The tables of docs/performance.md: one for each of its sections, the losses, and the machines."""

import re
from collections.abc import Mapping, Sequence

from benchmarks.harness.results import Result, Row
from benchmarks.report import tables
from benchmarks.report.plots import ratio_chart

# The parts in each section of the page. A kernel's rows, which are in microseconds, go to "kernels" from any part.
SECTIONS = {
    "load": ("load",),
    "decoders": ("decoders", "decoder_scale", "experts", "gemma", "recurrent", "portable"),
    "quantised": ("quantized", "fp8", "gguf"),
    "options": ("server", "options", "speculation"),
    "encoders": ("encoders", "texts", "start", "vit", "vision", "speech"),
    "cpu": ("cpu", "cpu_decoder", "cpu_races", "cpu_avx2"),
    "kernels": ("gemm", "gemm_gelu", "attention", "rows", "fp8_gemm"),
}
# These groups take one line, as a kernel's do, and link to a plot of their cases.
_SUMMARISED = re.compile(r"arrivals|Speculation, (editing|open)|Encoders (at large|under)")
# A ratio to one of these says how near WarpNet comes to a limit or to itself, so one below 1 is no loss.
_YARDSTICKS = re.compile(
    r"copy bandwidth|^its|^what its|the library call|generate_batch|the Hopper kernels|^Llama|tensor$"
)
_NOT_A_DEFAULT = "WMMA GEMM"  # it runs only when it is asked for
_LOSS = 0.97  # cards of one model differ by about 3%

Plots = dict[str, str]
"""SVG by file name."""


def blocks(measured: Sequence[Result], plots: Plots) -> dict[str, str]:
    """The content of each of the page's blocks. The plots that it links to are added to `plots`."""
    sections = _by_section(measured)
    rows = [row for members in sections.values() for row in members]
    titles = {group: _title(group, members, plots) for group, members in tables.by_group(rows).items()}
    content = {
        name: (tables.summary_table if name == "kernels" else _case_table)(members, titles) if members else "Not run."
        for name, members in sections.items()
    }
    return content | {"losses": _losses(rows), "machines": _machines(measured)}


def _by_section(measured: Sequence[Result]) -> dict[str, list[Row]]:
    sections: dict[str, list[Row]] = {name: [] for name in SECTIONS}
    homes = {part: name for name, parts in SECTIONS.items() for part in parts}
    for result in (result for result in measured if result.part in homes):
        for members in tables.by_group(result.rows).values():
            sections["kernels" if _is_kernel(members) else homes[result.part]] += members
    return sections


def _is_kernel(rows: Sequence[Row]) -> bool:
    return any(row.figures.unit == "µs" for row in rows)


def _is_summarised(group: str, rows: Sequence[Row]) -> bool:
    return len(rows) > 1 and bool(tables.peers(rows)) and (_is_kernel(rows) or bool(_SUMMARISED.search(group)))


def _title(group: str, rows: Sequence[Row], plots: Plots) -> str:
    if not _is_summarised(group, rows):
        return group
    peer, file = tables.peers(rows)[0], "-".join(re.findall(r"\w+", group.lower())) + ".svg"
    plots[file] = ratio_chart(f"{group}, against {peer}", [(row.name, row.figures.ratios.get(peer)) for row in rows])
    return f"[{group}](plots/{file})"


def _case_table(rows: Sequence[Row], titles: Mapping[str, str]) -> str:
    lines = []
    for group, members in tables.by_group(rows).items():
        cells = _mean_cells(group, members) if _is_summarised(group, members) else [*map(_case_cells, members)]
        lines += [["" if index else titles[group], *line] for index, line in enumerate(cells)]
    return tables.table(["Benchmark", "Case", "WarpNet", "Against", "Ratio", "Note"], lines)


def _case_cells(row: Row) -> list[str]:
    figures = row.figures
    ratios = "; ".join(map(tables.ratio_text, figures.ratios.values()))
    return [row.name, tables.own_figure(figures), "; ".join(figures.ratios), ratios, tables.remarks(figures)]


def _mean_cells(group: str, rows: Sequence[Row]) -> list[list[str]]:
    """A line for each peer, and one for each case that failed."""
    means = [
        [f"mean of {count}", "", peer, tables.ratio_text(mean), f"worst {tables.ratio_text(worst)}: {name}"]
        for _, peer, mean, worst, name, count, _ in tables.summarise(group, rows)
    ]
    return means + [_case_cells(row) for row in rows if row.figures.error]


def _losses(rows: Sequence[Row]) -> str:
    lines = []
    for group, members in tables.by_group(rows).items():
        for found in tables.summarise(group, members):
            if found.worst < _LOSS and group != _NOT_A_DEFAULT and not _YARDSTICKS.search(found.peer):
                lost = sum(row.figures.ratios.get(found.peer, 1) < _LOSS for row in members)
                worst = tables.ratio_text(found.worst)
                lines.append([group, found.peer, f"{lost} of {found.rows}", worst, found.worst_name])
    return tables.table(["Benchmark", "Against", "Cases lost", "Worst", "Worst case"], lines) if lines else "None."


def _machines(measured: Sequence[Result]) -> str:
    """A paragraph for each kind of machine, with every date and version that its parts ran under."""
    machines: dict[str, list[Result]] = {}
    for result in measured:
        context = result.context
        card = f"{context['card']} with driver {context['driver']}, and " if "card" in context else ""
        machines.setdefault(card + context["host"], []).append(result)
    paragraphs = []
    for machine, runs in machines.items():
        versions: dict[str, set[str]] = {}
        for library, version in (pair for run in runs for pair in run.context["versions"].items()):
            versions.setdefault(library, set()).add(version)
        dates = " and ".join(sorted({run.context["date"] for run in runs}))
        parts = ", ".join(f"`{run.part}`" for run in runs)
        libraries = ", ".join(f"{library} {' or '.join(sorted(found))}" for library, found in versions.items())
        paragraphs.append(f"- **{machine}** ran {parts} on {dates}, with {libraries}.")
    return "\n".join(paragraphs)
