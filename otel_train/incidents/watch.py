"""Runs a rank's detectors each time it publishes, and keeps what they find."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from otel_train.core.failures import Failure
from otel_train.core.faults import Faults
from otel_train.core.incidents import Incident
from otel_train.core.plugins import declared_in
from otel_train.core.profile import Profile
from otel_train.core.records import Facts, Progress, Record, Snapshot, StepRecord
from otel_train.incidents.book import IncidentBook
from otel_train.incidents.detector import EvidenceSources, Moment
from otel_train.incidents.profiling.profiler import Profiler

_MAX_WAITING = 65536
# A new profile is made after a quarter of the time so far, but within these bounds.
_PROFILE_SECONDS = (2.0, 30.0)


class News(NamedTuple):
    """What is to be written out."""

    changed: list[Incident]
    incidents: list[Incident]  # all that are kept
    profile: Profile | None


class IncidentWatch:
    """Any thread may add a record, or ask for the values. The background thread checks."""

    def __init__(self, sources: EvidenceSources, faults: Faults) -> None:
        self.book = IncidentBook()
        self._profiler = Profiler(sources, faults)
        makers = declared_in("otel_train.incidents.detectors", "DETECTOR")
        checks = [self._profiler.add, *(make(self.book, sources).check for make in makers)]
        self._checks = [faults.guard("capture", check) for check in checks]
        self._steps: deque[StepRecord] = deque(maxlen=_MAX_WAITING)
        self._others: deque[Record] = deque(maxlen=_MAX_WAITING)
        self._stall: Incident | None = None
        self._recorded_failure: Failure | None = None
        self._may_rest = False
        self._started_at = time.perf_counter()
        self._profile_due_at = -math.inf
        self._latest_profile: Profile | None = None
        self._lock = threading.Lock()

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord):
            self._steps.append(record)
        else:
            self._others.append(record)

    @property
    def stall(self) -> Incident | None:
        """The one that is open."""
        return self._stall

    def values(self, failure: Failure | None) -> dict[str, Any]:
        """By the names of Snapshot's fields."""
        current = failure or self._stall
        return {"incidents": self.book.counts, "incident": current.labels if current else None}

    def check(
        self,
        snapshot: Snapshot,
        progress: Progress,
        facts: Facts,
        found: Sequence[Incident],
        failure: Failure | None,
        *,
        final: bool,
    ) -> News | None:
        """`found` holds the incidents that polled sources have seen."""
        # Most of a check's cost is the same for any number of steps, so a rank that is stepping
        # is checked every other time.
        if self._may_rest and self._steps and not (found or failure or final or self._stall):
            self._may_rest = False
            return None
        self._may_rest = True
        # The thread that closes the run does not wait long for one that is gathering evidence.
        if not self._lock.acquire(timeout=0.5):
            return None
        try:
            steps = [self._steps.popleft() for _ in range(len(self._steps))]
            others = [self._others.popleft() for _ in range(len(self._others))]
            new_failure = None
            if failure is not self._recorded_failure:  # a notebook's failure is not final
                self._recorded_failure = new_failure = failure
                for fatal in [i for i in self.book.incidents.values() if i.is_fatal]:
                    self.book.revise(fatal, ended_at=time.time())
            now = time.perf_counter()
            moment = Moment(
                now, time.time(), snapshot, progress, facts, steps, others, new_failure, final
            )
            for incident in found:
                self.book.add(replace(incident, global_step=snapshot.global_step))
            for check in self._checks:
                check(moment)
            return self._news(now, final)
        finally:
            self._lock.release()

    def add_late_failure(self, failure: Failure, snapshot: Snapshot) -> News | None:
        """For a run that was closed before its process failed."""
        self.book.add(failure.incident(snapshot.global_step))
        return self._news(time.perf_counter(), True)

    def _news(self, now: float, final: bool) -> News | None:
        changed, profile = self.book.take_unwritten(now, final=final), None
        is_due = final or now >= self._profile_due_at or any(i.is_open_stall for i in changed)
        if is_due and (profile := self._profiler.profile()):
            least, most = _PROFILE_SECONDS
            self._profile_due_at = now + min(max((now - self._started_at) / 4, least), most)
            self._latest_profile = profile
        if not (changed or profile):
            return None
        incidents = list(self.book.incidents.values())
        self._stall = next((incident for incident in incidents if incident.is_open_stall), None)
        return News(changed, incidents, self._latest_profile)
