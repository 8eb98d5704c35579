"""Totals, last values and rates of the steps."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Any

from otel_train.aggregate.window import Window
from otel_train.core.budget import WAIT_PARTS, WORK_PARTS
from otel_train.core.rates import rates, timed_amounts
from otel_train.core.records import StepRecord

SHARES = ("tokens", "padding_tokens", "label_tokens", "samples", "flops")
# The step in progress lowers the rates once it is the longest, and has taken this long.
_OVERDUE_SECONDS = 1.0


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


class StepTotals:
    def __init__(self) -> None:
        self.last: StepRecord | None = None
        self.shares: dict[str, float] = {}
        self._steps = self._skipped = self._nonfinite = 0
        self._flops_have_a_hole = False
        self._parts: dict[str, float] = defaultdict(float)
        self._values = Window()
        self._times = Window()

    def add(self, step: StepRecord) -> None:
        self.last = step
        self._steps += 1
        self._skipped += step.skipped
        self._nonfinite += step.loss is not None and not math.isfinite(step.loss)
        for name in SHARES:
            if (share := getattr(step, name)) is not None:
                self.shares[name] = self.shares.get(name, 0.0) + share
        self._flops_have_a_hole |= step.flops is None and bool(step.samples or step.tokens)
        self._values.add(step.ended_at, {"loss": step.loss, "grad_norm": step.grad_norm})
        parts = self._parts
        for part, seconds in step.parts.items():
            parts[part] += seconds
        if step.step_seconds is not None:
            amounts = {"tokens": step.tokens, "flops": step.flops}
            self._times.add(step.ended_at, timed_amounts(step.step_seconds, amounts))

    def values(self, now: float, open_step_seconds: float) -> dict[str, Any]:
        self._values.advance(now)
        self._times.advance(now)
        parts = self._parts
        values: dict[str, Any] = {
            "steps": self._steps,
            "skipped_steps": self._skipped,
            "nonfinite_steps": self._nonfinite,
            "part_seconds": {part: parts[part] for part in WORK_PARTS if part in parts},
            "wait_seconds": {axis: parts[p] for axis, p in WAIT_PARTS.items() if p in parts},
            "starved_seconds": parts.get("starved"),
            **self.shares,
        }
        if self._flops_have_a_hole:
            values["flops"] = None  # a total with steps missing would be a wrong number
        if (last := self.last) is None:
            return values
        longest = self._times.maximum("seconds")
        is_overdue = longest is not None and open_step_seconds > max(longest, _OVERDUE_SECONDS)
        overdue = open_step_seconds if is_overdue else 0.0
        found = rates(self._times.total, last.peak_flops, overdue)
        if last.flops is None:
            found |= {"flops_per_second": None, "mfu": None}
        return (
            values
            | found
            | {
                "step_seconds": self._times.mean("seconds"),
                "max_step_seconds": longest,
                "loss": finite(last.loss),
                "loss_mean": self._values.mean("loss"),
                "loss_max": self._values.maximum("loss"),
                "grad_norm": finite(last.grad_norm),
                "grad_norm_max": self._values.maximum("grad_norm"),
                "loss_scale": finite(last.loss_scale),
                "peak_flops": last.peak_flops,
                "token_flops": last.token_flops,
            }
        )
