"""Tells a loss that has diverged from one that rises because the task has changed.

A harder task or a heavier term raises the loss slowly, or in one leap from which it falls again.
Unstable updates raise it fast, and go on raising it.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from otel_train.core.bad_steps import Diverged
from otel_train.core.records import StepRecord

_OPENING_STEPS = 16
_RECENT_STEPS = 8
# Far above the start is this many times it. Losses that begin near zero must also pass 1.
_FAR = 3.0
_FAR_STEPS = 20
_SLACK = 0.75  # a loss that has passed a bar stays above it down to this share
_FIRST_LEAP = 8.0  # that the first updates must cause, if the loss does not rise on
_FEWEST_STEPS = 5  # at the end of a short run
# No change of the task explains this many times the start.
_RUNAWAY = 1000.0
# A loss that had halved is back at its start from this share of it on.
_BACK = 0.75
_BACK_STEPS = 50
_LEAST_START = 0.1
# A model that its first updates have ruined often settles at its first loss, which is that of
# guessing. Sound recipes may leap tenfold, and stay there for a while too.
_BLOW_UP = 30.0
_RUINED_STEPS = 100
# The first loss may be low by chance: a little with few rows, and by any factor with few values.
_FEW_ROWS = 8
_FEW_VALUES = 4
_SURELY_FAR = 10.0
# A leap in the first steps is measured from little but that first loss, so it must go further.
_FAR_FROM_FIRST = 50.0


def highest_rate(step: StepRecord) -> float | None:
    return max(step.learning_rates.values(), default=None)


def _noise(losses: Sequence[float]) -> float:
    """The usual factor between one loss and the next."""
    pairs = pairwise(max(loss, 1e-30) for loss in losses)
    return median(max(one / other, other / one) for one, other in pairs)


class _Stretch:
    """Steps whose loss is above some bar, but for a few."""

    def __init__(
        self, figures: dict[str, Any], step: StepRecord, age: int, before: Sequence[float]
    ) -> None:
        self.figures, self.step, self.age = figures, step, age
        self.before = median(before[:3])  # some steps ahead of it
        self.previous = before[-1]
        self.first: list[float] = []
        self.last: deque[float] = deque(maxlen=_BACK_STEPS)
        self.lows: deque[bool] = deque(maxlen=_RECENT_STEPS)
        self.earlier_rate: float | None = None

    def goes_on_with(self, loss: float, bar: float) -> bool:
        if len(self.first) < _FAR_STEPS:
            self.first.append(loss)
        self.last.append(loss)
        self.lows.append(loss < _SLACK * bar)
        return sum(self.lows) < 3

    def latest(self, steps: int) -> list[float]:
        return list(self.last)[-steps:]

    @property
    def burst(self) -> float:
        """The most that several of its first losses in a row have reached. Noise comes singly."""
        starts = range(len(self.first) - _FEWEST_STEPS + 1)
        return max((min(self.first[n : n + _FEWEST_STEPS]) for n in starts), default=0.0)

    @property
    def has_leapt(self) -> bool:
        pairs = pairwise([self.previous, *self.first[:_RECENT_STEPS]])
        return any(later >= _FIRST_LEAP * earlier for earlier, later in pairs)

    def comes_from_updates(self, noise: float) -> bool:
        if max(self.first[:3]) < max(_FAR, noise**3) * self.before:
            return False
        has_grown = max(self.first[:_RECENT_STEPS]) > max(2.0, noise**4) * self.first[0]
        is_at_once = self.age <= 3 and max(self.first) >= _FIRST_LEAP * self.before
        return has_grown or is_at_once or self.earlier_rate is not None


class Divergence:
    """Follows the finite losses of one fit. `describe` gives a step's fields of a `BadStep`."""

    def __init__(self, describe: Callable[[StepRecord], dict[str, Any]]) -> None:
        self._describe = describe
        self._age = 0
        self._opening: list[float] = []
        self._first = self._start = 0.0
        self._load: float | None = None
        self._has_few_rows = False
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._losses: deque[float] = deque(maxlen=_FEWEST_STEPS)  # as they were given
        self._rates: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._top_rate = 0.0  # of the steps before those
        self._groups: object = None
        self._lowest = math.inf
        self._rate_at_lowest = 0.0  # the highest up to then
        self._depth = 0.0  # how far below zero it has been
        # The loss is not one that training drives down, as in a GAN or in RL.
        self._is_free = False
        self._far: _Stretch | None = None
        self._back: _Stretch | None = None
        self._blow_up: _Stretch | None = None  # until the loss has fallen below its start

    def add(self, step: StepRecord, loss: float, *, has_rival: bool) -> None:
        self._age += 1
        self._losses.append(loss)
        load = step.tokens or step.samples
        if self._age == 1:
            self._first = loss
            self._load, self._has_few_rows = load, (step.samples or 0) < _FEW_ROWS
        if load and self._load and load > self._load:
            loss *= self._load / load  # it may be a sum
        groups = step.learning_rates.keys() or self._groups
        self._is_free |= has_rival or loss < 0 or self._groups not in (None, groups)
        self._groups, self._depth = groups, max(self._depth, -loss)
        if self._age <= _OPENING_STEPS:
            self._open_with(abs(loss))
        if self._recent:
            self._far = self._extend(self._far, step, loss, max(_FAR * self._start, 1.0))
            if self._has_fallen:
                self._back = self._extend(self._back, step, loss, _BACK * self._start)
        self._recent.append(loss)
        if self._age <= _OPENING_STEPS and self._blow_up is None and (far := self._far):
            self._blow_up = far if far.burst >= _BLOW_UP * max(self._start, 1.0) else None
        if self._age % _RECENT_STEPS == 0:
            self._end_block(sum(self._recent) / _RECENT_STEPS)
        if (rate := highest_rate(step)) is not None:
            if len(self._rates) == _RECENT_STEPS:
                self._top_rate = max(self._top_rate, self._rates[0])
            self._rates.append(rate)

    def _end_block(self, mean: float) -> None:
        if mean < self._lowest:
            self._lowest, self._rate_at_lowest = mean, max([self._top_rate, *self._rates])
        if mean < _BACK * self._start:
            self._blow_up = None

    def _open_with(self, loss: float) -> None:
        """Only the first loss comes before any update, so later ones count if they are like it."""
        first = self._opening[0] if self._opening else loss
        if (self._load or 0) < _FEW_VALUES:
            if loss <= _RUNAWAY * max(first, 1.0):
                self._opening.append(loss)
            self._start = fmean(self._opening)
        elif first / _FAR <= loss <= _FAR * first and not (self._far or self._blow_up):
            self._opening.append(loss)
            self._start = median(self._opening)

    @property
    def _has_fallen(self) -> bool:
        return self._start >= _LEAST_START and self._lowest <= self._start / 2

    def _extend(
        self, stretch: _Stretch | None, step: StepRecord, loss: float, bar: float
    ) -> _Stretch | None:
        if stretch is None:
            if loss < bar:
                return None
            stretch = _Stretch(self._describe(step), step, self._age, list(self._recent))
            if self._top_rate and max(self._rates) >= _FAR * self._top_rate:
                stretch.earlier_rate = self._top_rate
        return stretch if stretch.goes_on_with(loss, bar) else None

    @property
    def is_far_up(self) -> bool:
        return self._far is not None and not self._is_free

    @property
    def has_recovered(self) -> bool:
        bar = _BACK * self._start if self._has_fallen else max(_FAR * self._start, 1.0) / 2
        return not (self._far or self._back or self._blow_up) and median(self._recent) < bar

    def found(self, *, final: bool = False) -> tuple[StepRecord, Diverged] | None:
        """The first step of the rise, and its evidence."""
        far, back, blow_up = self._far, self._back, self._blow_up
        if far is not None and self._stays_far(far, final):
            stretch, earlier_rate = blow_up or far, far.earlier_rate
        elif blow_up is not None and self._stays_ruined(blow_up, final):
            stretch, earlier_rate = blow_up, blow_up.earlier_rate
        elif back is not None and self._stays_back(back):
            stretch, earlier_rate = back, back.earlier_rate or self._outgrown_rate(back)
        else:
            return None
        evidence = Diverged(
            first_loss=self._first,
            level=median(self._losses),
            highest_loss=max(*stretch.first, *stretch.last),
            lowest_loss=self._lowest if self._has_fallen else None,
            earlier_rate=earlier_rate,
            **stretch.figures,
        )
        return stretch.step, evidence

    def _stays_far(self, far: _Stretch, final: bool) -> bool:
        if len(far.last) < _FEWEST_STEPS:
            return False
        losses, scale = far.latest(_FAR_STEPS), max(self._start, self._depth, 1.0)
        latest, earlier = losses[-_FEWEST_STEPS:], losses[:-_FEWEST_STEPS] or losses
        if min(latest) >= _RUNAWAY * scale and (final or latest[-1] >= latest[0]):
            return True
        is_short_run = final and far.age <= _OPENING_STEPS
        if self._is_free or far.lows[-1] or (len(losses) < _FAR_STEPS and not is_short_run):
            return False
        if min(losses) < 1.5 * self._start:
            return False  # the start is one of the values that it still takes
        # The latest steps alone would sooner or later be quiet by chance.
        level, noise = median(latest), max(_noise(far.first), _noise(far.last))
        if level < median(earlier) / 2 and not (final and level >= _SURELY_FAR * scale):
            return False  # it is on its way back
        is_unsure = self._has_few_rows or len(losses) < _FAR_STEPS
        factor = max(noise**5, _SURELY_FAR if is_unsure else _FAR)
        if far.age <= _OPENING_STEPS and far.earlier_rate is None:
            # A target that grows raises it by degrees, and then it levels off.
            is_rising = len(losses) == _FAR_STEPS and level > max(2.0, noise**3) * median(earlier)
            if not (is_rising or (far.has_leapt and far.burst >= _FAR_FROM_FIRST * scale)):
                return False
        return level >= factor * self._start and far.comes_from_updates(noise)

    def _stays_ruined(self, blow_up: _Stretch, final: bool) -> bool:
        steps = _RECENT_STEPS if final else _RUINED_STEPS
        is_due = not self._is_free and self._age >= steps
        # Otherwise the leap may only be that from a first loss that was low by chance.
        level, burst = median(self._recent), blow_up.burst
        is_sure = burst >= _SURELY_FAR * min(level, _BLOW_UP * max(self._start, 1.0))
        return is_due and is_sure and level >= _BACK * self._start

    def _outgrown_rate(self, back: _Stretch) -> float | None:
        """The rate at which the loss was lowest, if a warm-up has gone far beyond it."""
        rate = highest_rate(back.step) or 0.0
        return self._rate_at_lowest if rate >= _FAR * self._rate_at_lowest > 0 else None

    def _stays_back(self, back: _Stretch) -> bool:
        if self._is_free or len(back.last) < _BACK_STEPS:
            return False
        losses, half = list(back.last), _BACK_STEPS // 2
        earlier, level = median(losses[:half]), median(losses[half:])
        if level < 0.9 * self._start or level < 0.95 * earlier:
            return False
        is_guessing = max(earlier, level) <= 1.25 * self._start
        if is_guessing and self._outgrown_rate(back):
            return True
        return back.comes_from_updates(_noise(losses))
