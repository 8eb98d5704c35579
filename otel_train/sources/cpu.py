"""How long the training thread has waited for a core."""

from __future__ import annotations

import contextlib

from otel_train.core.cpu import core_times
from otel_train.core.faults import Faults
from otel_train.core.records import Facts
from otel_train.core.sources import Source


class CpuWait(Source):
    """It counts from the first update on, when the thread that trains is known."""

    def __init__(self, faults: Faults) -> None:
        self._seconds: float | None = None
        self._last: tuple[int, float] | None = None  # a thread, and its total

    def poll(self, facts: Facts) -> None:
        if (thread := facts.training_thread_id) is None:
            return
        with contextlib.suppress(OSError):
            total = core_times(thread).waiting_seconds
            before = self._last[1] if self._last and self._last[0] == thread else total
            self._seconds, self._last = (self._seconds or 0.0) + total - before, (thread, total)

    def values(self) -> dict[str, float | None]:
        return {"cpu_wait_seconds": self._seconds}


SOURCE = CpuWait
