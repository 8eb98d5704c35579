"""Turns a draft's marks into time by phase."""

from __future__ import annotations

from collections.abc import Sequence

from otel_train.capture.drafts import Forward, Mark
from otel_train.records import PAUSE_PHASES

_GAPS = ("other", "data")


class Timeline:
    """Remembers the last pause, as the gap after one eval forward may end in a later draft."""

    def __init__(self, pause: str | None = None) -> None:
        self.pause = pause

    def split(
        self, marks: Sequence[Mark], end: float, *, warm_up: bool, pausing: bool = False
    ) -> dict[str, float]:
        """`pausing` takes a last gap after an eval forward to be eval too: it has yet to end."""
        seconds: dict[str, float] = {}
        gap: list[tuple[str, float]] = []

        def add(phase: str, length: float) -> None:
            phase = "startup" if warm_up and phase not in PAUSE_PHASES else phase
            seconds[phase] = seconds.get(phase, 0.0) + length

        def close_gap(pause: str | None) -> None:
            for phase, length in gap:
                add(pause or phase, length)
            gap.clear()

        ends = [mark[0] for mark in marks[1:]] + [end]
        for (start, activity), stop in zip(marks, ends, strict=True):
            length = max(stop - start, 0.0)
            if not isinstance(activity, Forward):
                if activity in _GAPS:
                    gap.append((activity, length))
                    continue
                phase, pause = activity, None
            else:
                phase = activity.phase
                pause = phase if phase in PAUSE_PHASES else None
            close_gap(pause if self.pause and pause else None)
            self.pause = pause
            add(phase, length)
        close_gap(self.pause if pausing else None)
        return seconds
