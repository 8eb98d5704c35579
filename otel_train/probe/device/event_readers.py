"""Two ways to ask whether the device has passed an event, and when."""

from __future__ import annotations

import ctypes
from typing import Any, Protocol

_NOT_READY = 600
_RELAXED_CAPTURE = 2


class EventReader(Protocol):
    """Each method raises RuntimeError if the device has failed."""

    def has_passed(self, event: Any) -> bool: ...

    def seconds_between(self, first: Any, last: Any) -> float | None:
        """None unless the device has passed both."""


class TorchReader:
    """For any device, and only on the script's threads: a query could spoil a graph's capture."""

    def has_passed(self, event: Any) -> bool:
        return bool(event.query())

    def seconds_between(self, first: Any, last: Any) -> float | None:
        return first.elapsed_time(last) / 1000 if last.query() else None


class RuntimeReader:
    """Asks the CUDA runtime that torch has loaded, which takes one call where torch takes three.

    It can also ask without the GIL, and in a mode that spoils no capture, so that another thread
    can see where the device is while the training thread is blocked.
    """

    def __init__(self, *, holds_gil: bool) -> None:
        """Raises AttributeError if this torch keeps its runtime to itself."""
        self._runtime = runtime = (ctypes.PyDLL if holds_gil else ctypes.CDLL)(None)
        self._query, self._elapsed = runtime.cudaEventQuery, runtime.cudaEventElapsedTime
        self._query.argtypes = [ctypes.c_void_p]
        self._elapsed.argtypes = [ctypes.c_void_p] * 3
        self._milliseconds = ctypes.c_float()
        self._answer = ctypes.addressof(self._milliseconds)

    def enter(self, device_index: int) -> None:
        """Prepare a thread of our own. Any other first call could make a context on device 0."""
        self._is_ready(self._runtime.cudaSetDevice(device_index))
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        self._is_ready(self._runtime.cudaThreadExchangeStreamCaptureMode(ctypes.byref(mode)))

    def has_passed(self, event: Any) -> bool:
        return self._is_ready(self._query(event.event_id))

    def seconds_between(self, first: Any, last: Any) -> float | None:
        is_known = self._is_ready(self._elapsed(self._answer, first.event_id, last.event_id))
        return self._milliseconds.value / 1000 if is_known else None

    def _is_ready(self, code: int) -> bool:
        if code:
            self._runtime.cudaGetLastError()  # or the script's next launch would report it
            if code != _NOT_READY:
                raise RuntimeError(f"CUDA error {code}")
        return not code
