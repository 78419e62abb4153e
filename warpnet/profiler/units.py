"""Figures as people read them."""


def _scaled(value: float, units: tuple[str, ...]) -> str:
    """Three digits, in the first of `units`, each a thousand times the last, that keeps the number under 1000."""
    for unit in units:
        if value < 999.5 or unit == units[-1]:
            break
        value /= 1000
    return f"{value:.3g} {unit}".strip() if value < 999.5 else f"{value:,.0f} {unit}"


def duration(seconds: float) -> str:
    """As in 1.25 ms."""
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s"))


def amount(value: float, unit: str = "") -> str:
    """As in 3.1 GB/s."""
    return _scaled(value, tuple(prefix + unit for prefix in ("", "k", "M", "G", "T", "P")))


def percent(share: float) -> str:
    """As in 85% or 0.4%."""
    return f"{share:.0%}" if share >= 0.0995 else f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    """As in 1 token or 2,048 tokens."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
