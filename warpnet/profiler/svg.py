"""The roofline and the timeline. They have no ids, styles or scripts, so any page can hold them, light or dark.

Lines and words take the `color` of the svg element, which a page may set.
"""

import math
from collections.abc import Callable
from itertools import product
from xml.etree.ElementTree import Element, SubElement, tostring

from warpnet.profiler.records import OpProfile, Pass
from warpnet.profiler.units import amount, duration, percent

COLOURS = {"compute": "#d9730d", "memory": "#2f81d6", "launch": "#a465c9"}
_WIDTH, _MOST_ROWS = 1040, 14


def _canvas(height: int, label: str) -> Element:
    look = {"font-family": "system-ui, sans-serif", "font-size": "12", "color": "#6e7781", "fill": "currentColor"}
    frame = {"xmlns": "http://www.w3.org/2000/svg", "viewBox": f"0 0 {_WIDTH} {height}"}
    return Element("svg", {**frame, "role": "img", "aria-label": label, **look})


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    values = {
        name.replace("_", "-"): f"{value:.6g}" if isinstance(value, float) else str(value)
        for name, value in attributes.items()
    }
    element = SubElement(parent, tag, values)
    element.text = text
    return element


def _rule(svg: Element, x1: float, y1: float, x2: float, y2: float, opacity: float = 0.16) -> None:
    _add(svg, "line", x1=x1, y1=y1, x2=x2, y2=y2, stroke="currentColor", stroke_opacity=opacity)


def _explain(mark: Element, op: OpProfile) -> None:
    figures = f"{duration(op.seconds)}, {op.bound}-bound, {percent(op.roofline_share)} of the roofline"
    _add(mark, "title", f"{op.name} [{op.shape}]\n{', '.join(op.kernels)}\n{figures}")


def _decades(low: float, high: float) -> list[float]:
    return [10.0**power for power in range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)]


def _log_scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: start + (end - start) * math.log(value / low) / math.log(high / low)


def roofline(part: Pass) -> str:
    """FLOP/s against FLOPs for each byte, with a disc for each row that has FLOPs. Its area grows with its time."""
    left, right, top, bottom = 64, 580, 46, 410
    limits, svg = part.ceilings, _canvas(460, f"Roofline of {part.title}")
    peak, bandwidth = limits.flops_per_second[part.dtype], limits.bytes_per_second
    rows = [(number, row) for number, row in enumerate(part.rows, 1) if row.flops]
    intensities = [1, peak / bandwidth / 2, 3 * peak / bandwidth, *(row.intensity for _, row in rows)]
    least = min(intensities) / 2.5
    rates = [peak, least * bandwidth, *(row.flops / row.seconds for _, row in rows)]
    across, up = (least, 2 * max(intensities)), (min(rates) / 2, 2.5 * max(rates))
    x, y = _log_scale(*across, left, right), _log_scale(*up, bottom, top)

    _add(svg, "text", part.title, x=left, y=22, font_size=14, font_weight=600)
    _add(svg, "text", limits.hardware, x=_WIDTH - 8, y=22, text_anchor="end")
    for value in _decades(*across):
        _rule(svg, x(value), top, x(value), bottom)
        _add(svg, "text", amount(value), x=x(value), y=bottom + 18, text_anchor="middle")
    for value in _decades(*up):
        _rule(svg, left, y(value), right, y(value))
        _add(svg, "text", amount(value), x=left - 8, y=y(value) + 4, text_anchor="end")
    _add(svg, "text", "FLOPs for each byte", x=(left + right) / 2, y=bottom + 40, text_anchor="middle")
    _add(svg, "text", "FLOP/s", transform=f"translate(14 {(top + bottom) / 2}) rotate(-90)", text_anchor="middle")

    start, ridge = (left, y(least * bandwidth)), (x(peak / bandwidth), y(peak))
    outline = " ".join(f"{a:.1f},{b:.1f}" for a, b in (start, ridge, (right, ridge[1])))
    _add(svg, "polygon", points=f"{outline} {right},{bottom} {left},{bottom}", fill_opacity=0.06)
    _add(svg, "polyline", points=outline, fill="none", stroke="currentColor", stroke_width=2)
    _add(svg, "text", f"{amount(peak, 'FLOP/s')} in {part.dtype}", x=right - 4, y=ridge[1] - 16, text_anchor="end")
    slope = math.degrees(math.atan2(ridge[1] - start[1], ridge[0] - start[0]))
    turned = f"translate({start[0]} {start[1]:.1f}) rotate({slope:.1f})"
    _add(svg, "text", amount(bandwidth, "B/s"), x=20, y=-9, transform=turned)

    shares = [row.count * row.seconds / part.op_seconds for _, row in rows]
    discs = [
        (x(row.intensity), y(row.flops / row.seconds), 3.5 + 11 * math.sqrt(share))
        for (_, row), share in zip(rows, shares, strict=True)
    ]
    for (_, row), (cx, cy, radius) in zip(rows, discs, strict=True):
        colour = COLOURS[row.bound]
        _explain(_add(svg, "circle", cx=cx, cy=cy, r=radius, fill=colour, fill_opacity=0.55, stroke=colour), row)
    taken = list(discs)
    for (number, _), disc in zip(rows, discs, strict=True):
        if number <= _MOST_ROWS:
            _number(svg, number, disc, taken)
    _legend(svg, part, right + 28, top + 8, bottom)
    return tostring(svg, "unicode")


def _number(
    svg: Element, number: int, disc: tuple[float, float, float], taken: list[tuple[float, float, float]]
) -> None:
    """Put a disc's number at the nearest free place below it, with a line to the disc's centre."""
    cx, cy, radius = disc
    for gap, degrees in product((11, 26, 42, 58), (90, 55, 125, 20, 160)):
        dx, dy = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        x, y = cx + (radius + gap) * dx, cy + (radius + gap) * dy
        if all(math.dist((x, y), other[:2]) >= other[2] + 8 for other in taken):
            break
    taken.append((x, y, 8))
    _rule(svg, cx, cy, x - 7 * dx, y - 7 * dy, 0.6)
    _add(svg, "text", str(number), x=x, y=y + 4, text_anchor="middle", font_weight=600)


def _legend(svg: Element, part: Pass, left: int, top: int, bottom: int) -> None:
    _add(svg, "text", "Share of roofline", x=_WIDTH - 8, y=top, text_anchor="end", font_weight=600)
    _add(svg, "text", "Op", x=left + 38, y=top, font_weight=600)
    for number, row in enumerate(part.rows[:_MOST_ROWS], 1):
        y = top + 25 * number
        _add(svg, "text", str(number), x=left + 14, y=y, text_anchor="end", font_weight=600)
        _add(svg, "circle", cx=left + 26, cy=y - 4, r=4.5, fill=COLOURS[row.bound])
        _add(_add(svg, "text", row.name, x=left + 38, y=y), "tspan", row.shape, dx=7, font_size=10, fill_opacity=0.8)
        _add(svg, "text", percent(row.roofline_share), x=_WIDTH - 8, y=y, text_anchor="end")
    for index, (bound, colour) in enumerate(COLOURS.items()):
        _add(svg, "circle", cx=left + 10 + 118 * index, cy=bottom + 36, r=4.5, fill=colour)
        _add(svg, "text", f"{bound}-bound", x=left + 20 + 118 * index, y=bottom + 40)


def timeline(part: Pass) -> str:
    """The ops end to end, on a lane for each row, under a bar for the whole graph."""
    left, right, pitch = 380, _WIDTH - 70, 20
    lanes = {row.key: index for index, row in enumerate(part.rows[:_MOST_ROWS])}
    totals = [("Whole graph", part.graph_seconds)] if part.graph_seconds else []
    totals.append(("Sum of ops", part.op_seconds))
    top = 14 + pitch * len(totals)
    bottom = top + pitch * min(len(part.rows), _MOST_ROWS + 1)
    svg, span = _canvas(bottom + 28, f"Timeline of {part.title}"), max(part.seconds, part.op_seconds)
    scale = (right - left) / span

    decade = 10.0 ** math.floor(math.log10(span / 8))
    tick = next(decade * factor for factor in (1, 2, 5, 10, 20) if span / (decade * factor) <= 8)
    for at in (tick * index for index in range(int(span / tick) + 1)):
        _rule(svg, left + at * scale, 4, left + at * scale, bottom + 4)
        _add(svg, "text", duration(at) if at else "0", x=left + at * scale, y=bottom + 19, text_anchor="middle")
    for index, (name, seconds) in enumerate(totals):
        y = 6 + pitch * index
        _add(svg, "text", name, x=28, y=y + 11, font_weight=600)
        _add(svg, "rect", x=left, y=y, width=seconds * scale, height=14, rx=2, fill_opacity=0.45)
        _add(svg, "text", duration(seconds), x=_WIDTH - 8, y=y + 11, text_anchor="end", font_weight=600)
    for index, row in enumerate(part.rows[:_MOST_ROWS]):
        y = top + pitch * index + 11
        _add(svg, "text", str(index + 1), x=18, y=y, text_anchor="end", font_weight=600)
        _add(_add(svg, "text", row.name, x=28, y=y), "tspan", row.shape, dx=7, font_size=10, fill_opacity=0.8)
        _add(svg, "text", duration(row.count * row.seconds), x=_WIDTH - 8, y=y, text_anchor="end")
    if len(part.rows) > _MOST_ROWS:
        _add(svg, "text", f"{len(part.rows) - _MOST_ROWS} more", x=28, y=bottom - pitch + 11)
    x = float(left)
    for op in part.ops:
        y, width = top + pitch * lanes.get(op.key, _MOST_ROWS), op.count * op.seconds * scale
        _explain(_add(svg, "rect", x=x, y=y, width=max(width, 0.6), height=14, fill=COLOURS[op.bound]), op)
        x += width
    return tostring(svg, "unicode")
