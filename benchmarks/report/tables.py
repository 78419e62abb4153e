"""Rows of figures as Markdown tables, which read as well in a terminal."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks.harness.cases import Figures
from benchmarks.harness.results import Row


class Summary(NamedTuple):
    """A group's ratios to one peer. `measured` of its `rows` have one."""

    group: str
    peer: str
    mean: float
    worst: float
    worst_name: str
    measured: int
    rows: int


def by_group(rows: Iterable[Row]) -> dict[str, list[Row]]:
    """The rows of each group, in order of appearance."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.group, []).append(row)
    return groups


def peers(rows: Iterable[Row]) -> list[str]:
    """Everything that these rows have a ratio to, the main peer first."""
    fullest_first = sorted((row.figures.ratios for row in rows), key=len, reverse=True)
    return list(dict.fromkeys(peer for ratios in fullest_first for peer in ratios))


def summarise(group: str, rows: Sequence[Row]) -> list[Summary]:
    """The geometric mean and the worst of one group's ratios to each of its peers."""
    summaries = []
    for peer in peers(rows):
        ratios = [(row.figures.ratios[peer], row.name) for row in rows if peer in row.figures.ratios]
        mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
        summaries.append(Summary(group, peer, mean, *min(ratios), len(ratios), len(rows)))
    return summaries


def summary_table(rows: Iterable[Row]) -> str:
    """One line for each group and peer. Rows that failed are counted, never left out unseen."""
    lines = []
    for group, members in by_group(rows).items():
        summaries = summarise(group, members)
        for _, peer, mean, worst, worst_name, measured, count in summaries:
            cases = str(count) if measured == count else f"{measured} of {count}"
            lines.append([group, peer, ratio_text(mean), ratio_text(worst), worst_name, cases])
        if not summaries:
            count = sum(not row.figures.error for row in members)
            cases = str(count) if count == len(members) else f"{count} of {len(members)}"
            lines.append([group, "no peer" if count else "failed", "", "", "", cases])
    return _table(["Benchmark", "Against", "Geometric mean", "Worst", "Worst case", "Cases"], lines)


def group_table(rows: Sequence[Row]) -> str:
    """Every figure of one group's rows."""
    names = list(dict.fromkeys(name for row in rows for name in row.figures.values))
    against = peers(rows)
    unit = next((row.figures.unit for row in rows if row.figures.unit), "")
    lines = [
        [
            row.name,
            *(_number(row.figures.values[name]) if name in row.figures.values else "" for name in names),
            *(ratio_text(row.figures.ratios[peer]) if peer in row.figures.ratios else "" for peer in against),
            _remarks(row.figures),
        ]
        for row in rows
    ]
    return _table(["Case", *(f"{name}, {unit}" for name in names), *(f"Against {p}" for p in against), "Note"], lines)


def ratio_text(ratio: float) -> str:
    """A ratio to two decimals, or one from 10 up. A loss never rounds up to a draw."""
    return f"{min(ratio, 0.99) if ratio < 1 else ratio:.{2 if ratio < 10 else 1}f}x"


def _remarks(figures: Figures) -> str:
    remarks = figures.note, figures.error and f"failed: {figures.error}"
    return "; ".join(filter(None, remarks)).replace("|", "/")


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.1f}" if value >= 10 else f"{value:#.3g}"


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))
