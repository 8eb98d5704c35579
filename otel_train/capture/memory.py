"""Reads the device allocator's statistics, about once a second."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from threading import Lock
from time import perf_counter
from typing import Any

import torch

from otel_train.capture import device as devices
from otel_train.capture.device import Device
from otel_train.capture.patches import Patches
from otel_train.records import MemoryRecord

INTERVAL_SECONDS = 1.0
# With no forward for this long, as in a hang or before the first step, another thread reads.
_IDLE_SECONDS = 1.5

# The bindings behind every public way to reset the statistics.
_PEAK_RESETS = (
    "_cuda_resetPeakMemoryStats",
    "_xpu_resetPeakMemoryStats",
    "_accelerator_resetPeakStats",
)
_COUNT_RESETS = (
    "_cuda_resetAccumulatedMemoryStats",
    "_xpu_resetAccumulatedMemoryStats",
    "_accelerator_resetAccumulatedStats",
)


class Memory:
    def __init__(self, patches: Patches) -> None:
        self.device: Device | None = None
        self.records: deque[MemoryRecord] = deque(maxlen=4096)
        self._read_at = self._sampled_at = float("-inf")
        self._in_order = Lock()
        self._read = patches.guard(self._read_statistics, "device")
        # What a reset wipes is read just before it, or a peak between two readings would be lost.
        for name in _PEAK_RESETS:
            patches.wrap(torch._C, name, before=lambda *_: self._read(True))
        for name in _COUNT_RESETS:
            patches.wrap(torch._C, name, before=lambda *_: self._read(True), after=self._zeroed)

    def adopt(self, candidates: list[torch.device]) -> None:
        """Before the first forward: an OOM may come as soon as the model starts to move."""
        self.device = self.device or next(filter(None, map(devices.open_device, candidates)), None)

    def after_forward(self) -> None:
        if self.device is not None and perf_counter() - self._sampled_at >= INTERVAL_SECONDS:
            self._sampled_at = perf_counter()
            self._read(False)

    def while_idle(self, *, final: bool = False) -> None:
        now = perf_counter()
        if final or now - self._read_at >= _IDLE_SECONDS:
            # In a long step the levels stay those of its forward; with no steps they move on.
            self._read(now - self._sampled_at < 120)

    def _zeroed(self, *_: Any) -> None:
        self._read(True)

    def _read_statistics(self, off_peak: bool) -> None:
        if self.device is not None:
            with self._in_order:  # a reading that overtook a reset would be counted twice
                self._append(self.device, off_peak)

    def _append(self, device: Device, off_peak: bool) -> None:
        self._read_at = perf_counter()
        statistics = device.allocator_statistics()
        self.records.append(
            MemoryRecord(
                read_at=self._read_at,
                allocated_bytes=_bytes(statistics, "allocated_bytes", "current"),
                reserved_bytes=_bytes(statistics, "reserved_bytes", "current"),
                capacity_bytes=device.capacity_bytes,
                peak_allocated_bytes=_bytes(statistics, "allocated_bytes", "peak"),
                peak_active_bytes=_bytes(statistics, "active_bytes", "peak"),
                peak_reserved_bytes=_bytes(statistics, "reserved_bytes", "peak"),
                ooms=statistics.get("num_ooms"),
                alloc_retries=statistics.get("num_alloc_retries"),
                off_peak=off_peak,
            )
        )


def _bytes(statistics: Mapping[str, Any], kind: str, figure: str) -> int | None:
    value: int | None = statistics.get(kind, {}).get("all", {}).get(figure)
    return value
