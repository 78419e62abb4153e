"""Rewrite the figures in docs/performance.md, docs/plots/ and README.md from the benchmark results."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import results
from benchmarks.harness.results import Result, Row
from benchmarks.report import tables
from benchmarks.report.plots import ratio_chart

Bars = list[tuple[str, float | None]]

_PAGE, _README = results.ROOT / "docs" / "performance.md", results.ROOT / "README.md"
_HEADLINE_GROUPS = (
    "20,000 texts",
    "20,000 texts, tokenizers 1.x",
    "One text",
    "Process start to first vector",
    "Encoders at batch 1",
    "Encoders at large batches",
    "Encoders under sustained load",
    "Decoders at batch 1",
    "Load, decode step",
    "Load, throughput",
    "Load, prefill",
    "Load, fresh arrivals",
    "Speculation, editing and quoting",
    "GEMM",
    "Attention",
    "CPU, 512 sentences",
    "CPU, process start to first vector",
    "CPU, decoding",
)


def write_report(measured: Sequence[Result], page: Path) -> None:
    """Fill the `summary`, `tables` and `machines` blocks of `page`, and draw its plots beside it."""
    rows = _rows(measured)
    plots: dict[str, str] = {}
    summary, sections = [tables.summary_table(rows)], []
    for group, members in tables.by_group(rows).items():
        summaries = tables.summarise(group, members)
        sections.append(f"### {group}")
        if summaries and len(members) > 1:
            sections.append(_group_plot(group, summaries[0].peer, members, plots))
        sections.append(tables.group_table(members))
    if bars := _mean_bars(rows):
        summary.append(_plot("summary", "Geometric mean of each benchmark against each peer", bars, plots))
    blocks = {"summary": summary, "tables": sections, "machines": _machines(measured)}
    text = page.read_text(encoding="utf-8")
    for name, paragraphs in blocks.items():
        text = replace_block(text, name, "\n\n".join(paragraphs))
    _save(plots, page.parent)
    page.write_text(text, encoding="utf-8")


def write_headline(measured: Sequence[Result], readme: Path) -> None:
    """Fill the `headline` block of `readme` with a chart and a table of the main benchmarks, and their hardware."""
    rows = [row for group in _HEADLINE_GROUPS for result in measured for row in result.rows if row.group == group]
    plots: dict[str, str] = {}
    chart = _plot("headline", "Speed against the peers, as geometric means", _mean_bars(rows), plots, "docs/")
    content = f"{chart}\n\n{tables.summary_table(rows)}\n\nMeasured on {_hardware(measured)}."
    text = replace_block(readme.read_text(encoding="utf-8"), "headline", content)
    _save(plots, readme.parent / "docs")
    readme.write_text(text, encoding="utf-8")


def replace_block(text: str, name: str, content: str) -> str:
    """`text` with `content` between the comments `<!-- name -->` and `<!-- /name -->`."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = text.partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise ValueError(f"the page needs the comments {opening} and {closing}, in that order")
    return f"{before}{opening}\n\n{content}\n\n{closing}{after}"


def _mean_bars(rows: Sequence[Row]) -> Bars:
    """A bar for each group and peer, and a mark for each group that failed."""
    bars: Bars = []
    for group, members in tables.by_group(rows).items():
        summaries = tables.summarise(group, members)
        bars += [(f"{group} / {found.peer}", found.mean) for found in summaries]
        if not summaries and any(row.figures.error for row in members):
            bars.append((group, None))
    return bars


def _save(plots: dict[str, str], docs: Path) -> None:
    for name, svg in plots.items():
        (docs / "plots").mkdir(parents=True, exist_ok=True)
        (docs / "plots" / name).write_text(svg, encoding="utf-8")


def _group_plot(group: str, peer: str, rows: Sequence[Row], plots: dict[str, str]) -> str:
    return _plot(group, f"{group}, against {peer}", [(row.name, row.figures.ratios.get(peer)) for row in rows], plots)


def _plot(name: str, title: str, bars: Bars, plots: dict[str, str], docs: str = "") -> str:
    """Add a chart to `plots`, and give the Markdown that shows it. `docs` leads from the page to that folder."""
    file = "-".join(re.findall(r"\w+", name.lower())) + ".svg"
    plots[file] = ratio_chart(title, bars)
    return f"![{title}]({docs}plots/{file})"


def _machines(measured: Sequence[Result]) -> list[str]:
    """A paragraph for each set of parts that ran under the same conditions."""
    runs: dict[str, list[str]] = {}
    for result in measured:
        context = result.context
        card = f"{context['card']} with driver {context['driver']}, and " if "card" in context else ""
        versions = ", ".join(f"{library} {version}" for library, version in context["versions"].items())
        checks = "".join(f" {name}: {outcome}." for name, outcome in context.get("checks", {}).items())
        words = f"{context['date']}, on {card}{context['host']}. Versions: {versions}.{checks}"
        runs.setdefault(words, []).append(f"`{result.part}`")
    return [f"{', '.join(parts)}: {words}" for words, parts in runs.items()]


def comparison(old: Sequence[Result], new: Sequence[Result]) -> str:
    """A table of each new row's change, under the hardware of both runs."""
    table = tables.change_table(_rows(old), _rows(new))
    return f"Old: on {_hardware(old)}. New: on {_hardware(new)}.\n\n{table}"


def _rows(measured: Sequence[Result]) -> list[Row]:
    return [row for result in measured for row in result.rows]


def _hardware(measured: Sequence[Result]) -> str:
    return " and on ".join(dict.fromkeys(result.context.get("card", result.context["host"]) for result in measured))


def _load(folder: Path) -> list[Result]:
    measured = results.load(folder)
    if not measured:
        sys.exit(f"{folder} holds no results; run python -m benchmarks first")
    return measured


def main() -> None:
    """Run from the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=results.FOLDER, metavar="DIR", help="where the JSON files are")
    parser.add_argument("--page", type=Path, metavar="FILE", help="rewrite this page instead, and not the README")
    parser.add_argument(
        "--compare", type=Path, metavar="OLD_DIR", help="only print each row's change from these results"
    )
    options = parser.parse_args()
    measured = _load(options.results)
    if options.compare:
        print(comparison(_load(options.compare), measured))
        return
    pages = {options.page: write_report} if options.page else {_PAGE: write_report, _README: write_headline}
    for page, write in pages.items():
        try:
            write(measured, page)
        except (OSError, ValueError) as error:
            sys.exit(f"{page}: {error}")


if __name__ == "__main__":
    main()
