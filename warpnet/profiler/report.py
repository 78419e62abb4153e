"""What `profile` gives, and its formats."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from warpnet.errors import InputError, InputTypeError
from warpnet.profiler import page, svg, table
from warpnet.profiler.records import Pass
from warpnet.profiler.units import duration, percent


class Report:
    """Where the time went. It can be read once its block has ended, and holds no tensor."""

    def __init__(self, title: str) -> None:
        self.title = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in title)
        self._found: tuple[tuple[Pass, ...], float] | None = None

    @property
    def passes(self) -> tuple[Pass, ...]:
        """One for each kind and size of call, in the order in which they first came."""
        return self._results()[0]

    @property
    def block_seconds(self) -> float:
        """The block's own time by the wall clock, with tokenising, first-call costs and all else."""
        return self._results()[1]

    @property
    def flop_utilisation(self) -> float:
        """That of the passes, each weighed by its time and its calls."""
        return self._mean(lambda part: part.flop_utilisation)

    @property
    def bandwidth_utilisation(self) -> float:
        """That of the passes, each weighed by its time and its calls."""
        return self._mean(lambda part: part.bandwidth_utilisation)

    def to_dict(self) -> dict[str, Any]:
        """Everything, as JSON holds it."""
        names = "title", "block_seconds", "flop_utilisation", "bandwidth_utilisation"
        return {**{name: getattr(self, name) for name in names}, "passes": [part.to_dict() for part in self.passes]}

    def to_json(self) -> str:
        """`to_dict` as text."""
        return json.dumps(self.to_dict(), indent=1, allow_nan=False) + "\n"

    def to_html(self) -> str:
        """One page that needs no other file and runs no script."""
        return page.render(self.title, self._summary(), self.passes)

    def roofline_svg(self, index: int | None = None) -> str:
        """The roofline of `passes[index]`; by default, of the pass whose calls took longest."""
        return svg.roofline(self._choose(index))

    def timeline_svg(self, index: int | None = None) -> str:
        """The ops of `passes[index]` in order, beside the whole graph; the default is as `roofline_svg`'s."""
        return svg.timeline(self._choose(index))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page (.html), the figures (.json) or the default roofline (.svg)."""
        if not isinstance(path, str | os.PathLike):
            raise InputTypeError(f"save: expected a path, got {type(path).__name__}")
        if (suffix := Path(path).suffix.lower()) not in FORMATS:
            raise InputError(f"save: the name must end in {' or '.join(FORMATS)}, got {os.fspath(path)!r}")
        content = FORMATS[suffix](self).encode()
        try:
            Path(path).write_bytes(content)
        except (OSError, ValueError) as error:
            raise InputError(f"save: cannot write {os.fspath(path)!r}: {error}") from error

    def __str__(self) -> str:
        return "\n\n".join([f"{self.title}\n{self._summary()}", *map(table.text, self.passes)])

    def __repr__(self) -> str:
        return f"<Report {self.title!r}, unfinished>" if self._found is None else str(self)

    def _finish(self, passes: tuple[Pass, ...], block_seconds: float) -> None:
        self._found = passes, block_seconds

    def _results(self) -> tuple[tuple[Pass, ...], float]:
        if self._found is None:
            raise InputError("the profile's block has not ended, or ended in an error; read the report after the block")
        return self._found

    def _summary(self) -> str:
        if not self.passes:
            return "No model, graph or op ran in this thread inside the block."
        flops, moved = percent(self.flop_utilisation), percent(self.bandwidth_utilisation)
        return f"The block took {duration(self.block_seconds)}. Utilisation: {flops} of compute, {moved} of bandwidth."

    def _mean(self, figure: Callable[[Pass], float]) -> float:
        total = sum(part.calls * part.seconds for part in self.passes)
        return sum((figure(part) * part.calls * part.seconds / total for part in self.passes), 0.0)

    def _choose(self, index: int | None) -> Pass:
        if not self.passes:
            raise InputError("there is nothing to draw: no model, graph or op ran inside the profile's block")
        if index is None:
            return max(self.passes, key=lambda part: part.calls * part.seconds)
        if not isinstance(index, int) or not -len(self.passes) <= index < len(self.passes):
            raise InputError(f"there is no pass {index!r}; the report has {len(self.passes)}, counted from 0")
        return self.passes[index]


FORMATS: dict[str, Callable[[Report], str]] = {
    ".html": Report.to_html,
    ".json": Report.to_json,
    ".svg": Report.roofline_svg,
}
