"""Decides when a stall has lasted for `abort_after`, on this rank and on all the others.

A rank that waits cannot tell a hang from another rank's checkpoint. So the job keeps a count, which
a rank raises while it has a reason to end no step. No rank's time runs while that count rises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from otel_train.core import criteria
from otel_train.core.criteria import PATIENCE, PATIENT_PHASES
from otel_train.core.evidence import Stall
from otel_train.core.incidents import Incident
from otel_train.core.records import Progress, Snapshot

# The count is first read, and then read again, after this share of the time.
_ASKING_SHARE = 0.25
# Every rank's stall has been recorded by then, also that of a rank which holds the GIL.
_RECORDING_SECONDS = 5.0
# In place of the count, once the process that kept it has ended.
CLOSED = -1


class Deadline:
    """Its times are sums of what `wait` is given, so a suspension of the job need not count."""

    def __init__(
        self,
        seconds: float,
        add_to_count: Callable[[int], int | None],
        node_ranks: Callable[[], Sequence[Snapshot]],
    ) -> None:
        """`add_to_count` gives the job's count afterwards, or None if that cannot be reached."""
        self._seconds = seconds
        self._add_to_count = add_to_count
        self._node_ranks = node_ranks
        self.start_over()

    def start_over(self) -> None:
        """A step has ended."""
        self._now = self._asked_at = self._excused_at = self._moved_at = self._unstalled_at = 0.0
        self._last_event_at: float | None = None
        self._steps: float | None = None
        self._count: int | None = None
        self._answered_at = 0.0
        self._owes_excuse = False

    def wait(self, seconds: float) -> bool:
        """Gives whether it is time to look at the rank."""
        self._now += seconds
        return self._now >= _ASKING_SHARE * self._seconds

    def has_passed(self, snapshot: Snapshot, progress: Progress, stall: Incident | None) -> bool:
        """`stall` is the one that the rank has open."""
        now = self._now
        # On a GPU the host may be blocked while the device works off its steps.
        if self._steps not in (None, snapshot.steps):
            self.start_over()
            return False
        self._steps = snapshot.steps
        if progress.last_event_at != self._last_event_at and self._last_event_at is not None:
            self._moved_at = now
        self._last_event_at = progress.last_event_at
        if stall is None or not criteria.can_stall(snapshot):
            self._unstalled_at = now
        if self._has_excuse(snapshot, progress, stall):
            self._excused_at, self._owes_excuse = now, True
        if now - self._asked_at >= _ASKING_SHARE * self._seconds or self._is_due():
            self._ask_the_others(snapshot)
        return self._is_due()

    def _is_due(self) -> bool:
        seconds = self._seconds * (PATIENCE if self._count is None else 1)
        is_recorded = self._now - self._unstalled_at >= _RECORDING_SECONDS
        return is_recorded and self._now - self._excused_at >= seconds

    def _has_excuse(self, snapshot: Snapshot, progress: Progress, stall: Incident | None) -> bool:
        """Whether the rank may go without a step for longer than `abort_after` from now."""
        if snapshot.state in ("failed", "stopped"):
            return False
        if not criteria.owes_step(snapshot):
            return True
        usual = criteria.stall_seconds(snapshot.max_step_seconds, progress.phase)
        longer = max(usual, PATIENCE * self._seconds)
        if progress.phase in PATIENT_PHASES:
            # It may have moved at any time before the first look.
            moved_at = max(self._moved_at, _ASKING_SHARE * self._seconds)
            return longer - (self._now - moved_at) > self._seconds
        is_compiling = stall and isinstance(stall.evidence, Stall) and stall.evidence.is_compiling
        allowed = longer if is_compiling or self._moved_at == self._now else usual
        return allowed - progress.open_step_seconds > self._seconds

    def _ask_the_others(self, snapshot: Snapshot) -> None:
        if any(self._is_silent_in_pause(other, snapshot) for other in self._node_ranks()):
            self._excused_at, self._owes_excuse = self._now, True
        count = self._add_to_count(int(self._owes_excuse))
        self._asked_at, self._owes_excuse = self._now, False
        if count == CLOSED:
            count = self._count if self._has_heard_of_no_excuse_for_long() else None
        elif count is not None:
            self._answered_at = self._now
        if None not in (count, self._count) and count != self._count:
            self._excused_at = self._now
        self._count = count

    def _has_heard_of_no_excuse_for_long(self) -> bool:
        """Then the count has gone with a rank whose time was up a little before this one's.

        This rank hears late of both the last excuse and that end, each by the time between two
        readings.
        """
        return self._answered_at - self._excused_at >= (1 - 2 * _ASKING_SHARE) * self._seconds

    def _is_silent_in_pause(self, other: Snapshot, own: Snapshot) -> bool:
        """A rank that holds the GIL as it saves cannot speak for itself."""
        silence = other.age_seconds or 0.0
        return (
            other.labels["run_id"] == own.labels["run_id"]
            and other.phase in PATIENT_PHASES
            and criteria.SILENT_SECONDS < silence < (PATIENCE - 1) * self._seconds
        )
