"""Reads the device allocator's statistics, and counts the OOMs that reach the script."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from time import perf_counter
from typing import Any

import torch

from otel_train.core.records import MemoryRecord, Record
from otel_train.probe.device.backend import DEVICE_TYPES, allocator_statistics


class Memory:
    """Takes readings. Only the script's threads may, since one can wait with the GIL held."""

    def __init__(self) -> None:
        self.records: deque[Record] = deque(maxlen=4096)
        self.device: torch.device | None = None
        self.is_on = False
        self._ooms = 0
        # The allocator's own counts that are accounted for, or are from before the run.
        self._known_ooms: dict[torch.device, int] = {}
        self._earlier_retries: dict[torch.device, int] = {}

    def start(self) -> None:
        self.is_on = True
        for kind in (kind for kind in DEVICE_TYPES if getattr(torch, kind).is_initialized()):
            for index in range(getattr(torch, kind).device_count()):
                statistics = allocator_statistics(device := torch.device(kind, index))
                self._known_ooms[device] = statistics.get("num_ooms", 0)
                self._earlier_retries[device] = statistics.get("num_alloc_retries", 0)

    def read(self, *, off_peak: bool) -> MemoryRecord | None:
        if not self.is_on or self.device is None:
            return None
        return self._append(self.device, off_peak)

    def allocated(self) -> int | None:
        """A reading that is not published."""
        if not self.is_on or self.device is None:
            return None
        allocated, _, _ = _sizes(allocator_statistics(self.device))
        return allocated.get("current")

    def counts_were_reset(self) -> None:
        for device in {*self._known_ooms, *filter(None, [self.device])}:
            statistics = allocator_statistics(device)
            for known, name in (
                (self._known_ooms, "num_ooms"),
                (self._earlier_retries, "num_alloc_retries"),
            ):
                known[device] = min(known.get(device, 0), statistics.get(name, 0))
        self.read(off_peak=True)

    def ran_out(self, *, in_allocator: bool) -> MemoryRecord | None:
        """An OOM is being raised into the script. Gives None if it is not a new one.

        The allocator's own count would not do. It includes OOMs that torch catches itself, as
        when cuDNN tries workspaces, and leaves out those of the driver and of other libraries.
        """
        kind = next((k for k in DEVICE_TYPES if getattr(torch, k).is_initialized()), None)
        if kind is None:
            return None
        module = getattr(torch, kind)
        is_new = not in_allocator
        for device in (torch.device(kind, index) for index in range(module.device_count())):
            count = allocator_statistics(device).get("num_ooms")
            # With no rise, the script has only made a copy of an earlier error.
            if count is None or count > self._known_ooms.get(device, 0):
                is_new, self._known_ooms[device] = True, count or 0
                self.device = self.device or (device if count else None)
        if not is_new:
            return None
        self._ooms += 1
        return self._append(self.device or torch.device(kind, module.current_device()), True)

    def _append(self, device: torch.device, off_peak: bool) -> MemoryRecord:
        statistics = allocator_statistics(device)
        properties = getattr(torch, device.type).get_device_properties(device)
        retries = statistics.get("num_alloc_retries")
        allocated, active, reserved = _sizes(statistics)
        record = MemoryRecord(
            read_at=perf_counter(),
            allocated_bytes=allocated.get("current"),
            reserved_bytes=reserved.get("current"),
            capacity_bytes=properties.total_memory,
            peak_allocated_bytes=allocated.get("peak"),
            peak_active_bytes=active.get("peak"),
            peak_reserved_bytes=reserved.get("peak"),
            ooms=self._ooms,
            alloc_retries=retries and max(retries - self._earlier_retries.get(device, 0), 0),
            off_peak=off_peak,
        )
        self.records.append(record)
        return record


def _sizes(statistics: Mapping[str, Any]) -> tuple[Mapping[str, int], ...]:
    """The allocated, active and reserved bytes, each with its "current" and its "peak"."""
    return (
        statistics.get("allocated_bytes", {}).get("all", {}),
        statistics.get("active_bytes", {}).get("all", {}),
        statistics.get("reserved_bytes", {}).get("all", {}),
    )
