"""A rank's incidents: numbered, merged with their repeats, and limited in number."""

from __future__ import annotations

import math
import os
from collections import Counter
from dataclasses import replace
from typing import Any

from otel_train.core.incidents import KINDS, MAX_INCIDENTS, Incident

# A repeat comes within this long of the last one, or within this many steps.
_REPEAT_SECONDS = 60.0
_REPEAT_STEPS = 100
_STEPS_KEPT = 16  # of the first repeats, and as many of the latest
# An incident that has only gained repeats is written again no more often than this.
_REWRITE_SECONDS = 10.0


class IncidentBook:
    """One thread at a time may use it."""

    def __init__(self) -> None:
        # With repeats, by kind. Replaced and never changed, so that any thread may read it.
        self.counts = dict.fromkeys(KINDS, 0)
        self.incidents: dict[str, Incident] = {}  # by id, oldest first
        self._unwritten: dict[str, Incident] = {}
        self._written_at: dict[str, float] = {}
        self._new_steps: set[int] = set()

    def add(self, incident: Incident) -> Incident:
        """Gives the incident as it is kept. A repeat leaves the first one's evidence."""
        self.counts = {**self.counts, incident.kind: self.counts[incident.kind] + 1}
        steps: tuple[int, ...] = () if incident.global_step is None else (incident.global_step,)
        if incident.happened_in is not None:
            self._new_steps.add(incident.happened_in)
        if (earlier := self._repeated_by(incident)) is None:
            number = str(sum(self.counts.values()))
            kept = replace(incident, id=number, pid=os.getpid(), steps=steps)
        else:
            steps = (*earlier.steps, *steps)
            kept = replace(
                earlier,
                count=earlier.count + 1,
                steps=steps[:_STEPS_KEPT] + steps[_STEPS_KEPT:][-_STEPS_KEPT:],
                last_at=incident.began_at,
                ended_at=incident.ended_at,
            )
        self.incidents[kept.id] = self._unwritten[kept.id] = kept
        if len(self.incidents) > MAX_INCIDENTS:
            self._drop_one()
        return kept

    def revise(self, incident: Incident, **changes: Any) -> Incident:
        kept = replace(self.incidents.get(incident.id, incident), **changes)
        if kept.id in self.incidents:
            self.incidents[kept.id] = self._unwritten[kept.id] = kept
            if kept.count == 1:
                self._written_at.pop(kept.id, None)
        return kept

    def take_unwritten(self, now: float, *, final: bool) -> list[Incident]:
        """Those that are new or have changed, and are due to be written."""
        due = [
            key
            for key in self._unwritten
            if final or now - self._written_at.get(key, -math.inf) >= _REWRITE_SECONDS
        ]
        self._written_at |= {key: now for key in due if key in self.incidents}
        return [self._unwritten.pop(key) for key in due]

    def take_steps(self) -> set[int]:
        """The global steps of the incidents and repeats since the last call."""
        steps, self._new_steps = self._new_steps, set()
        return steps

    def _repeated_by(self, new: Incident) -> Incident | None:
        if new.kind == "stall" or new.is_fatal:  # each has stacks of its own
            return None
        for old in reversed(self.incidents.values()):
            if (old.kind, old.cause) == (new.kind, new.cause):
                is_soon = new.began_at - (old.last_at or old.began_at) <= _REPEAT_SECONDS
                steps = (new.global_step or 0) - old.steps[-1] if old.steps else math.inf
                return old if is_soon or 0 <= steps <= _REPEAT_STEPS else None
        return None

    def _drop_one(self) -> None:
        """Of the commonest kind. Its first stays, since that is the likeliest to be the cause."""
        [(kind, _)] = Counter(incident.kind for incident in self.incidents.values()).most_common(1)
        second = [key for key, incident in self.incidents.items() if incident.kind == kind][1]
        del self.incidents[second]
        self._written_at.pop(second, None)
