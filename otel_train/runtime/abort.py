"""The thread that ends a hung rank, for `abort_after`.

It is apart from the background thread, which a full stderr can hold up for good.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from otel_train.core.criteria import STALL_SECONDS
from otel_train.core.failures import ABORT_SIGNAL, ABORT_STATUS
from otel_train.core.faults import Faults
from otel_train.core.incidents import Incident
from otel_train.core.interruptions import tolerating
from otel_train.core.native_calls import NativeCalls, action_of, libc
from otel_train.core.records import Progress, Snapshot
from otel_train.core.threads import Errands, start_thread
from otel_train.incidents.deadline import CLOSED, Deadline

if TYPE_CHECKING:
    from otel_train.runtime.session import Session

_TICK_SECONDS = 0.5
# A longer gap between two ticks may be a suspension of the job, and counts as only this much.
_LONGEST_TICK_SECONDS = 2.0
_ANSWER_SECONDS = 2.0

Reading = tuple[Snapshot, Progress, Incident | None]


class AbortTimer:
    """Times a stall on a thread of its own, and ends the process once it has lasted too long."""

    def __init__(
        self,
        seconds: float,
        session: Session,
        faults: Faults,
        read: Callable[[], Reading | None],
        node_ranks: Callable[[], Sequence[Snapshot]],
    ) -> None:
        # The stall that has lasted too long, for as long as that is so.
        self.overdue: Incident | None = None
        self.seconds = max(seconds, STALL_SECONDS)
        self._session = session
        self._faults = faults
        self._read = read
        self._deadline = Deadline(self.seconds, self._add_to_count, node_ranks)
        self._errands = Errands[int]("otel-train-store")
        self._running = threading.Lock()
        self._running.acquire()

    def start(self, abort: Callable[[], object]) -> None:
        """`abort` is called at each tick while a stall is overdue."""
        with tolerating(OSError):  # without a handler the signal ends the process too
            handler = _exit_handler()
            if action_of(ABORT_SIGNAL)[0] is None:
                libc.signal(ABORT_SIGNAL, ctypes.c_void_p(handler.address))
        start_thread("otel-train-abort", lambda: self._run(abort))

    def stop(self) -> None:
        if self._running.locked():
            self._running.release()

    def _run(self, abort: Callable[[], object]) -> None:
        session, ticked_at, updates = self._session, time.monotonic(), 0
        while not self._running.acquire(timeout=_TICK_SECONDS):
            gap, ticked_at = time.monotonic() - ticked_at, time.monotonic()
            overdue = None
            with self._faults.shield("capture", "timing a stall"):
                earlier, updates = updates, session.probe.clock.updates
                if updates != earlier:
                    self._deadline.start_over()
                elif self._deadline.wait(min(gap, _LONGEST_TICK_SECONDS)):
                    overdue = self._overdue_stall()
            self.overdue = overdue
            if overdue is not None:
                abort()

    def _overdue_stall(self) -> Incident | None:
        if (reading := self._read()) is None:
            return None
        return reading[2] if self._deadline.has_passed(*reading) else None

    def _add_to_count(self, amount: int) -> int | None:
        if (self._session.facts.current.placement.world_size or 1) == 1:
            return 0
        return self._errands.run(lambda: _add_in_store(amount), _ANSWER_SECONDS)


@functools.cache
def _exit_handler() -> NativeCalls:
    """It needs no GIL. It may stay once the run has closed, as the signal is fatal either way."""
    return NativeCalls((libc["_exit"], ABORT_STATUS, 0, 0))


def _add_in_store(amount: int) -> int | None:
    """In the key-value store through which the ranks met. That takes no collective."""
    import torch.distributed as dist

    with tolerating(AttributeError, RuntimeError):  # there is no process group, or no such store
        try:
            return int(dist.group.WORLD.get_group_store().add("otel-train/excuses", amount))  # type: ignore[union-attr]
        except dist.DistNetworkError:
            return CLOSED
    return None
