"""Judges step by step how long ranks wait for one that comes later, and why that one is late.

In each step the rank that waits least has waited only for the collectives themselves. What the
others wait beyond that is imbalance. Its causes are then taken out of the ranks' busy times one
after another, and each is credited with what that takes off the slowest rank's.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import mul, sub
from statistics import fmean, median, median_low, pstdev
from typing import NamedTuple

from otel_train.core import criteria
from otel_train.core.criteria import STEPS_TO_JUDGE, Load
from otel_train.incidents.speed.pace import Pace

Table = list[list[float]]  # a row for each rank, and a column for each step

# Work explains lateness if the two go together this closely.
_CORRELATION = 0.6
# Attention grows with the square of the length, so 1% more work takes at most about 2% more time.
_MAX_ELASTICITY = 2.5
# A rank's lag must be this many standard errors, or it may only have been unlucky more often.
_SURE = 3.0
# The causes are looked for from this share of the step time.
_WORTH_EXPLAINING = 0.02


class Cause(NamedTuple):
    seconds: float  # that a step would lose without it
    paces: Sequence[Pace] = ()  # where it lies, unless it moves between the ranks
    ratio: float = 1.0  # of a step's largest work to its mean work


@dataclass(frozen=True)
class Imbalance:
    """Its times are seconds of a mean step."""

    seconds: float
    other_waits: Mapping[str, float]  # by part
    # By `stage`, `gc`, `data`, `tokens`, `document_tokens`, `worker` or `unexplained`.
    causes: Mapping[str, Cause] = field(default_factory=dict)


class _Steps:
    """The steps that all of these ranks have kept."""

    def __init__(self, paces: Sequence[Pace]) -> None:
        self._kept = [pace.profile.kept_steps for pace in paces if pace.profile.kept_steps]
        numbers = [set(kept.global_steps) for kept in self._kept]
        self.common = set.intersection(*numbers) if len(numbers) == len(paces) else set()

    def table(self, figure: str) -> Table:
        rows, common, none = [], self.common, [0.0] * len(self.common)
        for kept in self._kept:
            values = kept.figures.get(figure)
            if values is not None and len(kept.global_steps) != len(common):
                pairs = zip(kept.global_steps, values, strict=True)
                values = list({n: value for n, value in pairs if n in common}.values())
            rows.append(none if values is None else list(values))
        return rows


def imbalance_of(paces: Sequence[Pace], waits: Mapping[str, float]) -> Imbalance | None:
    """`waits` are the mean rank's, by part. None if the ranks cannot be compared."""
    steps = _Steps(paces)
    if len(paces) < 2 or len(steps.common) < STEPS_TO_JUDGE:
        return None
    busy, total = steps.table("busy"), sum(waits.values())
    least = _least_waits(tables := {part: steps.table(part) for part in waits})
    # Rare pauses miss the kept steps. So does a rare slow collective, which is no imbalance.
    unkept = _unkept([pace.busy or 0.0 for pace in paces], busy)
    missed = sum(unkept) - fmean(unkept)
    paused = max(pace.paused for pace in paces) - fmean(pace.paused for pace in paces)
    seen = _slowest(busy) - fmean(map(fmean, busy))
    seconds = max(min(total - sum(least.values()), seen + missed + paused), 0.0)
    rare = {p: max(waits[p] - fmean(map(fmean, table)), 0.0) for p, table in tables.items()}
    rare = _scaled(rare, max(total - seconds - sum(least.values()), 0.0))
    other_waits = _scaled({part: least[part] + rare[part] for part in waits}, total - seconds)
    if seconds < _WORTH_EXPLAINING * paces[0].seconds:
        return Imbalance(seconds, other_waits)
    causes = _Lateness(paces, steps, busy).causes(max(seconds - seen - paused, 0.0))
    for name, cause in causes.items():
        # No cause saves more than the others wait for the ranks that have it.
        waiting = len(paces) - max(len(cause.paces), 1)
        most = max(seconds - paused, 0.0) * len(paces) / max(waiting, 1)
        causes[name] = cause._replace(seconds=min(cause.seconds, most))
    return Imbalance(seconds, other_waits, causes)


def _scaled(weights: Mapping[str, float], total: float) -> dict[str, float]:
    whole = sum(weights.values())
    return {name: total * (w / whole if whole else 1 / len(weights)) for name, w in weights.items()}


def _slowest(table: Table) -> float:
    return fmean(map(max, zip(*table, strict=True)))


def _least_waits(tables: Mapping[str, Table]) -> dict[str, float]:
    """The waits of the rank that waits least in each step."""
    by_rank = zip(*tables.values(), strict=True)
    totals = [list(map(sum, zip(*rows, strict=True))) for rows in by_rank]
    latest = [column.index(min(column)) for column in zip(*totals, strict=True)]
    return {
        part: fmean(table[rank][step] for step, rank in enumerate(latest))
        for part, table in tables.items()
    }


def _unkept(means: Sequence[float], table: Table) -> list[float]:
    """By how much each rank's mean over all steps exceeds that over the kept ones."""
    return [max(mean - fmean(row), 0.0) for mean, row in zip(means, table, strict=True)]


def _less_each_steps(level: Callable[[Sequence[float]], float], table: Table) -> Table:
    levels = list(map(level, zip(*table, strict=True)))
    return [list(map(sub, row, levels)) for row in table]


def _less_each_ranks_mean(table: Table) -> Table:
    return [[n - mean for n in row] for row, mean in zip(table, map(fmean, table), strict=True)]


def _dot(one: Table, other: Table) -> float:
    return sum(sum(map(mul, a, b)) for a, b in zip(one, other, strict=True))


class _Lateness:
    """The ranks' busy times, less the causes that have been found so far."""

    def __init__(self, paces: Sequence[Pace], steps: _Steps, busy: Table) -> None:
        self._paces, self._steps, self._busy = paces, steps, busy
        self._means = [pace.busy or 0.0 for pace in paces]  # over all steps
        self._slowest = _slowest(busy)

    def causes(self, missed: float) -> dict[str, Cause]:
        """`missed` is the imbalance that the kept steps do not show."""
        causes = {"stage": self._stage()}
        for name in ("gc", "data"):
            table, means = self._steps.table(name), self._means_of(name)
            unkept = sum(_unkept(means, table))
            seconds = self._take_out(_less_each_steps(min, table), means)
            causes[name] = Cause(seconds + min(unkept, missed))
            missed -= min(unkept, missed)
        causes |= {name: self._work(name) for name in ("tokens", "document_tokens")}
        causes["worker"] = self._worker()
        left = self._slowest - fmean(map(fmean, self._busy))
        causes["unexplained"] = Cause(left + (0.0 if causes["worker"].paces else missed))
        return {name: cause for name, cause in causes.items() if cause.seconds > 0}

    def _means_of(self, figure: str) -> list[float]:
        """Each rank's, over all of its steps."""
        if figure == "data":
            return [pace.parts.get("data", 0.0) for pace in self._paces]
        total = "gc_seconds" if figure == "gc" else figure
        return [getattr(pace.profile, total) / pace.steps for pace in self._paces]

    def _take_out(self, table: Table, means: Sequence[float]) -> float:
        """Gives what that saves. `means` are over all steps, which a few do not stand for."""
        self._busy = [list(map(sub, a, b)) for a, b in zip(self._busy, table, strict=True)]
        self._means = list(map(sub, self._means, means))
        before, self._slowest = self._slowest, _slowest(self._busy)
        return before - self._slowest

    def _stage(self) -> Cause:
        """A stage goes by its faster ranks, so that one bad worker does not make it heavy."""
        stages = defaultdict(list)
        for pace, busy in zip(self._paces, self._means, strict=True):
            stages[pace.stage].append(busy)
        if len(stages) < 2:
            return Cause(0.0)
        levels = {stage: median_low(busy) for stage, busy in stages.items()}
        mean, heaviest = fmean(levels.values()), max(levels, key=levels.__getitem__)
        lags = [levels[pace.stage] - mean for pace in self._paces]
        seconds = self._take_out([[lag] * len(self._steps.common) for lag in lags], lags)
        return Cause(seconds, [pace for pace in self._paces if pace.stage == heaviest])

    def _work(self, figure: str) -> Cause:
        table = self._steps.table(figure)
        known = [index for index, row in enumerate(table) if all(row)]
        if len(known) < 2:
            return Cause(0.0)
        means = list(map(fmean, zip(*(table[index] for index in known), strict=True)))
        work = [[n / mean - 1 for n, mean in zip(table[i], means, strict=True)] for i in known]
        lag = _less_each_steps(fmean, [self._busy[index] for index in known])
        # Where each rank's work varies, that alone is used, and a slow rank cannot pass for work.
        varying = _less_each_ranks_mean(work)
        if _dot(varying, varying) > _dot(work, work) / 4:
            lag = _less_each_ranks_mean(lag)
        else:
            varying = work
        spread, together = _dot(varying, varying), _dot(varying, lag)
        if spread <= 0 or together <= _CORRELATION * math.sqrt(spread * _dot(lag, lag)):
            return Cause(0.0)
        if (slope := together / spread) > _MAX_ELASTICITY * fmean(self._means):
            return Cause(0.0)
        fitted = dict(zip(known, ([slope * n for n in row] for row in work), strict=True))
        none, excess = [0.0] * len(means), _slowest(work)
        overall = self._means_of(figure)
        usual = fmean(overall[index] for index in known) or math.inf
        lags = [slope * (mean / usual - 1) if mean else 0.0 for mean in overall]
        seconds = self._take_out([fitted.get(index, none) for index in range(len(table))], lags)
        laden = (i for i, row in zip(known, work, strict=True) if median_low(row) > excess / 2)
        return Cause(
            seconds, [self._paces[i] for i in laden] if varying is work else (), 1 + excess
        )

    def _worker(self) -> Cause:
        """The ranks of one bad node are about as slow as each other."""
        loads = {
            index: Load(None, pace.steps, pace.seconds, busy)
            for index, (pace, busy) in enumerate(zip(self._paces, self._means, strict=True))
        }
        usual = median_low(self._means)
        peers = [index for index, busy in enumerate(self._means) if busy <= usual]
        worst = max(loads, key=self._means.__getitem__)
        if (found := criteria.straggler({i: loads[i] for i in (*peers, worst)})) is None:
            return Cause(0.0)
        usual_steps = list(map(median, zip(*(self._busy[index] for index in peers), strict=True)))
        doubt = pstdev(map(sub, self._busy[worst], usual_steps)) / math.sqrt(loads[worst].steps)
        if (excess := found[1]) < _SURE * doubt:
            return Cause(0.0)
        lags = [busy - usual if busy - usual >= 0.6 * excess else 0.0 for busy in self._means]
        slow = sorted((i for i, lag in enumerate(lags) if lag), key=lambda index: -lags[index])
        none = [0.0] * len(usual_steps)
        own = zip(lags, self._busy, strict=True)
        self._take_out(
            [list(map(sub, row, usual_steps)) if lag else none for lag, row in own], lags
        )
        return Cause(max(lags), [self._paces[index] for index in slow])
