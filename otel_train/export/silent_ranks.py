"""Looks from outside at a rank in which no Python thread can run."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from otel_train.core import formats, stacks
from otel_train.core.evidence import Stall
from otel_train.core.incidents import Incident
from otel_train.core.records import Snapshot
from otel_train.export import py_spy
from otel_train.export.incident_files import Contact, pid_namespace


class Silence:
    """One stretch of a rank's silence. Its stack is read once, and the rank is not touched."""

    def __init__(self, contact: Contact) -> None:
        self.has_asked = False
        self._contact = contact
        self._switches = self._thread_status()[1]
        self._why: str | None = None
        self._stack: list[stacks.Frame] = []
        self._why_no_stack: str | None = None

    def _thread_status(self) -> tuple[str | None, int | None]:
        """Our thread's state, and how often it has gone to sleep."""
        contact = self._contact
        if contact.signal_thread is not None and contact.pid_namespace == pid_namespace():
            with contextlib.suppress(OSError, ValueError):
                text = Path(f"/proc/{contact.pid}/task/{contact.signal_thread}/status").read_text()
                fields = dict(re.findall(r"(?m)^(\w+):\s*(\w+)", text))
                return fields.get("State"), int(fields.get("voluntary_ctxt_switches", 0))
        return None, None

    def ask_for_stacks(self) -> None:
        """Call it again, a little later, for as long as `has_asked` is false."""
        state, switches = self._thread_status()
        # A thread that waits for the GIL wakes every few milliseconds. A frozen one does not.
        has_woken = switches is not None and switches > (self._switches or 0)
        is_stopped, self._switches = state in ("T", "t"), switches
        if is_stopped and has_woken:
            return  # a sampling profiler may have stopped it for only an instant
        self.has_asked = True
        if is_stopped:
            self._why = "stopped"
        elif has_woken:
            self._why = "gil"
            self._read_stack()

    def still_holds_gil(self) -> bool:
        """Since the last call. A suspended rank does not."""
        earlier, (state, self._switches) = self._switches, self._thread_status()
        has_woken = (self._switches or 0) > (earlier or 0)
        return self._why == "gil" and has_woken and state not in ("T", "t")

    def _read_stack(self) -> None:
        pid, thread = self._contact.pid, self._contact.training_thread
        try:
            if pid is None or thread is None:
                raise py_spy.NoStack("OTEL_TRAIN_DISABLE turns stacks off")
            self._stack = py_spy.stack_of(pid, thread)
        except py_spy.NoStack as reason:
            self._why_no_stack = str(reason)

    def incident(self, snapshot: Snapshot, now: float) -> Incident:
        place = stacks.place_in(self._stack)
        cause = "the rank is silent, as when it holds the GIL or is frozen"
        if self._why == "stopped":
            cause = "the process has been suspended by a signal or a debugger"
        elif self._why == "gil":
            cause = "a call holds the GIL" + (f", and the rank is in {place}" if place else "")
        silent = self._why or "unknown"
        evidence = Stall(
            phase=snapshot.phase, silent=silent, waits_for_ranks=False, stack=self._stack
        )
        if self._why_no_stack is not None:
            evidence = evidence.revised(why_no_stack=self._why_no_stack)
        seconds = snapshot.age_seconds or 0.0
        summary = f"No step has ended for {formats.duration(seconds)}: {cause}."
        return Incident("stall", snapshot.global_step, summary, now - seconds, evidence, place)
