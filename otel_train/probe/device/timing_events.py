"""Two ways to put an event in a device's queue, and to ask whether and when it was passed."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, Protocol

import torch

from otel_train.probe.compat import private
from otel_train.probe.device.backend import keep_for_good

NOT_READY = 600
_RELAXED_CAPTURE = 2


class TimingEvents(Protocol):
    """The events of one device. Each method raises RuntimeError if the device has failed."""

    # A faster `record`, for a thread whose current device is the events' own. It may give an
    # error's code, where `record` would raise.
    record_here: Callable[[Any, Any], int | None]
    current_index: Callable[[], int]

    def current_stream(self) -> Any:
        """The calling thread's, in the form that `record` takes."""

    def create(self) -> Any: ...

    def record(self, event: Any, stream: Any) -> None: ...

    def has_passed(self, event: Any) -> bool: ...

    def seconds_between(self, first: Any, last: Any) -> float | None:
        """None unless the device has passed both."""


class TorchEvents:
    """For any device, and only on the script's threads: a query could spoil a graph's capture."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.record_here: Callable[[Any, Any], int | None] = torch.Event.record
        self.current_index: Callable[[], int] = getattr(torch, device.type).current_device

    def current_stream(self) -> Any:
        return getattr(torch, self._device.type).current_stream(self._device)

    def create(self) -> Any:
        """Unlike torch.cuda.Event, this kind is recorded with no other call to the device."""
        return keep_for_good(torch.Event(self._device, enable_timing=True))

    def record(self, event: Any, stream: Any) -> None:
        event.record(stream)

    def has_passed(self, event: Any) -> bool:
        return bool(event.query())

    def seconds_between(self, first: Any, last: Any) -> float | None:
        return first.elapsed_time(last) / 1000 if last.query() else None


class RuntimeEvents:
    """Calls the CUDA runtime that torch has loaded, and lets go of the GIL in each call.

    Once a launch queue is full, as in a hang, any of these calls may block. torch's own would then
    hold the GIL, and the rank would fall silent. Only one thread at a time may ask for a time.
    """

    def __init__(self, index: int) -> None:
        """Raises AttributeError if this torch keeps its runtime to itself."""
        self._index = index
        self.current_index = private.cuda_device_reader()
        self._runtime = runtime = ctypes.CDLL(None)
        self.record_here: Callable[[Any, Any], int | None] = runtime.cudaEventRecord
        self._query, self._elapsed = runtime.cudaEventQuery, runtime.cudaEventElapsedTime
        self._milliseconds = ctypes.c_float()
        self._answer = ctypes.byref(self._milliseconds)

    def prepare_thread(self) -> None:
        """For a thread of our own. Any other first call could make a context on device 0."""
        self._is_ready(self._runtime.cudaSetDevice(self._index))
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        self._is_ready(self._runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode)))

    def wait_for_driver(self) -> None:
        """Return once the driver answers about an event, which a blocked launch can put off."""
        self.has_passed(event := self.create())
        self._is_ready(self._runtime.cudaEventDestroy(event))

    def current_stream(self) -> ctypes.c_void_p:
        return ctypes.c_void_p(torch.cuda.current_stream(self._index).cuda_stream)

    def create(self) -> ctypes.c_void_p:
        event = ctypes.c_void_p()
        with torch.cuda.device(self._index):
            self._is_ready(self._runtime.cudaEventCreate(ctypes.byref(event)))
        return event

    def record(self, event: ctypes.c_void_p, stream: ctypes.c_void_p) -> None:
        # The default stream's handle stands for that of the thread's current device.
        with torch.cuda.device(self._index):
            self._is_ready(self.record_here(event, stream))

    def has_passed(self, event: ctypes.c_void_p) -> bool:
        return self._is_ready(self._query(event))

    def seconds_between(self, first: ctypes.c_void_p, last: ctypes.c_void_p) -> float | None:
        if code := self._elapsed(self._answer, first, last):
            self._is_ready(code)
            return None
        return self._milliseconds.value / 1000

    def _is_ready(self, code: int | None) -> bool:
        if code:
            self._runtime.cudaGetLastError()  # or the script's next launch would report it
            if code != NOT_READY:
                raise RuntimeError(f"CUDA error {code}")
        return not code
