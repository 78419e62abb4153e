"""Rows of figures as Markdown tables, which read as well in a terminal."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from benchmarks.harness.cases import WARPNET, Figures
from benchmarks.harness.results import Row

_NOTABLE_CHANGE = 0.03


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


def summary_table(rows: Iterable[Row], titles: Mapping[str, str] = {}) -> str:
    """One line for each group and peer, under any title of the group's. The last column counts failed rows too."""
    lines = []
    for group, members in by_group(rows).items():
        summaries, title = summarise(group, members), titles.get(group, group)
        for _, peer, mean, worst, worst_name, measured, count in summaries:
            cases = str(count) if measured == count else f"{measured} of {count}"
            lines.append([title, peer, ratio_text(mean), ratio_text(worst), worst_name, cases])
        if not summaries:
            count = sum(not row.figures.error for row in members)
            cases = str(count) if count == len(members) else f"{count} of {len(members)}"
            lines.append([title, "no peer" if count else "failed", "", "", "", cases])
    return table(["Benchmark", "Against", "Geometric mean", "Worst", "Worst case", "Cases"], lines)


def group_table(rows: Sequence[Row]) -> str:
    """Every figure of one group's rows."""
    names = list(dict.fromkeys(name for row in rows for name in row.figures.values))
    against = peers(rows)
    unit = next((row.figures.unit for row in rows if row.figures.unit), "")
    lines = [
        [
            row.name,
            *(number(row.figures.values[name]) if name in row.figures.values else "" for name in names),
            *(ratio_text(row.figures.ratios[peer]) if peer in row.figures.ratios else "" for peer in against),
            remarks(row.figures),
        ]
        for row in rows
    ]
    return table(["Case", *(f"{name}, {unit}" for name in names), *(f"Against {p}" for p in against), "Note"], lines)


def change_table(old: Iterable[Row], new: Iterable[Row]) -> str:
    """How WarpNet's figure in each `new` row differs from the `old` one, and its ratio to the main peer in both."""
    before = {(row.group, row.name): row.figures for row in old}
    lines = []
    for row in new:
        was, now = before.get((row.group, row.name), Figures()), row.figures
        peer = next(iter(now.ratios or was.ratios), "")
        ratios = [ratio_text(figures.ratios[peer]) if peer in figures.ratios else "" for figures in (was, now)]
        lines.append([row.group, row.name, own_figure(was), own_figure(now), _change(was, now), peer, *ratios])
    return table(["Benchmark", "Case", "Old", "New", "Change", "Against", "Old ratio", "New ratio"], lines)


def own_figure(figures: Figures) -> str:
    """WarpNet's value with its unit."""
    if WARPNET in figures.values:
        return f"{number(figures.values[WARPNET])} {figures.unit}"
    return "failed" if figures.error else ""


def _change(old: Figures, new: Figures) -> str:
    if not old.values.get(WARPNET) or WARPNET not in new.values or old.unit != new.unit:
        return ""
    change = new.values[WARPNET] / old.values[WARPNET] - 1
    if abs(change) <= _NOTABLE_CHANGE:
        return f"{change:+.1%}"
    return f"{change:+.1%} {'WORSE' if change > 0 else 'better'}"


def ratio_text(ratio: float) -> str:
    """A ratio to two decimals, or one from 10 up. One below 1 is never rounded up to 1.00."""
    return f"{min(ratio, 0.99) if ratio < 1 else ratio:.{2 if ratio < 10 else 1}f}x"


def remarks(figures: Figures) -> str:
    """The note and any error, for one cell."""
    parts = figures.note, figures.error and f"failed: {figures.error}"
    return "; ".join(filter(None, parts)).replace("|", "/")


def number(value: float) -> str:
    """To three digits or more."""
    if value >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:#.3g}"


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Markdown for these cells."""
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines))
