"""A pass in words and cells, which the terminal and the page share."""

from warpnet.profiler.records import Ceilings, OpProfile, Pass
from warpnet.profiler.units import amount, counted, duration, percent

HEADINGS = ("#", "Op", "Shape", "Runs", "Each", "Time", "FLOPs", "Bytes", "FLOP/B", "Bound", "Roofline", "Kernels")
_WORDS = ("Op", "Shape", "Bound", "Kernels")


def cells(part: Pass, number: int, row: OpProfile) -> list[str]:
    """One for each of `HEADINGS`."""
    return [
        *(str(number), row.name, row.shape, f"{row.count:,}", duration(row.seconds)),
        *(percent(row.count * row.seconds / part.op_seconds), amount(row.flops), amount(row.bytes, "B")),
        *(amount(row.intensity), row.bound, percent(row.roofline_share), ", ".join(row.kernels)),
    ]


def heading(part: Pass) -> str:
    """The pass's title, and how many calls it stands for."""
    return part.title + (f" (the first of {counted(part.calls, 'call')} of about this size)" if part.calls > 1 else "")


def describe(limits: Ceilings) -> str:
    """A device's ceilings in one line."""
    flops = (f"{amount(rate, 'FLOP/s')} in {dtype}" for dtype, rate in limits.flops_per_second.items())
    rest = amount(limits.bytes_per_second, "B/s"), f"{duration(limits.launch_seconds)} a launch"
    return f"Ceilings of {limits.device} ({limits.hardware}): {', '.join((*flops, *rest))}"


def text(part: Pass) -> str:
    """The pass as a terminal shows it."""
    rows = [list(HEADINGS), *(cells(part, number, row) for number, row in enumerate(part.rows, 1))]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if name in _WORDS else cell.rjust(width)
            for cell, width, name in zip(row, widths, HEADINGS, strict=True)
        ).rstrip()
        for row in rows
    ]
    whole = "" if part.graph_seconds is None else f"; whole graph {duration(part.graph_seconds)}"
    flops = f"{amount(part.flops / part.seconds, 'FLOP/s')}, {percent(part.flop_utilisation)} of the ceiling"
    moved = f"{amount(part.bytes / part.seconds, 'B/s')}, {percent(part.bandwidth_utilisation)}"
    totals = f"Sum of ops {duration(part.op_seconds)}{whole}. Compute {flops}; memory {moved}."
    return "\n".join([heading(part), *lines, totals, describe(part.ceilings)])
