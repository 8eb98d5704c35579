"""A simulated asynchronous accelerator. CPU tensors stand in for its tensors.

Work is queued on a stream and happens only when the test lets the device catch up, so the host
can run any number of steps ahead. Reading a result that has not arrived fails the test.
"""

import contextlib
import math
import sys
import time
from collections import deque
from unittest import mock

import torch

from otel_train.capture import device as devices

GIB = 2**30


class Event:
    def __init__(self, device):
        self._device = device
        self.time = None
        self.pending = False

    def record(self, stream):
        self._device.forbid_in_capture("an event was recorded")
        self.pending = True
        self._device.enqueue(self._fire)

    def _fire(self):
        self.time, self.pending = self._device.clock, False

    def synchronize(self):
        self._device.violations.append("an event was waited for")

    def query(self):
        self._device.forbid_in_capture("an event was queried")
        return not self.pending

    def elapsed_time(self, end_event):
        if self.pending or end_event.pending:
            self._device.violations.append("the time of an unfinished event was asked for")
        return (end_event.time - self.time) * 1000


class SimulatedDevice:
    uuid = "GPU-00000000-0000-0000-0000-000000000001"
    capacity_bytes = 80 * GIB

    def __init__(self, name="NVIDIA H100 80GB HBM3", *, lagging=False):
        self.name = name
        self.lagging = lagging
        self.in_capture = False
        self.clock = 0.0
        self.violations = []
        self.events_made = self.statistics_calls = 0
        self.allocated = self.peak = self.ooms = self.retries = 0
        self._queue = deque()
        self._pinned = None
        self._made_at = time.perf_counter()

    def install(self, monkeypatch):
        device = self

        class Graph:
            def capture_begin(self):
                device.in_capture = True

            def capture_end(self):
                device.in_capture = False

            def replay(self):
                device.launch(1.0)

        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(devices, "open_device", lambda _: self)
        # CPU builds lack the bindings that torch.cuda's reset functions end in.
        for name, reset in (
            ("_cuda_resetPeakMemoryStats", self._reset_peak),
            ("_cuda_resetAccumulatedMemoryStats", self._reset_counts),
        ):
            monkeypatch.setattr(torch._C, name, reset, raising=False)
        return self

    # What the script does to the device.

    def enqueue(self, work):
        self._queue.append(work)
        if not self.lagging:
            self.clock = max(self.clock, time.perf_counter() - self._made_at)
            self.catch_up()

    def launch(self, seconds):
        """Queue a kernel. It takes the device's time and none of the host's."""

        def run():
            self.clock += seconds

        self.enqueue(run)

    def catch_up(self):
        while self._queue:
            self._queue.popleft()()

    @contextlib.contextmanager
    def forbidding_blocking_reads(self):
        """Reading a tensor on the host would wait for the device, unless it is pinned memory."""

        def checked(name):
            read = getattr(torch.Tensor, name)

            def check(tensor, *args, **kwargs):
                frame = sys._getframe(1)
                caller = frame.f_globals["__name__"]
                # The FLOP counter's mode only passes on the script's own reads.
                is_ours = (
                    caller.startswith("otel_train") and frame.f_code.co_name != "__torch_function__"
                )
                if is_ours and tensor._base is not self._pinned:
                    self.violations.append(f"{caller} called {name}")
                return read(tensor, *args, **kwargs)

            return check

        names = ("item", "tolist", "numpy", "cpu", "__float__", "__int__", "__bool__")
        with mock.patch.multiple(torch.Tensor, **{name: checked(name) for name in names}):
            yield

    def allocate(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def _reset_peak(self, index):
        self.peak = self.allocated

    def _reset_counts(self, index):
        self.ooms = self.retries = 0

    def forbid_in_capture(self, action):
        if self.in_capture:
            self.violations.append(f"{action} during graph capture")

    # The device interface.

    def capturing(self):
        return self.in_capture

    def stream(self):
        return "default"

    def event(self):
        self.events_made += 1
        return Event(self)

    def pinned(self, count):
        self.forbid_in_capture("memory was pinned")
        self._pinned = torch.zeros(count, dtype=torch.float64)
        return self._pinned

    def copy(self, slot, value):
        self.forbid_in_capture("a copy was made")
        held = value.clone()
        slot.fill_(-math.pi)  # what an early read would see
        self.enqueue(lambda: slot.copy_(held))

    def allocator_statistics(self):
        self.statistics_calls += 1

        def figures(extra):
            return {"all": {"current": self.allocated + extra, "peak": self.peak + extra}}

        return {
            "allocated_bytes": figures(0),
            "active_bytes": figures(1),
            "reserved_bytes": figures(GIB),
            "num_ooms": self.ooms,
            "num_alloc_retries": self.retries,
        }
