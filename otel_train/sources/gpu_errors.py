"""Waits for NVML to report an XID error on the rank's card, or that the card has gone."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from functools import partial
from typing import Any

from otel_train.core.faults import Faults
from otel_train.core.incidents import Incident
from otel_train.core.records import Facts
from otel_train.core.sources import Source
from otel_train.core.threads import start_thread
from otel_train.sources.nvml import obstacle

_WAIT_SECONDS = 2.0
_FALLEN_OFF_BUS = 79
# Those that a program's own kernels usually cause.
_SOFTWARE_XIDS = {
    13: "an exception in a kernel, such as an index out of range",
    31: "a page fault, as from an illegal memory address",
    43: "a fault in the program, on which the GPU stopped its work",
    45: "a clean-up after the program was ended, or after another error",
}
_HARDWARE_XIDS = {
    48: "a double-bit ECC error",
    61: "a warning from the GPU's microcontroller",
    62: "a halt of the GPU's microcontroller",
    63: "a bad row of memory, which is to be remapped",
    64: "a bad row of memory, which could not be remapped",
    74: "an NVLink error",
    _FALLEN_OFF_BUS: "a GPU that has fallen off the bus",
    92: "a high rate of single-bit ECC errors",
    94: "an ECC error that was contained to one program",
    95: "an ECC error that could not be contained",
    109: "a timeout in a context switch",
    119: "a timeout in the GPU's system processor",
    120: "an error in the GPU's system processor",
    140: "an ECC error that could not be recovered from",
}


def _incident(xid: int | None) -> Incident:
    """With no code, the card has gone."""
    meaning, summary = None, "The card is gone: NVML can no longer reach it."
    if xid is not None:
        meaning = _SOFTWARE_XIDS.get(xid) or _HARDWARE_XIDS.get(xid)
        summary = f"The card reported XID {xid}" + (f", which means {meaning}." if meaning else ".")
    is_known = xid is None or meaning is not None
    evidence = {
        "xid": xid,
        "meaning": meaning,
        "is_hardware": xid not in _SOFTWARE_XIDS if is_known else None,
        "is_gone": xid in (None, _FALLEN_OFF_BUS),
    }
    return Incident("gpu_error", None, summary, time.time(), evidence, cause=str(xid or "gone"))


class GpuErrors(Source):
    """Its thread may be lost in the driver. The source of GPU health says if NVML fails."""

    def __init__(self, faults: Faults) -> None:
        self._found: deque[Incident] = deque(maxlen=64)
        self._has_started = False
        self._stopping = threading.Event()

    def poll(self, facts: Facts) -> None:
        if self._has_started or not facts.on_accelerator:
            return
        self._has_started = True
        if facts.gpu_uuid and obstacle(facts.device, facts.gpu_uuid) is None:
            start_thread("otel-train-xid", partial(self._run, facts.gpu_uuid))

    def values(self) -> dict[str, Any]:
        return {}

    def take_incidents(self) -> list[Incident]:
        return [self._found.popleft() for _ in range(len(self._found))]

    def close(self) -> None:
        self._stopping.set()

    def _run(self, uuid: str) -> None:
        with contextlib.suppress(Exception):
            import pynvml

            try:
                pynvml.nvmlInit()
                self._watch(pynvml, pynvml.nvmlDeviceGetHandleByUUID(uuid))
            except pynvml.NVMLError_GpuIsLost:
                self._found.append(_incident(None))

    def _watch(self, nvml: Any, card: Any) -> None:
        events = None
        with contextlib.suppress(nvml.NVMLError):  # as in WSL, or in some virtual machines
            created = nvml.nvmlEventSetCreate()
            nvml.nvmlDeviceRegisterEvents(card, nvml.nvmlEventTypeXidCriticalError, created)
            events = created
        while not self._stopping.wait(_WAIT_SECONDS if events is None else 0.05):
            with contextlib.suppress(nvml.NVMLError_Timeout):
                if events is not None:
                    event = nvml.nvmlEventSetWait_v2(events, int(1000 * _WAIT_SECONDS))
                    self._found.append(_incident(event.eventData))
            # Any call on a card that has gone says so.
            with contextlib.suppress(nvml.NVMLError_NotSupported, nvml.NVMLError_NoPermission):
                nvml.nvmlDeviceGetUtilizationRates(card)
            self.cpu_seconds = time.thread_time()
        if events is not None:
            nvml.nvmlEventSetFree(events)


SOURCE = GpuErrors
