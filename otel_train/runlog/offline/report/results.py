"""What a run came to: its eval loss, and its speed over all the steps that it kept."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from otel_train.core.masking import name_words
from otel_train.core.rates import AMOUNTS, MEDIAN_LOSS_STEPS
from otel_train.core.scalars import is_eval
from otel_train.runlog.offline.history import Column, Curves


class EvalLoss(NamedTuple):
    """A run's last eval loss, and its lowest finite one."""

    last: float
    best: float | None
    best_step: int | None


class Speed(NamedTuple):
    """Means over the steps that were timed. The amounts and their rates are the whole job's."""

    step_seconds: float
    standard_error: float  # of that mean
    work: dict[str, float]  # the tokens, samples and FLOPs of a step, and the number of ranks
    per_second: dict[str, float]  # of the first three
    mfu: float | None


def eval_loss_name(runs: Sequence[Curves]) -> str | None:
    """The one scalar by which they are compared: the eval loss that most of them have."""
    uses = Counter(n for run in runs for n in run.custom if is_eval(n) and "loss" in name_words(n))

    def order(name: str) -> tuple[bool, int, bool, int, str]:
        words = name_words(name)
        # Lightning's `_step` is the loss of a single batch.
        return "test" in words, -uses[name], "step" in words, len(words), name

    return min(uses, key=order, default=None)


def eval_loss_of(run: Curves, name: str | None) -> EvalLoss | None:
    if name is None or name not in run.custom:
        return None
    table = run.custom[name]
    column = table.mean("value")
    values, steps = column.compressed(), table.steps[~np.ma.getmaskarray(column)]
    if not len(values):
        return None
    best = int(np.where(np.isfinite(values), values, math.inf).argmin())
    if not math.isfinite(values[best]):
        return EvalLoss(float(values[-1]), None, None)
    return EvalLoss(float(values[-1]), float(values[best]), int(steps[best]))


def final_loss(run: Curves) -> float | None:
    """The median of the last finite losses, unless the very last loss is not finite."""
    losses = run.steps.mean("loss").compressed()
    if not len(losses):
        return None
    if not math.isfinite(losses[-1]):
        return float(losses[-1])
    return float(np.median(losses[np.isfinite(losses)][-MEDIAN_LOSS_STEPS:]))


def speed_of(run: Curves) -> Speed | None:
    table = run.steps
    seconds = np.ma.masked_less_equal(np.ma.masked_invalid(table.mean("step_seconds")), 0)
    if not (steps := seconds.count()):
        return None

    def mean_rate(rates: Column) -> float | None:
        """Weighted by each step's time, which makes it the total amount over the total time."""
        amounts = np.ma.masked_invalid(rates) * seconds
        is_known = ~np.ma.getmaskarray(amounts)
        return float(amounts.sum() / seconds[is_known].sum()) if is_known.any() else None

    mean = float(seconds.mean())
    rates = {name: rate for name in AMOUNTS if (rate := mean_rate(table.total(name) / seconds))}
    work = {"ranks": run.parts[-1].world_size} | {n: rate * mean for n, rate in rates.items()}
    error = float(seconds.std()) / math.sqrt(steps) if steps > 1 else math.inf
    return Speed(mean, error, work, rates, mean_rate(run.columns()["mfu"]()))
