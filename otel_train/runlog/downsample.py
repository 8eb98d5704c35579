"""Turns a rank's rows into one reading every `log_every` steps, for the console and the mirrors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from otel_train.core.rates import rates, timed_amounts
from otel_train.core.timestamps import unix_time
from otel_train.runlog.rows import Row

MAX_NAMES = 1000
_LAST_VALUES = ("loss", "grad_norm", "loss_scale")
_MEMORY = ("peak_allocated_bytes", "peak_reserved_bytes", "capacity_bytes", "resident_bytes")
_OTHERS = ("mfu", "step_seconds", "data_seconds", "global_step", "nonfinite_steps")


class Reading(NamedTuple):
    """The values that a mirror shows for one step."""

    step: int
    at: float
    values: dict[str, float]
    custom: dict[str, float]

    def named(self, prefix: str = "train/", custom_prefix: str = "") -> dict[str, float]:
        """A custom name is kept, unless it is one of ours."""
        own = {prefix + name: value for name, value in self.values.items()}
        return own | {
            ("custom/" if _is_ours(name, prefix) else custom_prefix) + name: value
            for name, value in self.custom.items()
        }


def _is_ours(name: str, prefix: str) -> bool:
    rest = name.removeprefix(prefix)
    own = (*_LAST_VALUES, *_MEMORY, *_OTHERS)
    return rest != name and (rest in own or rest.startswith(("learning_rate/", "device_")))


class Readings:
    """Losses are the step's own. Times and rates are over the steps since the last reading."""

    def __init__(self, every: int) -> None:
        self._every = every
        self._sums: Counter[str] = Counter()
        self._memory: dict[str, float] = {}
        self._rates: dict[str, float] = {}
        self._logged_at: dict[str, int] = {}
        self._unsent = Reading(0, 0.0, {}, {})
        self._unread: Row | None = None
        self._is_first = True
        self.nonfinite_steps = 0

    def of(self, row: Row) -> Iterator[Reading]:
        kind = row["type"]
        if by_group := row.get("learning_rates"):
            self._rates |= {f"learning_rate/{group}": float(r) for group, r in by_group.items()}
        if kind == "step":
            self._add(row)
            if self._is_first or row["global_step"] % self._every == 0:
                yield self._read(row)
        elif kind == "scalars":
            yield from self._custom(row)
        elif kind in ("sample", "end"):
            self._memory = {name: row[name] for name in _MEMORY if name in row}
        if kind == "end":
            if self._unread is not None:
                yield self._read(self._unread)
            if self._unsent.custom:
                yield self._unsent

    def _add(self, row: Row) -> None:
        self._unread, sums = row, self._sums
        self.nonfinite_steps += not math.isfinite(float(row["loss"] or 0))
        if seconds := row["step_seconds"]:
            sums["steps"] += 1
            sums["data"] += row["phase_seconds"].get("data", 0)
            sums.update(timed_amounts(seconds, row))

    def _read(self, row: Row) -> Reading:
        sums, self._sums, self._unread, self._is_first = self._sums, Counter(), None, False
        values = {name: float(row[name]) for name in _LAST_VALUES if row.get(name) is not None}
        if self.nonfinite_steps:  # which may all lie between two readings
            values["nonfinite_steps"] = self.nonfinite_steps
        if steps := sums["steps"]:
            values["step_seconds"] = sums["seconds"] / steps
            if sums["data"]:  # with no loader and no run.track, it is not known
                values["data_seconds"] = sums["data"] / steps
        for name, rate in rates(sums.get, row.get("peak_flops")).items():
            values[name if name == "mfu" else f"device_{name}"] = rate
        at = unix_time(row["created_at"])
        return Reading(row["global_step"], at, values | self._rates | self._memory, {})

    def _custom(self, row: Row) -> Iterator[Reading]:
        """A name that is logged at every step is thinned. Any other value is passed on."""
        step = row["global_step"]
        due: dict[str, float] = {}
        skipped: dict[str, float] = {}
        for name, value in row.get("values", {}).items():
            if len(self._logged_at) >= MAX_NAMES and name not in self._logged_at:
                continue
            is_due = step % self._every == 0 or self._logged_at.get(name) not in (step - 1, step)
            (due if is_due else skipped)[name] = float(value)
            self._logged_at[name] = step
        at = unix_time(row["created_at"])
        same_step = self._unsent.custom if self._unsent.step == step else {}
        self._unsent = Reading(step, at, {}, same_step | skipped)
        if due:
            yield Reading(step, at, {}, due)
