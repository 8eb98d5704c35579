"""Turns a step's marks into time by phase."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from otel_train.core.events import Activity, Time
from otel_train.core.records import OUTSIDE_STEPS, PAUSE_PHASES

# When a stretch of time began, what ran in it, and on which axis the rank waited for others.
Stretch = tuple[Time, Activity, str | None]

RECOMPUTING = "recomputing"  # an activity in the phase `backward`

_GAPS = ("other", "data")


class Split:
    """Some time, divided up."""

    recomputed_seconds = 0.0

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}  # by phase
        self.step_seconds = 0.0  # outside the pauses
        self.busy_seconds = 0.0  # of those, not waiting for other ranks
        self.busy_by_phase: dict[str, float] = {}
        self.waits: dict[str, float] = {}  # the rest of them, by axis

    def add_totals(self, other: Split) -> None:
        """Leaves out what only a step's budget needs."""
        self.step_seconds += other.step_seconds
        self.busy_seconds += other.busy_seconds
        _add(self.seconds, other.seconds)

    def include(self, other: Split) -> None:
        self.add_totals(other)
        self.recomputed_seconds += other.recomputed_seconds
        _add(self.busy_by_phase, other.busy_by_phase)
        _add(self.waits, other.waits)


def _add(totals: dict[str, float], more: Mapping[str, float]) -> None:
    for name, seconds in more.items():
        totals[name] = totals.get(name, 0.0) + seconds


class Timeline:
    """Carries over from one step to the next, since a gap may end in a later one."""

    def __init__(self, pause: str | None = None) -> None:
        self.pause = pause  # the phase of the last forward, if that was a pause
        self.phase = "other"
        self.phases: list[str] = []  # of the stretches that were last split

    def split(
        self,
        stretches: Sequence[Stretch],
        lengths: Sequence[float],
        *,
        warm_up: bool,
        pausing: bool = False,
    ) -> Split:
        """A gap between two eval forwards is eval. `pausing` takes an unfinished gap to be one."""
        phases: list[str] = []
        gap = 0  # where the present gap began
        for _, activity, _ in stretches:
            is_forward = not isinstance(activity, str)
            phase = activity if isinstance(activity, str) else activity.phase
            if phase is RECOMPUTING:
                phase = "backward"
            if phase not in _GAPS:
                pause = phase if is_forward and phase in PAUSE_PHASES else None
                if pause and self.pause:
                    phases[gap:] = [pause] * (len(phases) - gap)
                self.pause, gap = pause, len(phases) + 1
            phases.append(phase)
        if pausing and self.pause:
            phases[gap:] = [self.pause] * (len(phases) - gap)
        self.phase, self.phases = phases[-1], phases

        split = Split()
        seconds, busy, waits, step = split.seconds, split.busy_by_phase, split.waits, 0.0
        for phase, length, (_, activity, axis) in zip(phases, lengths, stretches, strict=True):
            if phase not in OUTSIDE_STEPS:
                step += length
                if warm_up:
                    phase = "startup"
                elif axis is not None:
                    waits[axis] = waits.get(axis, 0.0) + length
                else:
                    busy[phase] = busy.get(phase, 0.0) + length
                    if activity is RECOMPUTING:
                        split.recomputed_seconds += length
            seconds[phase] = seconds.get(phase, 0.0) + length
        split.step_seconds, split.busy_seconds = step, sum(busy.values())
        return split

    def in_order(self, lengths: Sequence[float], *, warm_up: bool) -> list[tuple[str, float]]:
        """The phase and length of each stretch that was last split."""
        return [
            ("startup" if warm_up and phase not in OUTSIDE_STEPS else phase, length)
            for phase, length in zip(self.phases, lengths, strict=True)
        ]
