"""Totals, last values and rates of the steps."""

from __future__ import annotations

import math
from typing import Any

from otel_train.aggregate.window import Window
from otel_train.records import StepRecord

SHARES = ("tokens", "padding_tokens", "label_tokens", "samples", "flops")


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


class StepTotals:
    def __init__(self) -> None:
        self.last: StepRecord | None = None
        self.shares: dict[str, float] = {}
        self._steps = self._skipped = self._nonfinite = 0
        self._flops_have_a_hole = False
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
        if step.step_seconds is not None:
            times: dict[str, float | None] = {"seconds": step.step_seconds}
            if step.tokens is not None:
                times["tokens"], times["tokens seconds"] = step.tokens, step.step_seconds
            if step.flops is not None:
                times["flops"], times["flops seconds"] = step.flops, step.step_seconds
            self._times.add(step.ended_at, times)

    def values(self, now: float, open_step_seconds: float) -> dict[str, Any]:
        self._values.advance(now)
        self._times.advance(now)
        values: dict[str, Any] = {
            "steps": self._steps,
            "skipped_steps": self._skipped,
            "nonfinite_steps": self._nonfinite,
            **self.shares,
        }
        if self._flops_have_a_hole:
            values["flops"] = None  # a total with steps missing would be a wrong number
        if (last := self.last) is None:
            return values
        longest = self._times.maximum("seconds")
        overdue = open_step_seconds if longest is not None and open_step_seconds > longest else 0.0
        flops_rate = None if last.flops is None else self._rate("flops", overdue)
        peak = last.peak_flops
        return values | {
            "step_seconds": self._times.mean("seconds"),
            "max_step_seconds": longest,
            "loss": finite(last.loss),
            "loss_mean": self._values.mean("loss"),
            "loss_max": self._values.maximum("loss"),
            "grad_norm": finite(last.grad_norm),
            "grad_norm_max": self._values.maximum("grad_norm"),
            "loss_scale": finite(last.loss_scale),
            "tokens_per_second": self._rate("tokens", overdue),
            "flops_per_second": flops_rate,
            "peak_flops": peak,
            "mfu": flops_rate / peak if flops_rate is not None and peak else None,
            "token_flops": last.token_flops,
        }

    def _rate(self, name: str, overdue_seconds: float) -> float | None:
        amount, seconds = self._times.total(name), self._times.total(f"{name} seconds")
        return amount / (seconds + overdue_seconds) if amount is not None and seconds else None
