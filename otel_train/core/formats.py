"""Numbers at a size that people read. What is unknown is a dash."""

from __future__ import annotations

from collections.abc import Iterable

UNKNOWN = "-"


def scaled(value: float | None, unit: str = "") -> str:
    if value is None:
        return UNKNOWN
    gap = " " if unit else ""
    for prefix in ("", "k", "M", "G", "T", "P"):
        if abs(value) < 999.5:
            return f"{value:.3g}{gap}{prefix}{unit}"
        value /= 1000
    return f"{value:.3g}{gap}E{unit}"


def whole(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def loss(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e4 else f"{value:.3g}"


def percent(ratio: float | None) -> str:
    return UNKNOWN if ratio is None else f"{ratio:.1%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return UNKNOWN
    if 0 < seconds < 0.00995:
        return f"{seconds * 1000:.{1 if seconds >= 0.001 else 2}f} ms"
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    if minutes < 100:
        return f"{minutes} min"
    return f"{minutes / 60:.1f} h" if minutes < 48 * 60 else f"{minutes / 1440:.1f} d"


def printable(text: str) -> str:
    """Labels come from the network, and must not drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def listed(parts: Iterable[str], more: int = 0) -> str:
    """`more` is how many have been left out."""
    *others, last = [*parts, f"{more:,} more"] if more > 0 else parts
    return f"{', '.join(others)} and {last}" if others else last
