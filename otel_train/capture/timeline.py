"""Turns a draft's marks into time by phase."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from otel_train.capture.drafts import WAITING, Activity, Forward, Mark
from otel_train.records import PAUSE_PHASES

_GAPS = ("other", "data")


@dataclass
class Split:
    seconds: Counter[str] = field(default_factory=Counter)
    step_seconds: float = 0.0  # outside the pauses
    busy_seconds: float = 0.0  # of those, not waiting for other ranks


@dataclass
class Timeline:
    """Carries over from one draft to the next, since a gap may end in a later one."""

    pause: str | None = None  # the phase of the last forward, if that was a pause
    phase: str = "other"

    def split(
        self, marks: Sequence[Mark], times: Sequence[float], *, warm_up: bool, pausing: bool = False
    ) -> Split:
        """`times` are the marks' and the end's.

        `pausing` takes a last gap after an eval forward to be eval too: it has yet to end.
        """
        split = Split()
        gap: list[tuple[str, float, bool]] = []

        def add(phase: str, length: float, waiting: bool) -> None:
            if phase not in PAUSE_PHASES:
                split.step_seconds += length
                split.busy_seconds += 0.0 if waiting or warm_up else length
                phase = "startup" if warm_up else phase
            split.seconds[phase] += length  # type: ignore[assignment]

        def close_gap(pause: str | None) -> None:
            for phase, length, waiting in gap:
                add(pause or phase, length, waiting)
            gap.clear()

        activity: Activity = self.phase
        for mark, (start, stop) in zip(marks, pairwise(times), strict=True):
            length, waiting = max(stop - start, 0.0), mark[1] is WAITING
            activity = activity if waiting else mark[1]
            phase = self.phase = activity.phase if isinstance(activity, Forward) else activity
            if phase in _GAPS:
                gap.append((phase, length, waiting))
                continue
            pause = phase if isinstance(activity, Forward) and phase in PAUSE_PHASES else None
            close_gap(pause if self.pause else None)
            self.pause = pause
            add(phase, length, waiting)
        close_gap(self.pause if pausing else None)
        return split
