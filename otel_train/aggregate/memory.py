"""Allocator readings as gauges and counters that survive resets by the script."""

from __future__ import annotations

from typing import Any

from otel_train import messages
from otel_train.aggregate.window import WINDOW_SECONDS, Window
from otel_train.records import MemoryRecord

_PEAKS = ("peak_allocated_bytes", "peak_active_bytes", "peak_reserved_bytes")
_LEVELS = ("allocated_bytes", "reserved_bytes", "capacity_bytes")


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

    def add(self, record: MemoryRecord) -> None:
        if self._levels is None or not record.off_peak:
            self._levels = record
        self._peaks.add(record.read_at, {name: getattr(record, name) for name in _PEAKS})
        ooms, retries = self._ooms.update(record.ooms), self._retries.update(record.alloc_retries)
        if ooms:
            self._oom_seen_at = record.read_at
            self._warn("ran out of memory", record)
        elif retries:
            self._warn("had to empty its cache to allocate, which is slow", record)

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
