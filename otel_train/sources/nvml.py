"""A GPU's power, temperature and health from NVML, read on a thread of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from otel_train.core import messages
from otel_train.core.faults import Faults
from otel_train.core.records import Facts
from otel_train.core.sources import Source
from otel_train.core.threads import start_thread

INTERVAL_SECONDS = 2.0
# A driver call may block for good. A reading this old is withdrawn.
STALE_SECONDS = 10.0
# The power cap is a busy card's normal state; the others are worth an alert.
THROTTLE_REASONS = {
    "power_cap": 0x04,
    "hw_slowdown": 0x08,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "power_brake": 0x80,
}
# The driver counts these from when it was loaded, and we from the start of the run.
_TOTALS = ("gpu_energy_joules", "gpu_ecc_errors")


def _fields(nvml: Any, card: Any) -> dict[str, Callable[[], Any]]:
    """By Snapshot field. NVML speaks in mW, mJ, MHz and percent."""

    def newest(*calls: Callable[[], Any]) -> Any:
        """Drivers drop old calls, and old drivers and bindings lack the new ones."""
        try:
            return calls[0]()
        except (AttributeError, nvml.NVMLError_FunctionNotFound, nvml.NVMLError_NotSupported):
            return calls[1]()

    def throttled() -> dict[str, float]:
        bits = newest(
            lambda: nvml.nvmlDeviceGetCurrentClocksEventReasons(card),
            lambda: nvml.nvmlDeviceGetCurrentClocksThrottleReasons(card),
        )
        return {reason: float(bool(bits & bit)) for reason, bit in THROTTLE_REASONS.items()}

    return {
        "gpu_power_watts": lambda: nvml.nvmlDeviceGetPowerUsage(card) / 1e3,
        "gpu_power_limit_watts": lambda: nvml.nvmlDeviceGetEnforcedPowerLimit(card) / 1e3,
        "gpu_energy_joules": lambda: nvml.nvmlDeviceGetTotalEnergyConsumption(card) / 1e3,
        "gpu_temperature_celsius": lambda: newest(
            lambda: nvml.nvmlDeviceGetTemperatureV(card, nvml.NVML_TEMPERATURE_GPU),
            lambda: nvml.nvmlDeviceGetTemperature(card, nvml.NVML_TEMPERATURE_GPU),
        ),
        "gpu_utilization": lambda: nvml.nvmlDeviceGetUtilizationRates(card).gpu / 100,
        "gpu_sm_clock_hertz": lambda: nvml.nvmlDeviceGetClockInfo(card, nvml.NVML_CLOCK_SM) * 1e6,
        "gpu_throttled": throttled,
        "gpu_ecc_errors": lambda: nvml.nvmlDeviceGetTotalEccErrors(
            card, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
        ),
    }


def obstacle(name: str | None, uuid: str | None) -> str | None:
    """Why NVML is not to be asked about a device."""
    if name is not None and " MIG " in f"{name} ":
        return "a MIG slice has no readings of its own"
    if uuid is None and name is not None and "NVIDIA" in name:
        return "this torch does not give the card's UUID"
    return None if uuid is not None and uuid.startswith("GPU-") else "it is no NVIDIA card"


class GpuWatch:
    """By UUID, since NVML's own numbering ignores CUDA_VISIBLE_DEVICES."""

    def __init__(self, uuid: str, faults: Faults) -> None:
        self.uuid = uuid
        self.cpu_seconds = 0.0
        self.has_tried = threading.Event()
        self._faults = faults
        self._readings: dict[str, tuple[float, Any]] = {}
        self._totals: dict[str, float] = {}
        self._last_totals: dict[str, float] = {}
        self._asked_at: float | None = None
        self._stopping = threading.Event()
        start_thread("otel-train-nvml", self._run)

    def values(self) -> dict[str, Any]:
        oldest = time.monotonic() - STALE_SECONDS
        if self._asked_at is not None and self._asked_at < oldest:
            self._asked_at = None
            message = (
                f"NVML has not answered for {STALE_SECONDS:.0f} s, so GPU health is absent. "
                "Check the driver with nvidia-smi."
            )
            self._faults.report("device", "nvml", message)
        return {name: value for name, (at, value) in self._readings.copy().items() if at > oldest}

    def stop(self) -> None:
        """Without waiting for a call in progress, or shutting down an NVML that torch may use."""
        self._stopping.set()

    def _run(self) -> None:
        try:
            import pynvml

            pynvml.nvmlInit()
            fields = _fields(pynvml, pynvml.nvmlDeviceGetHandleByUUID(self.uuid))
        except Exception as error:
            cause = messages.describe(error)
            sentence = f"No GPU power or health: NVML failed ({cause}). Run `otel-train doctor`."
            self._faults.unknown("nvml", sentence)
            self.has_tried.set()
            return
        absent = (pynvml.NVMLError_NotSupported, pynvml.NVMLError_FunctionNotFound)
        while fields and not self._stopping.is_set():
            self._asked_at = time.monotonic()
            for name, read in list(fields.items()):
                try:
                    self._store(name, read())
                except (*absent, pynvml.NVMLError_NoPermission):
                    del fields[name]  # usual on consumer cards and in containers
                except Exception as error:
                    self._readings.pop(name, None)
                    cause = messages.describe(error)
                    message = f"reading NVML failed ({cause}). Check the card with nvidia-smi."
                    self._faults.report("device", "nvml", message)
            self._asked_at = None
            self.cpu_seconds = time.thread_time()
            self.has_tried.set()
            self._stopping.wait(INTERVAL_SECONDS)

    def _store(self, name: str, value: Any) -> None:
        if name in _TOTALS:
            last, total = self._last_totals.get(name, value), self._totals.get(name, 0)
            self._last_totals[name] = value
            value = self._totals[name] = total + (value - last if value >= last else value)
        self._readings[name] = time.monotonic(), value


class GpuHealth(Source):
    """Starts a GpuWatch once the rank's card is known."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._watch: GpuWatch | None = None

    def poll(self, facts: Facts) -> None:
        if self._watch is not None:
            self.cpu_seconds = self._watch.cpu_seconds
        elif not facts.on_accelerator:
            return
        elif (reason := obstacle(facts.device, facts.gpu_uuid)) is not None:
            self._faults.unknown("nvml", f"No GPU power or health: {reason}.")
        elif facts.gpu_uuid is not None:
            self._watch = GpuWatch(facts.gpu_uuid, self._faults)
            self._watch.has_tried.wait(0.2)  # so that the opening line can say if it failed

    def values(self) -> dict[str, Any]:
        return {} if self._watch is None else self._watch.values()

    def close(self) -> None:
        if self._watch is not None:
            self._watch.stop()


SOURCE = GpuHealth
