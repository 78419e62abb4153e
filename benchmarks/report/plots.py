"""Bar charts of ratios as SVG. The axis is logarithmic and bars start at 1, so a loss looks as large as a win."""

import math
from collections.abc import Sequence
from html import escape

from benchmarks.report.tables import ratio_text

_PLOT_WIDTH, _MARGIN, _TOP, _PITCH = 400, 52, 52, 20
_LETTER_WIDTH = 7  # generous, since the reader's font is unknown
_WIN, _LOSS, _INK, _GRID = "#1f6fb2", "#d1490e", "#222", "#ddd"


def ratio_chart(title: str, bars: Sequence[tuple[str, float | None]]) -> str:
    """One labelled bar for each ratio; `None` marks a row that failed."""
    reach = max([math.log(1.25), *(abs(math.log(ratio)) for _, ratio in bars if ratio)])
    width = max([200, *(_LETTER_WIDTH * len(label) for label, _ in bars)]) + _PLOT_WIDTH + 2 * _MARGIN
    middle = width - _MARGIN - _PLOT_WIDTH // 2
    bottom = _TOP + _PITCH * len(bars)

    def place(ratio: float) -> int:
        return round(middle + math.log(ratio) / reach * _PLOT_WIDTH / 2)

    marks = [
        f'<rect width="{width}" height="{bottom + 28}" fill="#fff"/>',
        _text(12, 22, title, extra=' font-size="14" font-weight="bold"'),
        _text(middle - 8, _TOP - 8, "WarpNet loses", "end", f' fill="{_LOSS}"'),
        _text(middle + 8, _TOP - 8, "WarpNet wins", extra=f' fill="{_WIN}"'),
    ]
    for tick in _ticks(reach):
        marks.append(f'<path d="M{place(tick)} {_TOP}V{bottom + 4}" stroke="{_GRID}"/>')
        marks.append(_text(place(tick), bottom + 18, f"{round(tick, 2):g}x", "middle"))
    for index, (label, ratio) in enumerate(bars):
        top = _TOP + _PITCH * index + 3
        marks.append(_text(middle - _PLOT_WIDTH // 2 - _MARGIN, top + 11, label, "end"))
        if ratio is None:
            marks.append(_text(middle - 6, top + 11, "failed", "end", f' fill="{_LOSS}" font-weight="bold"'))
            continue
        end = place(ratio)
        colour, offset, anchor = (_WIN, 5, "start") if ratio >= 1 else (_LOSS, -5, "end")
        marks.append(f'<path d="M{middle} {top}H{end}v14H{middle}" fill="{colour}"/>')
        marks.append(_text(end + offset, top + 11, ratio_text(ratio), anchor))
    marks.append(f'<path d="M{middle} {_TOP}V{bottom + 4}" stroke="{_INK}"/>')
    size = f'width="{width}" height="{bottom + 28}" viewBox="0 0 {width} {bottom + 28}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="{_INK}">'
    return "\n".join([opening, *marks, "</svg>\n"])


def _ticks(reach: float) -> list[float]:
    """1, and round ratios on both sides of it."""
    most = math.exp(reach) * 1.001
    steps = (1.1, 1.25, 1.5) if most < 2 else (1.25, 2, 4) if most < 5 else (2, 5, 10, 20, 50, 100)
    return [1, *(tick for step in steps if step <= most for tick in (step, 1 / step))]


def _text(x: int, y: int, words: str, anchor: str = "start", extra: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}"{extra}>{escape(words, quote=False)}</text>'
