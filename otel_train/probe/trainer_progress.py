"""Reads the step and the target of the trainers that are on the calling thread's stack."""

from __future__ import annotations

import math
from types import SimpleNamespace

from otel_train.core import messages
from otel_train.core.faults import Faults
from otel_train.core.interruptions import pass_on_interruption
from otel_train.probe.compat import stack
from otel_train.probe.library import Library, Trainer, libraries

# What reading raises in a release that keeps a figure elsewhere.
_MOVED = (AttributeError, KeyError, TypeError)


def read_progress(
    faults: Faults, *, needs_step: bool, needs_target: bool
) -> tuple[int | None, int | None]:
    """The steps that are done, and the target. It says so if one that is needed has moved."""
    known = {(t.module, t.method): (t, each) for each in libraries() for t in each.trainers}
    done = total = why_no_step = why_no_target = None
    # The outermost trainer has the last word.
    for frame in stack.frames():
        found = known.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))
        if found is None:
            continue
        trainer, library = found
        variables = frame.f_locals
        running = variables["self"] if "self" in variables else SimpleNamespace(**variables)
        try:
            done = int(trainer.steps_done(running))
        except _MOVED as error:
            pass_on_interruption()
            why_no_step = _why_unread(trainer, library, error)
        try:
            own = trainer.total_steps(running) if needs_target else None
            total = int(own) if own is not None and 0 < own < math.inf else total
        except _MOVED as error:
            pass_on_interruption()
            why_no_target = _why_unread(trainer, library, error)
    if needs_step and done is None and why_no_step:
        sentence = f"No resumed step from the trainer: {why_no_step}. Or pass start_step=."
        faults.unknown("trainer's step", sentence)
    if total is None and why_no_target:
        faults.unknown(
            "trainer's target", f"No target step: {why_no_target}. Or pass total_steps=."
        )
    return done, total


def _why_unread(trainer: Trainer, library: Library, error: Exception) -> str:
    remedy = library.versions.remedy() if library.versions else "Upgrade otel-train"
    cause = messages.describe(error)
    return f"this version of {trainer.module} keeps it elsewhere ({cause}). {remedy}"
