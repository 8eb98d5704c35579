"""Turns a draft's marks into time by phase."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from otel_train.capture.drafts import WAITING, Mark
from otel_train.records import PAUSE_PHASES

_GAPS = ("other", "data")


class Split:
    step_seconds = 0.0  # outside the pauses
    busy_seconds = 0.0  # of those, not waiting for other ranks

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    def include(self, other: Split) -> None:
        self.step_seconds += other.step_seconds
        self.busy_seconds += other.busy_seconds
        seconds = self.seconds
        for phase, length in other.seconds.items():
            seconds[phase] = seconds.get(phase, 0.0) + length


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
        # Each stretch's phase, length and whether it is a wait. The gap begins at `gap`.
        stretches: list[tuple[str, float, bool]] = []
        gap, phase, is_forward = 0, self.phase, False
        for index, (_, activity, _) in enumerate(marks):
            if not (waiting := activity is WAITING):
                is_forward = not isinstance(activity, str)
                phase = activity if isinstance(activity, str) else activity.phase
            if phase not in _GAPS:
                pause = phase if is_forward and phase in PAUSE_PHASES else None
                if pause and self.pause:
                    stretches[gap:] = [(pause, length, wait) for _, length, wait in stretches[gap:]]
                self.pause, gap = pause, index + 1
            stretches.append((phase, times[index + 1] - times[index], waiting))
        self.phase = phase
        if pausing and self.pause:
            stretches[gap:] = [(self.pause, length, wait) for _, length, wait in stretches[gap:]]
        return _add_up(stretches, warm_up)


def _add_up(stretches: list[tuple[str, float, bool]], warm_up: bool) -> Split:
    split = Split()
    seconds, step, busy = split.seconds, 0.0, 0.0
    for phase, length, waiting in stretches:
        length = length if length > 0 else 0.0
        if phase not in PAUSE_PHASES:
            step += length
            if warm_up:
                phase = "startup"
            elif not waiting:
                busy += length
        seconds[phase] = seconds.get(phase, 0.0) + length
    split.step_seconds, split.busy_seconds = step, busy
    return split
