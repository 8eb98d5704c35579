"""The one interface through which an accelerator is touched. No call here waits for its work."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from typing import Any

import torch

from otel_train.probe.compat import private

DEVICE_TYPES = ("cuda", "xpu")
DEFAULT_STREAM = 0  # its id


class Device:
    """A CUDA, ROCm or XPU device on which the script has a context. Its threads use it."""

    def __init__(self, device: torch.device) -> None:
        self.place = device
        self._module = module = getattr(torch, device.type)
        properties = module.get_device_properties(device)
        self.name: str = properties.name
        self.is_nvidia = device.type == "cuda" and not torch.version.hip
        is_amd = device.type == "cuda" and not self.is_nvidia
        self.compute_units: int | None = properties.multi_processor_count if is_amd else None
        # With the prefix that NVML and dcgm-exporter give it.
        uuid = getattr(properties, "uuid", None)
        prefix = "GPU-" if self.is_nvidia else ""
        self.uuid = None if uuid is None else prefix + str(uuid).removeprefix("GPU-")
        self.capturing: Callable[[], bool] = getattr(module, "is_current_stream_capturing", bool)
        self.current_stream = private.stream_reader(device)

    def selected(self) -> Any:
        """A context manager that makes it the calling thread's current device."""
        return self._module.device(self.place)


def open_device(device: torch.device) -> Device | None:
    return Device(device) if device.type in DEVICE_TYPES else None


def is_capturing(device_type: str) -> bool:
    """Whether this thread's stream is capturing a graph, which nothing of ours may join."""
    ask = getattr(getattr(torch, device_type), "is_current_stream_capturing", None)
    return ask is not None and bool(ask())


def allocator_statistics(device: torch.device) -> Mapping[str, Any]:
    """It holds the GIL while it waits for the allocator, so only the script's threads call it."""
    module = getattr(torch, device.type)
    # memory_stats and its siblings each flatten the whole of this.
    statistics: Mapping[str, Any] = module.memory_stats_as_nested_dict(device)
    if device.type == "cuda" and module.get_allocator_backend() != "native":
        # cudaMallocAsync keeps neither count, and reports 0 for both.
        return {k: v for k, v in statistics.items() if k not in ("num_ooms", "num_alloc_retries")}
    return statistics


def free_in_private_pools(device: torch.device | None) -> int:
    """The bytes that CUDA graphs keep for their replays. It is slow: it visits every block."""
    if device is None or device.type != "cuda" or torch.cuda.get_allocator_backend() != "native":
        return 0
    own = (segment for segment in torch.cuda.memory_snapshot() if segment["device"] == device.index)
    return sum(s["total_size"] - s["allocated_size"] for s in own if any(s["segment_pool_id"]))


def keep_for_good(resource: Any) -> Any:
    """Freeing it would call the device, which complains after an error and aborts after a fork."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource


def is_device_error(error: BaseException) -> bool:
    return str(error).startswith(("CUDA error", "HIP error", "CUDA driver error"))
