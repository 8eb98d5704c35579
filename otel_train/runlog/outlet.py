"""Hands rows to a destination on a thread of its own, so that one that hangs holds up no other."""

from __future__ import annotations

import threading
import time
from collections import deque

from otel_train.core import messages
from otel_train.core.faults import FAILURES_BEFORE_OFF, Faults
from otel_train.core.interruptions import tolerating
from otel_train.core.threads import start_thread
from otel_train.runlog.output import Sink
from otel_train.runlog.rows import Row

MAX_ROWS = 20_000
STUCK_SECONDS = 60.0


class Outlet:
    """A bounded queue of rows, and the thread that gives them to one sink."""

    def __init__(self, sink: Sink, faults: Faults) -> None:
        self.cpu_seconds = 0.0
        self.sink = sink
        self._faults = faults
        self._rows: deque[Row] = deque()
        self._changed = threading.Condition()
        self._busy_since: float | None = None
        self._failures = 0
        self._closed = False
        self._thread: threading.Thread | None = None
        # Python 3.12.0 to 3.12.2 start no thread at exit, when a short run's first rows come.
        with tolerating(RuntimeError):
            self._thread = start_thread("otel-train-outlet", self._run)

    def put(self, rows: list[Row]) -> None:
        with self._changed:
            since = self._busy_since
            if since is not None and len(self._rows) > MAX_ROWS:
                self._complain("is too far behind, so rows are dropped")
                rows = [row for row in rows if row["type"] == "end"]
            elif since is not None and time.monotonic() - since > STUCK_SECONDS:
                self._complain("does not answer")
            if not self._closed:
                self._rows += rows
                self._changed.notify_all()

    def flush(self, since: float) -> None:
        """Once closed, wait for the rows to be written, for the sink's time from `since`."""
        if self._thread is None:
            self._run()
        with self._changed:
            seconds = since + self.sink.closing_seconds - time.monotonic()
            if not self._changed.wait_for(self._is_idle, max(seconds, 0.0)):
                self._complain("did not finish in time, so its last rows may be missing")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _is_idle(self) -> bool:
        return not self._rows and self._busy_since is None

    def _complain(self, what: str) -> None:
        name = self.sink.name
        self._faults.report("export", name, f"{name} {what}. Training goes on.")

    def _run(self) -> None:
        while True:
            with self._changed:
                self._busy_since = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._rows or self._closed)
                if not self._rows:
                    return
                rows, self._busy_since = list(self._rows), time.monotonic()
                self._rows.clear()
            try:
                self.sink.write(rows)
                self._failures = 0
            except Exception as error:
                self._complain(f"failed ({messages.describe(error)})")
                # A disk may be mended, and its sink keeps what it could not write.
                self._failures += not isinstance(error, OSError)
                if self._failures >= FAILURES_BEFORE_OFF:
                    self.close()
            self.cpu_seconds = time.thread_time()
