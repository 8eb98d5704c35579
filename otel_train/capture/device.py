"""The one interface through which an accelerator is touched. No call here waits for it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol

import torch


class Event(Protocol):
    def record(self, stream: Any) -> None: ...
    def query(self) -> bool: ...
    def elapsed_time(self, end_event: Any) -> float: ...


class Device(Protocol):
    name: str
    uuid: str | None
    capacity_bytes: int | None

    def capturing(self) -> bool:
        """Whether a graph is being captured, when no copy, event or query may be made."""

    def stream(self) -> Any:
        """The calling thread's current stream."""

    def event(self) -> Event: ...

    def pinned(self, count: int) -> torch.Tensor:
        """Host memory for `count` float64 values."""

    def copy(self, slot: torch.Tensor, value: torch.Tensor) -> None:
        """Queue a copy into pinned memory on the current stream."""

    def allocator_statistics(self) -> Mapping[str, Any]: ...


class TorchDevice:
    """A CUDA, ROCm or XPU device, through its module in torch."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = getattr(torch, device.type)
        properties = self._module.get_device_properties(device)
        self.name: str = properties.name
        self.capacity_bytes: int | None = properties.total_memory
        uuid = getattr(properties, "uuid", None)
        # With the prefix that NVML and dcgm-exporter give it.
        nvidia = device.type == "cuda" and not torch.version.hip
        self.uuid = (
            None if uuid is None else f"GPU-{uuid}" if nvidia else str(uuid).removeprefix("GPU-")
        )
        self.capturing = getattr(self._module, "is_current_stream_capturing", lambda: False)

    def stream(self) -> Any:
        return self._module.current_stream(self._device)

    def event(self) -> Event:
        event: Event = self._module.Event(enable_timing=True)
        return event

    def pinned(self, count: int) -> torch.Tensor:
        # Pinning makes a context on the current device, which need not be ours.
        with self._module.device(self._device):
            return torch.zeros(count, dtype=torch.float64, device="cpu", pin_memory=True)

    def copy(self, slot: torch.Tensor, value: torch.Tensor) -> None:
        slot.copy_(value, non_blocking=True)

    def allocator_statistics(self) -> Mapping[str, Any]:
        # memory_stats and its siblings each flatten the whole of this.
        statistics: Mapping[str, Any] = self._module.memory_stats_as_nested_dict(self._device)
        if self._device.type == "cuda" and self._module.get_allocator_backend() != "native":
            # cudaMallocAsync keeps neither count, and reports 0 for both.
            return {
                k: v for k, v in statistics.items() if k not in ("num_ooms", "num_alloc_retries")
            }
        return statistics


def open_device(device: torch.device) -> Device | None:
    """Only for a device that holds a tensor of the script's, and so has a context already."""
    return TorchDevice(device) if device.type in ("cuda", "xpu") else None
