"""Rewrite the figures in README.md, docs/performance.md, docs/quantization.md and docs/plots/ from the results."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.harness import results
from benchmarks.harness.results import Result, Row
from benchmarks.report import formats, headline, performance, tables


def write_report(measured: Sequence[Result], page: Path) -> None:
    """Fill the blocks of the performance page, and draw its plots beside it in place of any earlier ones."""
    plots: performance.Plots = {}
    earlier = page.read_text(encoding="utf-8")
    fill(page, performance.blocks(measured, plots))
    folder = page.parent / "plots"
    folder.mkdir(exist_ok=True)
    for path in folder.glob("*.svg"):
        if f"(plots/{path.name})" in earlier:
            path.unlink()
    for name, svg in plots.items():
        (folder / name).write_text(svg, encoding="utf-8")


def write_all(measured: Sequence[Result], root: Path) -> None:
    """Fill the blocks of every page that has figures."""
    write_report(measured, root / "docs" / "performance.md")
    fill(root / "docs" / "quantization.md", {"formats": formats.block(measured)})
    fill(root / "README.md", {"headline": headline.block(measured)})


def fill(page: Path, blocks: Mapping[str, str]) -> None:
    """Put each block's content between the comments `<!-- name -->` and `<!-- /name -->`."""
    text = page.read_text(encoding="utf-8")
    for name, content in blocks.items():
        opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
        before, _, rest = text.partition(opening)
        _, found, after = rest.partition(closing)
        if not found:
            raise ValueError(f"{page} needs the comments {opening} and {closing}, in that order")
        text = f"{before}{opening}\n\n{content}\n\n{closing}{after}"
    page.write_text(text, encoding="utf-8")


def comparison(old: Sequence[Result], new: Sequence[Result]) -> str:
    """A table of each new row's change, under the hardware of both runs."""
    table = tables.change_table(_rows(old), _rows(new))
    return f"Old: on {headline.hardware(old)}. New: on {headline.hardware(new)}.\n\n{table}"


def _rows(measured: Sequence[Result]) -> list[Row]:
    return [row for result in measured for row in result.rows]


def _load(folder: Path) -> list[Result]:
    measured = results.load(folder)
    if not measured:
        sys.exit(f"{folder} holds no results; run python -m benchmarks first")
    return measured


def main() -> None:
    """Run from the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=results.FOLDER, metavar="DIR", help="where the JSON files are")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--page", type=Path, metavar="FILE", help="rewrite only this copy of docs/performance.md")
    add("--compare", type=Path, metavar="OLD_DIR", help="only print each row's change from these results")
    add("--print", action="store_true", help="only print every figure of every case")
    options = parser.parse_args()
    measured = _load(options.results)
    if options.compare:
        print(comparison(_load(options.compare), measured))
    elif options.print:
        for group, members in tables.by_group(_rows(measured)).items():
            print(f"{group}\n{tables.group_table(members)}\n")
    else:
        try:
            write_report(measured, options.page) if options.page else write_all(measured, results.ROOT)
        except (OSError, ValueError) as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
