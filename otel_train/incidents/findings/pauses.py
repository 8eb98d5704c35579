"""Checkpoints and evals that take much of a run's time. They make no step slower."""

from __future__ import annotations

from collections.abc import Iterator

from otel_train.incidents.finding import Finding, Section
from otel_train.incidents.run_state import RunState
from otel_train.incidents.speed.pace import Pace
from otel_train.incidents.speed.pricing import worst_by

# The share of the time from which each is worth a word.
_PAUSES = {
    "checkpoint": (0.1, "Checkpoints take", "Save less often, or use dcp.async_save."),
    "eval": (0.25, "Eval takes", "Evaluate less often, or on fewer batches."),
}


def find(run: RunState) -> Iterator[Finding]:
    if run.budget is None:
        return
    for phase, (bar, what, advice) in _PAUSES.items():

        def share(pace: Pace, phase: str = phase) -> float:
            return pace.phases[phase] / pace.with_pauses

        if (worst := worst_by(share, run.budget.paces, run)).share >= bar:
            amount = f"{'up to ' if len(worst.ranks) > 1 else ''}{worst.share:.0%}"
            sentence = f"{what} {amount} of the time{worst.where}."
            yield Finding(
                phase, Section.NOTE, sentence, worst.ranks, advice=advice, cost=worst.share
            )


FIND = find
