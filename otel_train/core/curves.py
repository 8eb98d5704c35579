"""The course of a rank's loss and speed since it started, in bounded memory, for the page."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from otel_train.core import scalars
from otel_train.core.rates import MEDIAN_LOSS_STEPS
from otel_train.core.records import Record, ScalarRecord, StepRecord
from otel_train.core.stored import Stored

MAX_BINS = 128
MAX_EVALS = 12
# The speed is in the first of these that the steps have.
UNITS = ("tokens", "samples", "steps")

# Some steps in a row. It has `first_step` and `last_step`, and where they are known:
# - `loss`, the sum of the finite losses, their number as `losses`, `lowest_loss` and `highest_loss`
# - `nonfinite`, the number of the other losses
# - for each unit its sum, the time of those steps as "UNIT seconds", and the "lowest UNIT" a second
Bin = dict[str, float]
_RATE_KEYS = {unit: (f"{unit} seconds", f"lowest {unit}") for unit in UNITS}


def join(into: Bin, other: Mapping[str, float]) -> None:
    """It serves for later steps, and for the same steps of another rank."""
    for name, value in other.items():
        if name not in into:
            into[name] = value
        elif name.startswith(("lowest", "first")):
            into[name] = min(into[name], value)
        elif name.startswith(("highest", "last")):
            into[name] = max(into[name], value)
        else:
            into[name] += value


def coarsened(bins: Iterable[Mapping[str, float]], factor: int) -> list[Bin]:
    joined: list[Bin] = []
    for index, own in enumerate(bins):
        if index % factor == 0:
            joined.append({})
        join(joined[-1], own)
    return joined


@dataclass(frozen=True, kw_only=True)
class Curves(Stored):
    """What a rank leaves for the page. Bins go by the count of steps, so all ranks' agree."""

    steps_in_a_bin: int  # a power of two
    bins: Sequence[Mapping[str, float]]
    # The last finite losses, by their global step.
    last_losses: Mapping[str, float] = field(default_factory=dict)
    # The latest value of each eval metric, and the global step that it was logged at.
    evals: Mapping[str, float] = field(default_factory=dict)
    eval_steps: Mapping[str, int] = field(default_factory=dict)


class CurveRecorder:
    """Folds a rank's records into its curves, on its background thread."""

    def __init__(self) -> None:
        self.records = 0  # that have changed the curves
        self._steps, self._steps_in_a_bin = 0, 1
        self._bins: list[Bin] = []
        self._losses: deque[tuple[int, float]] = deque(maxlen=MEDIAN_LOSS_STEPS)
        self._evals: dict[str, tuple[int, float]] = {}

    def add(self, record: Record) -> None:
        if isinstance(record, StepRecord):
            self._add_step(record)
        elif isinstance(record, ScalarRecord) and record.kind == "custom":
            for name in filter(scalars.is_eval, record.values):
                if name in self._evals or len(self._evals) < MAX_EVALS:
                    self._evals[name] = record.global_step, record.values[name]
                    self.records += 1

    def _add_step(self, step: StepRecord) -> None:
        if self._steps == MAX_BINS * self._steps_in_a_bin:
            self._bins = coarsened(self._bins, 2)
            self._steps_in_a_bin *= 2
        if self._steps % self._steps_in_a_bin == 0:
            self._bins.append({"first_step": step.global_step})
        self._steps += 1
        self.records += 1
        own = self._bins[-1]
        own["last_step"] = step.global_step
        if (loss := step.loss) is not None and math.isfinite(loss):
            self._losses.append((step.global_step, loss))
            own["loss"] = own.get("loss", 0.0) + loss
            own["losses"] = own.get("losses", 0) + 1
            own["lowest_loss"] = min(own.get("lowest_loss", loss), loss)
            own["highest_loss"] = max(own.get("highest_loss", loss), loss)
        elif loss is not None:
            own["nonfinite"] = own.get("nonfinite", 0) + 1
        if seconds := step.step_seconds:
            for unit, amount in zip(UNITS, (step.tokens, step.samples, 1), strict=True):
                if amount is not None:
                    time, lowest = _RATE_KEYS[unit]
                    own[unit] = own.get(unit, 0) + amount
                    own[time] = own.get(time, 0.0) + seconds
                    own[lowest] = min(own.get(lowest, math.inf), amount / seconds)

    def curves(self) -> Curves:
        return Curves(
            steps_in_a_bin=self._steps_in_a_bin,
            bins=[dict(own) for own in self._bins],
            last_losses={str(step): loss for step, loss in self._losses},
            evals={name: value for name, (_, value) in self._evals.items()},
            eval_steps={name: step for name, (step, _) in self._evals.items()},
        )
