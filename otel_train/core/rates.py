"""Rates, MFU and the median loss. Every view of a run gets them here."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

# Wherever a "median loss" is shown, it is that of the last this many finite losses.
MEDIAN_LOSS_STEPS = 20
AMOUNTS = ("tokens", "samples", "flops")
# Not every step has each amount, so each is summed beside the time of the steps that do.
_SECONDS = {name: f"{name} seconds" for name in AMOUNTS}


def timed_amounts(seconds: float, amounts: Mapping[str, float | None]) -> dict[str, float]:
    """What one step adds to the sums that `rates` reads."""
    added = {"seconds": seconds}
    for name, its_seconds in _SECONDS.items():
        if seconds and (amount := amounts.get(name)) is not None:
            added[name], added[its_seconds] = amount, seconds
    return added


def rates(
    total: Callable[[str], Any], peak_flops: Any = None, overdue_seconds: float = 0.0
) -> dict[str, Any]:
    """Each known amount per second, and the MFU. The values may be numbers or arrays of them.

    `total` gives the sum of one of `timed_amounts`' keys, or None. `overdue_seconds` is the time
    of a step that has yet to end.
    """
    found = {}
    for name, its_seconds in _SECONDS.items():
        if (amount := total(name)) is not None:
            found[f"{name}_per_second"] = amount / (total(its_seconds) + overdue_seconds)
    if peak_flops is not None and "flops_per_second" in found:
        found["mfu"] = found["flops_per_second"] / peak_flops
    return found
