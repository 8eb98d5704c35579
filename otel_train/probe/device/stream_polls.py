"""Asks at random moments whether the device's default stream has work queued.

A poll from Python would come only when the training thread lets go of the GIL, which is mostly as
it launches work or waits for it. So a table of C calls sleeps and polls, without the GIL.

To query a stream that is capturing a graph spoils the capture. The default stream is the only one
that cannot capture, and so no other is polled.
"""

from __future__ import annotations

import ctypes
import math
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.native_calls import Call, CallTable, libc
from otel_train.core.polls import RESTING_GAP_SECONDS
from otel_train.core.threads import Doorbell, start_thread
from otel_train.probe.device.backend import keep_for_good
from otel_train.probe.device.timing_events import NOT_READY, RuntimeEvents

_BATCH_POLLS, _BATCH_SECONDS = 128, 0.25
_FIRST_GAP_SECONDS = 0.002
# With this many, nobody is reading them, as in a hang. The polls then rest.
_MAX_UNREAD = 8192
_ABSOLUTE_TIME = 1
_ROWS = 3  # for a poll
_IS_IDLE: dict[int | None, bool] = {0: True, NOT_READY: False}


class _Batch:
    """Some polls, each at a time of its own. One thread runs it."""

    def __init__(self, size: int) -> None:
        self._size = size
        # Each poll's `struct timespec`, and then a place for the capture's status.
        self._words = words = keep_for_good((ctypes.c_int64 * (2 * size + 1))())
        start, calls = ctypes.addressof(words), []
        for index in range(size):
            wake_at = start + 16 * index
            calls += [
                Call(libc.clock_nanosleep, (time.CLOCK_MONOTONIC, _ABSOLUTE_TIME, wake_at, 0)),
                # This fails while another library's blocking stream captures.
                Call(libc.cudaStreamIsCapturing, (0, start + 16 * size), skips=1),
                Call(libc.cudaStreamQuery, (0,)),
            ]
        self.table: CallTable = keep_for_good(CallTable(calls))

    def plan(self, times: list[float]) -> int:
        """Gives the row to run the table from."""
        first = self._size - len(times)
        self._words[2 * first : -1] = [n for at in times for n in divmod(int(at * 1e9), 10**9)]
        self.table.forget_results()
        return _ROWS * first

    def answers(self, first_row: int) -> list[int | None]:
        return self.table.results(first_row + _ROWS - 1, _ROWS)


class StreamPolls:
    """Has a thread of its own. Raises AttributeError or OSError where it cannot be made."""

    def __init__(self, events: RuntimeEvents) -> None:
        self.gap_seconds = _FIRST_GAP_SECONDS
        self.cpu_seconds = 0.0
        self.has_stopped = False
        self._events = events
        self._batch, self._single = _Batch(_BATCH_POLLS), _Batch(1)
        self._due: deque[float] = deque()  # the times of the batch's polls that are still unread
        self._first_row, self._next_at = 0, math.inf  # of the first of those
        self._unread: deque[tuple[float, bool]] = deque(maxlen=_MAX_UNREAD)
        self._lock = threading.Lock()
        self._is_paused = False
        self._resumed = Doorbell()
        start_thread("otel-train-polls", self._run)

    def take(self, until: float) -> Iterator[tuple[float, bool]]:
        if self._next_at <= until:
            self._collect()
        while self._unread and self._unread[0][0] <= until:
            yield self._unread.popleft()

    def pause(self, is_paused: bool) -> None:
        """It takes effect at once, even in the middle of a batch."""
        self._is_paused = is_paused = is_paused or self.has_stopped
        for batch in (self._batch, self._single):
            batch.table.enable(not is_paused)
        self._resumed.ring()

    def stop(self) -> None:
        self.has_stopped = True
        self.pause(True)

    def asker(self) -> Callable[[float], bool | None]:
        """For one other thread of ours: a function that sleeps that long, and then polls."""
        self._events.prepare_thread()

        def is_idle_after(seconds: float) -> bool | None:
            self._single.table.run(self._single.plan([time.perf_counter() + seconds]))
            return _IS_IDLE.get(self._single.answers(0)[0])

        return is_idle_after

    def _run(self) -> None:
        chance = random.Random()  # not the script's generator
        try:
            self._events.prepare_thread()
        except RuntimeError:
            pass_on_interruption()
            self.stop()
        until = 0.0
        while not self.has_stopped:
            if self._is_paused:
                self._resumed.wait()
                continue
            # One poll in each gap gives a closer estimate than polls that may fall anywhere.
            gap = self.gap_seconds if len(self._unread) < _MAX_UNREAD else RESTING_GAP_SECONDS
            start = max(until, time.perf_counter())
            count = min(max(int(_BATCH_SECONDS / gap), 1), _BATCH_POLLS)
            times = [start + gap * (index + chance.random()) for index in range(count)]
            until = start + gap * count
            with self._lock:
                self._first_row = first_row = self._batch.plan(times)
                self._due, self._next_at = deque(times), times[0]
            self._batch.table.run(first_row)
            self._collect()
            self.cpu_seconds = time.thread_time()

    def _collect(self) -> None:
        with self._lock:
            answers = self._batch.answers(self._first_row)
            while answers and answers[-1] is None:
                answers.pop()
            self._first_row += _ROWS * len(answers)
            for answer in answers:
                at = self._due.popleft()
                if answer in _IS_IDLE:
                    self._unread.append((at, _IS_IDLE[answer]))
                elif answer is not None:  # the device has failed
                    self.stop()
            self._next_at = self._due[0] if self._due else math.inf
