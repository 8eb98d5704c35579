"""A GPU's readings, made up for a run on the CPU. They are for testing what shows them."""

import time

from otel_train.core import events
from otel_train.core.evidence import Oom
from otel_train.core.memory import PARTS, PartsRecord
from otel_train.core.records import MemoryRecord
from otel_train.core.sources import Source

GIB = 2**30


class MadeUpCard(Source):
    def __init__(self, run, allocated_bytes, number=0):
        self.ooms = 0
        self._session, self._allocated, self._number = run._session, allocated_bytes, number
        run._monitor._sources.append(self)
        self.poll(None)

    def run_out(self):
        self.ooms += 1
        self._session.probe.recorder.emit(events.OOM, (None, Oom(memory="device")))

    def poll(self, facts):
        self._session.facts.learn(gpu_uuid=f"GPU-{self._number:02}")
        used, counts = self._allocated, (self.ooms, self.ooms)
        figures = used, used + GIB, 80 * GIB, used, used, used + GIB, *counts
        records, parts = (
            self._session.probe.devices.memory.records,
            dict.fromkeys(PARTS[:5], used // 5),
        )
        records.append(MemoryRecord(time.perf_counter(), *figures))
        records.append(PartsRecord(time.perf_counter(), used, parts))

    def values(self):
        return {
            "gpu_power_watts": 400,
            "gpu_power_limit_watts": 700,
            "gpu_energy_joules": 400 * time.perf_counter(),
            "gpu_temperature_celsius": 61 + self._number,
            "gpu_utilization": 0.75,
            "gpu_sm_clock_hertz": 1.98e9,
            "gpu_throttled": {"power_cap": 1, "hw_thermal": 1},
            "gpu_ecc_errors": 1,
        }
