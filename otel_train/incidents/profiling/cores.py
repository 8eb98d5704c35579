"""Adds up what the training thread got of the cores while it was in steps."""

from __future__ import annotations

import contextlib
import functools
import os
import zlib
from pathlib import Path

from otel_train.core import cpu
from otel_train.core.profile import CpuUse
from otel_train.incidents.detector import Moment


class Cores:
    """It gives nothing where the kernel does not count a thread's waits."""

    def __init__(self) -> None:
        # The thread's running and waiting time and the throttled time, as last read.
        self._totals: tuple[float, ...] | None = None
        self._in_steps = [0.0, 0.0, 0.0]
        self._step_seconds = 0.0
        self._thread = self._threads = 0
        self._cores: set[int] = set()

    @functools.cached_property
    def _quota(self) -> cpu.Quota | None:
        with contextlib.suppress(OSError):
            return cpu.tightest_quota(Path("/proc/self/cgroup").read_text())
        return None

    def add(self, moment: Moment) -> None:
        if (thread := moment.facts.training_thread_id) is None:
            return
        before, self._totals = self._totals if thread == self._thread else None, None
        self._thread, self._threads = thread, moment.facts.compute_threads
        with contextlib.suppress(OSError):
            throttled = self._quota.throttled_seconds() if self._quota else 0.0
            self._totals = *cpu.core_times(thread), throttled
            self._cores = os.sched_getaffinity(thread)
        seconds = sum(step.step_seconds or 0.0 for step in moment.steps)
        if before is None or self._totals is None or not seconds:
            return
        rises = [now - then for now, then in zip(self._totals, before, strict=True)]
        # Some of that may have come in a pause, or after the last step.
        with_pauses = sum(sum(step.phase_seconds.values()) for step in moment.steps)
        share = seconds / max(with_pauses, rises[0] + rises[1])
        self._step_seconds += seconds
        self._in_steps = [s + rise * share for s, rise in zip(self._in_steps, rises, strict=True)]

    def use(self) -> CpuUse | None:
        if not self._step_seconds:
            return None
        running, waiting, throttled = (round(seconds, 6) for seconds in self._in_steps)
        return CpuUse(
            step_seconds=round(self._step_seconds, 6),
            running_seconds=running,
            waiting_seconds=waiting,
            throttled_seconds=throttled,
            threads=self._threads,
            cores=len(self._cores),
            core_set=zlib.crc32(repr(sorted(self._cores)).encode()),
            quota_cores=self._quota.cores if self._quota else None,
        )
