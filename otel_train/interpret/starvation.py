"""Estimates for how much of each phase the device has nothing queued, from polls of its stream."""

from __future__ import annotations

import math
from bisect import bisect
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import accumulate

from otel_train.core.polls import RESTING_GAP_SECONDS, IdlePolls
from otel_train.interpret.pending import host_time
from otel_train.interpret.timeline import Stretch

# The wait for data is a part of its own, and a pause is no part of a step.
_PHASES = ("forward", "backward", "optimizer", "other")

# A round of dense polls lasts until the starved share of a step has this standard error.
_ERROR = 0.006
_LEAST_POLLS, _LEAST_STEPS = 400, 4
_CARRIED_POLLS = 50  # into the next round
_POLLS_IN_A_STEP = 200
_LEAST_GAP_SECONDS = 0.001
# Older polls fade once there are this many, which is also the most that a round takes.
_MOST_POLLS = 6000
# A new round begins when the mean of a block of steps has moved by this share, and by more than
# three standard errors.
_CHANGE = 0.04
_BLOCK_STEPS, _BLOCK_SECONDS = 8, 0.5
# Rounds draw on an allowance of polls, so that restless step times cannot keep them going.
_ALLOWANCE = 4 * _MOST_POLLS
_ALLOWANCE_A_SECOND = 2.0


class Starvation:
    """A change in starvation changes the step time, so it is measured anew when that has moved."""

    def __init__(self, polls: Callable[[], IdlePolls | None]) -> None:
        self._polls = polls
        self._polled: Counter[str] = Counter()  # by phase
        self._idle: Counter[str] = Counter()
        self._shares: dict[str, float] | None = None
        self._round_steps: int | None = 0  # None between the rounds
        self._allowance = float(_ALLOWANCE)
        # The step time that the polls stand for, and the variance of that mean.
        self._level: tuple[float, float] | None = None
        self._block_steps, self._block_seconds, self._block_squares = 0, 0.0, 0.0

    def idle_shares(
        self,
        stretches: Sequence[Stretch],
        phases: Sequence[str],
        lengths: Sequence[float],
        ended_at: float,
    ) -> dict[str, float] | None:
        """Take in the polls of these stretches. None while nothing is known."""
        if (polls := self._polls()) is None:
            return None
        if found := list(polls.take(ended_at)):
            began_at = ended_at - sum(lengths)
            starts = list(accumulate(lengths[:-1], initial=began_at))
            for at, is_idle in found:
                if at >= began_at and (phase := phases[bisect(starts, at) - 1]) in _PHASES:
                    self._polled[phase] += 1
                    self._idle[phase] += is_idle and not _host_waits(stretches, at)
            self._allowance = max(self._allowance - len(found), 0.0)
            if not self._allowance:
                self._round_steps, polls.gap_seconds = None, RESTING_GAP_SECONDS
            if (total := self._polled.total()) > _MOST_POLLS:
                self._fade(_MOST_POLLS / total)
            if total:
                self._shares = {phase: self._idle[phase] / n for phase, n in self._polled.items()}
        return self._shares

    def end_step(self, seconds: float) -> None:
        """Set the pace of the polls for the steps to come."""
        if (polls := self._polls()) is None:
            return
        self._allowance = min(self._allowance + seconds * _ALLOWANCE_A_SECOND, _ALLOWANCE)
        self._block_steps += 1
        self._block_seconds += seconds
        self._block_squares += seconds * seconds
        if self._block_steps >= _BLOCK_STEPS and self._block_seconds >= _BLOCK_SECONDS:
            self._end_block()
        if self._round_steps is None:
            return
        self._round_steps += 1
        if self._round_steps > _LEAST_STEPS and self._is_precise():
            self._round_steps, polls.gap_seconds = None, RESTING_GAP_SECONDS
        else:
            dense = max(seconds / _POLLS_IN_A_STEP, _LEAST_GAP_SECONDS)
            polls.gap_seconds = min(dense, RESTING_GAP_SECONDS)

    def _end_block(self) -> None:
        mean = self._block_seconds / (steps := self._block_steps)
        variance = max(self._block_squares / steps - mean * mean, 0.0) / steps
        self._block_steps, self._block_seconds, self._block_squares = 0, 0.0, 0.0
        level, its_variance = self._level = self._level or (mean, variance)
        if abs(mean - level) > max(_CHANGE * level, 3 * math.sqrt(variance + its_variance)):
            self._level, self._round_steps = (mean, variance), 0
            self._fade(min(_CARRIED_POLLS / max(self._polled.total(), 1), 1))

    def _fade(self, factor: float) -> None:
        for counts in (self._polled, self._idle):
            for phase in counts:
                counts[phase] *= factor  # type: ignore[assignment]

    def _is_precise(self) -> bool:
        if (total := self._polled.total()) < _LEAST_POLLS:
            return False
        variance = sum(self._idle[p] * (1 - self._idle[p] / n) for p, n in self._polled.items())
        return math.sqrt(variance) <= _ERROR * total or total >= _MOST_POLLS - 1


def _host_waits(stretches: Sequence[Stretch], at: float) -> bool:
    """An idle device is where the host is. That may be in a wait for other ranks."""
    index = bisect(stretches, at, key=lambda stretch: host_time(stretch[0]))
    return index > 0 and stretches[index - 1][2] is not None
