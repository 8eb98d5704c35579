"""Divides a step's time into the parts of its budget, as far as one rank can tell them."""

from __future__ import annotations

from collections.abc import Mapping

from otel_train.core.budget import WAIT_PARTS
from otel_train.core.records import STEP_PHASES, Facts
from otel_train.interpret.timeline import Split

_OWN_PHASES = ("optimizer", "data", "other")  # each is a part by that name


class StepParts:
    """Recomputation is timed in some steps only. The others are given the last one's share."""

    def __init__(self) -> None:
        self._recomputed_share = 0.0  # of the backward's busy time

    def divide(
        self,
        split: Split,
        facts: Facts,
        idle_shares: Mapping[str, float] | None,
        ideal_seconds: float | None,
        *,
        recomputes: bool,
    ) -> dict[str, float]:
        """`idle_shares` says for how much of each phase the device has nothing queued."""
        busy = split.busy_by_phase
        parts = {phase: busy.get(phase, 0.0) for phase in _OWN_PHASES}
        backward = busy.get("backward", 0.0)
        model = busy.get("forward", 0.0) + backward
        if ideal_seconds is not None and ideal_seconds <= model:
            parts["ideal"] = ideal_seconds
            model -= ideal_seconds
        if idle_shares is not None:
            idle = {
                phase: min(share * split.seconds.get(phase, 0.0), busy.get(phase, 0.0))
                for phase, share in idle_shares.items()
            }
            starved = min(idle.get("forward", 0.0) + idle.get("backward", 0.0), model)
            model -= starved
            for phase in ("optimizer", "other"):
                parts[phase] -= (seconds := idle.get(phase, 0.0))
                starved += seconds
            parts["starved"] = starved
        if split.recomputed_seconds and backward:
            self._recomputed_share = split.recomputed_seconds / backward
        if recomputes and self._recomputed_share:
            working = backward if idle_shares is None else backward - idle.get("backward", 0.0)
            parts["recomputation"] = min(self._recomputed_share * working, model)
            model -= parts["recomputation"]
        # What is not known stays in `compute`.
        if facts.withheld and not facts.withheld.isdisjoint(STEP_PHASES):
            model += sum(parts.pop(p) for p in _OWN_PHASES if p in facts.withheld or p == "other")
        if facts.times_waits:
            for axis, seconds in split.waits.items():
                parts[WAIT_PARTS[axis]] = seconds
        else:
            model += sum(split.waits.values())
        parts["compute"] = model
        return parts
