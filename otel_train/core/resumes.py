"""Judges whether the learning rate and the loss carry on after a resume.

A script may change either on purpose. So a change counts only if it has the mark of a state that
was not restored, such as a schedule that repeats the run's very first rates.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from otel_train.core.bugs import Bug
from otel_train.core.stored import Stored

JUDGED_STEPS = 8
_LOSSES_KEPT = 16
_RATES_KEPT = 4
# What is known of the past may end this far short of the checkpoint, as a killed rank's log does.
_MAX_UNSEEN_STEPS = 16


class Point(NamedTuple):
    """One step."""

    step: int
    rate: float | None
    loss: float | None

    @classmethod
    def of(cls, step: int, rates: Mapping[str, float | None], loss: float | None) -> Point:
        finite = [rate for rate in rates.values() if rate is not None and math.isfinite(rate)]
        has_loss = loss is not None and math.isfinite(loss)
        return cls(step, max(finite, default=None), loss if has_loss else None)


@dataclass(frozen=True, kw_only=True)
class Past(Stored):
    """How a run began, and where it stood at one step."""

    step: int = 0
    opening_rates: Sequence[float] = ()
    opening_loss: float | None = None
    rates: Sequence[float] = ()  # the last few that differ from each other
    has_fallen: bool = False  # the rate
    has_cycled: bool = False  # it rose again after that
    losses: Sequence[float] = ()  # of the last steps
    target_steps: int | None = None
    was_cut_short: bool = False  # only a log shows that the start did not finish
    setup: str = ""  # equal for starts with the same config and number of ranks


def setup_of(config_digest: str, world_size: object) -> str:
    return f"{config_digest}/{world_size}"


class Trail:
    """Makes a `Past` of a run's steps, in their order."""

    def __init__(self, past: Past | None = None) -> None:
        past = past or Past()
        self._step, self._opening_loss = past.step, past.opening_loss
        self._opening_rates = list(past.opening_rates)
        self._rates = deque(past.rates, maxlen=_RATES_KEPT)
        self._losses = deque(past.losses, maxlen=_LOSSES_KEPT)
        self._has_fallen, self._has_cycled = past.has_fallen, past.has_cycled

    def add(self, point: Point) -> None:
        self._step, rate, loss = point
        if self._step == 1:
            self._opening_loss = loss
        if loss is not None:
            self._losses.append(loss)
        if rate is None:
            return
        if self._step == len(self._opening_rates) + 1 <= JUDGED_STEPS + 2:
            self._opening_rates.append(rate)
        if not self._rates:
            self._rates.append(rate)
        elif rate != self._rates[-1]:
            self._has_cycled |= self._has_fallen and rate > self._rates[-1]
            self._has_fallen |= rate < self._rates[-1]
            self._rates.append(rate)

    def past(self, target_steps: int | None, setup: str) -> Past:
        return Past(
            step=self._step,
            opening_rates=list(self._opening_rates),
            opening_loss=self._opening_loss,
            rates=list(self._rates),
            has_fallen=self._has_fallen,
            has_cycled=self._has_cycled,
            losses=list(self._losses),
            target_steps=target_steps,
            setup=setup,
        )


class Resume(NamedTuple):
    """The steps around one checkpoint."""

    past: Past
    after: Sequence[Point]  # the first JUDGED_STEPS of the start that has resumed
    # The same steps, as far as the earlier start had gone on beyond its checkpoint.
    repeated: Sequence[Point] = ()
    has_new_optimizer: bool = False  # whose state was empty, though it keeps one


def mismatch(resume: Resume, setup: str) -> Bug | None:
    past, after = resume.past, resume.after
    step = after[0].step - 1
    is_new_stage = past.setup != setup or step >= (past.target_steps or math.inf)
    if is_new_stage or step < _LOSSES_KEPT or not 0 <= step - past.step <= _MAX_UNSEEN_STEPS:
        return None
    rates = [point.rate for point in after if point.rate is not None]
    losses = [point.loss for point in after if point.loss is not None]
    form = _form_of_loss(resume, losses) if len(losses) == len(after) else None
    if len(rates) == len(after) and past.rates and not _rate_carries_on(resume, rates):
        if not _begins_again(resume, rates):
            return None  # the script has chosen another rate, and may have changed more
        form = form if form == "weights" else "schedule"
    if form is None:
        return None
    return Bug(
        form=form,
        first_step=after[0].step,
        last_step=after[-1].step,
        losses=losses,
        rates=rates,
        rate_before=past.rates[-1] if past.rates else None,
        loss_before=median(past.losses) if past.losses else None,
        opening_loss=past.opening_loss,
    )


def _rate_carries_on(resume: Resume, rates: list[float]) -> bool:
    """The second step is the one to go by. The first may have the rate of a loaded optimizer."""
    expected = [point.rate for point in resume.repeated[:3] if point.rate is not None]
    expected = expected if len(expected) > 1 else [resume.past.rates[-1]]
    return any(math.isclose(rates[1], rate, rel_tol=0.2) for rate in expected)


def _begins_again(resume: Resume, rates: list[float]) -> bool:
    past, later = resume.past, rates[1:]
    openings = (past.opening_rates[shift : shift + len(later)] for shift in range(3))
    if not any(_are_close(later, opening) for opening in openings):
        return False
    # A step decay may lead down to the rate of a warm-up's first epoch.
    is_decay = len(set(later)) == 1 and 0 < later[0] < past.rates[-1]
    unseen = resume.after[0].step - 1 - past.step
    if resume.repeated:  # the checkpoint may lie among those, if a scaler has skipped some steps
        unseen += max(JUDGED_STEPS, past.step // 100)
    if is_decay or past.has_cycled or _has_run_out(past.rates, unseen):
        return False
    is_warm_up = later[-1] > later[0]
    return not is_warm_up or _was_to_go_on(past, rates[0])


def _was_to_go_on(past: Past, first_rate: float) -> bool:
    """A new stage warms up again too. But it follows one that had done its work.

    Nor does it take one step at the old rate, as a loaded optimizer does under a new scheduler.
    """
    has_old_rate = math.isclose(first_rate, past.rates[-1], rel_tol=0.2)
    return past.was_cut_short or past.target_steps is not None or has_old_rate


def _are_close(ours: Sequence[float], theirs: Sequence[float]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs)


def _has_run_out(rates: Sequence[float], unseen: int) -> bool:
    """Whether the rate was annealed to its end, where a warm restart or a new stage is due."""
    falls = [earlier - later for earlier, later in pairwise(rates)]
    if rates[-1] == 0:
        return True
    if len(falls) < 2 or min(falls[-2:]) <= 0:
        return False
    if math.isclose(rates[-1] * rates[-3], rates[-2] ** 2, rel_tol=1e-6):
        return False  # a decay by a factor has no end
    # The last falls of a cosine to a floor are as 7, 5, 3 and 1.
    levels_off = falls[-1] / falls[-2] < (2 * unseen + 4) / (2 * unseen + 5)
    return levels_off or rates[-1] <= (1.5 + unseen) * falls[-1]


def _form_of_loss(resume: Resume, losses: list[float]) -> str | None:
    past = resume.past
    repeated = [point.loss for point in resume.repeated if point.loss is not None]
    if len(past.losses) < _LOSSES_KEPT or past.opening_loss is None:
        return None
    level = median(past.losses)
    progress = past.opening_loss - level
    reach = max([*past.losses, *repeated]) - level
    bar = level + max(3 * reach, 0.25 * abs(level), 0.02 * progress)
    if past.opening_loss <= bar:
        return None  # it has learned too little for anything to be lost
    if min(losses[:3]) > bar:
        if abs(losses[0] - past.opening_loss) <= 0.25 * progress:
            return "weights"
        # New data would do the same, but a start that was cut short was not about to get any.
        return "loss" if len(repeated) > 2 and median(losses) > bar else None
    # Its weights are the old ones until it has updated them.
    has_risen = losses[0] <= bar < sorted(losses)[-3]
    return "optimizer" if resume.has_new_optimizer and has_risen else None
