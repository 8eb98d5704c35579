"""Chooses the peak FLOP/s that MFU is measured against."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import NamedTuple

from otel_train.core import peaks
from otel_train.core.events import Forward
from otel_train.core.faults import Faults
from otel_train.core.records import Facts
from otel_train.core.work import Precision
from otel_train.interpret.flops import StepFlops

_MAX_EXCESS_SECONDS = 120.0  # no rate looks further back
_UNSEEN_SAVINGS = "whether the model skips work, as with sparse attention"
_listed_peak = functools.lru_cache(64)(peaks.peak_flops)


class Peak(NamedTuple):
    dtype: str | None
    flops: float | None = None
    source: str | None = None


def find_peak(forwards: list[Forward], facts: Facts, given: float | None) -> Peak:
    dtype = None
    if (precision := _precision(forwards)) is not None:
        allows_tf32 = facts.tf32_convolutions if precision.convolutional else facts.tf32_matmuls
        dtype = "tf32" if precision.dtype == "float32" and allows_tf32 else precision.dtype
    if given is not None:
        return Peak(dtype, given, "argument")
    if dtype is None or facts.device is None or facts.device_count > 1:
        return Peak(dtype)
    listed = _listed_peak(facts.device, dtype, facts.compute_units)
    return Peak(dtype) if listed is None else Peak(dtype, listed, "table")


class PeakLimit:
    """Withholds a listed peak for as long as any stretch of steps up to now has gone over it."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        # How much longer the device would have needed for the steps' FLOPs than they took.
        self._excess_seconds = 0.0

    def check(
        self, peak: Peak, flops: StepFlops | None, seconds: float | None, device: str | None
    ) -> Peak:
        if flops is not None and seconds and peak.flops:
            excess = (flops.total - flops.maybe_masked) / peak.flops - seconds
            self._excess_seconds = min(max(self._excess_seconds + excess, 0.0), _MAX_EXCESS_SECONDS)
            if excess > 0:
                mfu = flops.total / peak.flops / seconds
                check = "flops_per_token=" if flops.source == "argument" else _UNSEEN_SAVINGS
                self._faults.unknown(
                    "over the peak",
                    f"No MFU while it is over 100%: a step came to {mfu:.0%} of the peak of "
                    f"{device} in {peak.dtype}. Check that dtype, the layout and {check}. "
                    "To show it anyway, pass peak_flops=.",
                )
        return Peak(peak.dtype) if self._excess_seconds else peak


def why_no_peak(facts: Facts, dtype: str | None) -> str:
    if facts.device == "cpu":
        return "No MFU: that is normal on a CPU, which has no listed peak. peak_flops= gives one."
    if facts.device_count > 1:
        cause = f"the peak of {facts.device_count} devices together is not known"
    elif dtype is None:
        cause = "the dtype that the matmuls run in could not be found out"
    else:
        units = f" with {facts.compute_units} compute units" if facts.compute_units else ""
        cause = f"the peak of {facts.device or 'an unknown device'}{units} in {dtype} is not known"
    return f"No MFU: {cause}. Pass peak_flops=."


def _precision(forwards: list[Forward]) -> Precision | None:
    """That of most of the FLOPs. Calls that could not be counted must all agree."""
    if len(forwards) == 1 and len(forwards[0].counts) == 1:
        return forwards[0].counts[0].precision
    counts = [count for forward in forwards for count in forward.counts]
    flops: dict[Precision | None, float] = defaultdict(float)
    for count in counts:
        if count.work is None:
            found = {count.precision for count in counts} - {None}
            return found.pop() if len(found) == 1 else None
        flops[count.precision] += count.work.total
    return max(flops, key=flops.__getitem__, default=None)
