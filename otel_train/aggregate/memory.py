"""Allocator readings as gauges and counters that survive resets by the script."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import Any

from otel_train.aggregate.growth import Trend
from otel_train.aggregate.window import WINDOW_SECONDS, Window
from otel_train.core import messages
from otel_train.core.memory import PartsRecord
from otel_train.core.records import MemoryRecord

_PEAKS = ("peak_allocated_bytes", "peak_active_bytes", "peak_reserved_bytes")
_LEVELS = ("allocated_bytes", "reserved_bytes", "capacity_bytes")
_REPEAT_SECONDS = 1.0


class _Rising:
    """A count that only rises, made from one that may be set back to 0."""

    def __init__(self) -> None:
        self.total: int | None = None
        self._last = 0

    def update(self, reading: int | None) -> int:
        if reading is None:
            return 0
        rise = reading - self._last if reading >= self._last else reading
        self._last = reading
        self.total = (self.total or 0) + rise
        return rise


class MemoryTotals:
    def __init__(self) -> None:
        self._ooms = _Rising()
        self._retries = _Rising()
        self._peaks = Window()
        self._levels: MemoryRecord | None = None
        self._oom_seen_at = float("-inf")
        self._fatal_after: float | None = None
        self._warned_at: dict[str, float] = {}
        self._parts = PartsRecord(0.0, -1, {})
        self._trends: dict[str, Trend] = defaultdict(Trend)
        # The allocator's peak now and when the parts were last read, and a step's high point.
        self._peak = self._earlier_peak = self._high_point = 0

    def add(self, record: MemoryRecord) -> None:
        if self._levels is None or self._levels.off_peak or not record.off_peak:
            self._levels = record
        self._peaks.add(record.read_at, {name: getattr(record, name) for name in _PEAKS})
        self._peak = record.peak_allocated_bytes or 0
        parts = self._parts
        is_later = record.read_at - parts.read_at >= _REPEAT_SECONDS
        if is_later and record.off_peak and record.allocated_bytes == parts.allocated_bytes:
            self.add_parts(replace(parts, read_at=record.read_at))  # which may end a growth
        ooms, retries = self._ooms.update(record.ooms), self._retries.update(record.alloc_retries)
        if ooms:
            self._oom_seen_at = record.read_at
        elif retries:
            self._warn("had to empty its cache to allocate, which is slow", record)

    def add_parts(self, record: PartsRecord) -> None:
        self._parts = record
        # A peak that has not risen may be from long ago.
        has_risen, self._earlier_peak = self._peak > self._earlier_peak, self._peak
        self._high_point = (
            self._peak if has_risen else min(sum(record.part_bytes.values()), self._peak)
        )
        for part, count in record.part_bytes.items():
            self._trends[part].add(record.read_at, count)

    def _growth(self) -> dict[str, dict[str, float]]:
        """Of the part that grows fastest. The time left allows for all that grow."""
        rates = {p: rate for p, trend in self._trends.items() if (rate := trend.per_second)}
        capacity = self._levels and self._levels.capacity_bytes
        if not rates or not capacity:
            return {}
        part = max(rates, key=rates.__getitem__)
        seconds = max(capacity - self._high_point, 0) / sum(rates.values())
        return {"memory_growth": {part: rates[part]}, "memory_seconds_left": {part: seconds}}

    def _part_bytes(self) -> dict[str, int]:
        levels, parts = self._levels, self._parts.part_bytes
        if not (parts and levels and levels.reserved_bytes and levels.allocated_bytes):
            return dict(parts)
        return {**parts, "cache": levels.reserved_bytes - levels.allocated_bytes}

    def count_fatal_oom(self, last_step_at: float) -> None:
        self._fatal_after = last_step_at

    def values(self, now: float) -> dict[str, Any]:
        self._peaks.advance(now)
        ooms = self._ooms.total
        # If the allocator has counted one since the last step, that is the fatal one.
        if self._fatal_after is not None and self._oom_seen_at < self._fatal_after:
            ooms = (ooms or 0) + 1
        return {
            **{name: getattr(self._levels, name, None) for name in _LEVELS},
            **{name: self._peaks.maximum(name) for name in _PEAKS},
            "ooms": ooms,
            "alloc_retries": self._retries.total,
            "memory_part_bytes": self._part_bytes(),
            **self._growth(),
        }

    def _warn(self, event: str, record: MemoryRecord) -> None:
        # A retry storm raises the count at every reading. It gets one line, not one a second.
        last = self._warned_at.get(event)
        self._warned_at[event] = record.read_at
        if last is not None and record.read_at - last < WINDOW_SECONDS:
            return
        figures = {
            "allocated": record.allocated_bytes,
            "peak": record.peak_allocated_bytes,
            "reserved": record.reserved_bytes,
            "capacity": record.capacity_bytes,
        }
        sizes = [f"{name} {n / 2**30:.2f} GiB" for name, n in figures.items() if n is not None]
        counts = f"{self._ooms.total or 0} OOMs and {self._retries.total or 0} retries so far"
        messages.warn(f"the device {event}: {', '.join([*sizes, counts])}.")
