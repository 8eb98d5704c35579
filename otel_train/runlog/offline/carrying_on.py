"""Tells a restart that began anew from one that loaded its weights and lost count of its steps."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from statistics import median

_FIRST_LOSSES = 3
_LAST_LOSSES = 16


class Ends:
    """How one process began and ended."""

    def __init__(self) -> None:
        self.first_step: int | None = None
        self.first_losses: list[float] = []
        self.last_losses: deque[float] = deque(maxlen=_LAST_LOSSES)

    def add(self, step: int, loss: float | None) -> None:
        if self.first_step is None:
            self.first_step = step
        if loss is not None and math.isfinite(loss):
            self.last_losses.append(loss)
            if len(self.first_losses) < _FIRST_LOSSES:
                self.first_losses.append(loss)


def carrying_on(processes: Sequence[Ends]) -> set[Ends]:
    """Those that count from 1, with a loss nearer to where the run stood than to where it began."""
    found: set[Ends] = set()
    opening: float | None = None
    latest: Sequence[float] = ()
    for process in processes:
        if process.first_step == 1 and process.first_losses:
            if opening is not None and _is_low(process, opening, latest):
                found.add(process)
            else:
                opening, latest = process.first_losses[0], ()
        latest = [*latest, *process.last_losses][-_LAST_LOSSES:]
    return found


def _is_low(process: Ends, opening: float, latest: Sequence[float]) -> bool:
    if len(latest) < _LAST_LOSSES:
        return False
    halfway = (opening + median(latest)) / 2
    return max(*latest, *process.first_losses) < halfway
