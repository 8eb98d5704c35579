"""Numbers at a size that people read. What is unknown is a dash."""

from __future__ import annotations

UNKNOWN = "-"


def scaled(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    for prefix in ("", "k", "M", "G", "T", "P"):
        if abs(value) < 999.5:
            return f"{value:.3g}{prefix}"
        value /= 1000
    return f"{value:.3g}E"


def whole(value: float | None) -> str:
    return UNKNOWN if value is None else f"{value:,.0f}"


def loss(value: float | None) -> str:
    if value is None:
        return UNKNOWN
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e4 else f"{value:.3g}"


def percent(ratio: float | None) -> str:
    return UNKNOWN if ratio is None else f"{ratio:.1%}"
