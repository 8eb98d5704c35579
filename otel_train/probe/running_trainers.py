"""Reads what a trainer that is on the stack knows: its progress, its FLOPs and its axes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from otel_train.core import messages
from otel_train.core.faults import Faults
from otel_train.core.interruptions import pass_on_interruption, tolerating
from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.compat import stack
from otel_train.probe.library import Library, Trainer, libraries

# What reading raises in a release that keeps a figure elsewhere.
_MOVED = (AttributeError, KeyError, TypeError)


def read_progress(
    faults: Faults, *, needs_step: bool, needs_target: bool
) -> tuple[int | None, int | None]:
    """The steps that are done, and the target. It says so if one that is needed has moved."""
    done = total = why_no_step = why_no_target = None
    # The outermost trainer has the last word.
    for trainer, library, running in _running_trainers():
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


def read_token_flops() -> float | None:
    """What a running trainer itself charges for a token."""
    for trainer, _, running in _running_trainers():
        with tolerating(*_MOVED):
            if trainer.token_flops is not None and (flops := trainer.token_flops(running)) > 0:
                return float(flops)
    return None


def read_settings() -> dict[str, Any] | None:
    """The class and the settings of the outermost running trainer that gives any."""
    found = None
    for trainer, _, running in _running_trainers():
        with tolerating(*_MOVED):
            if trainer.settings is not None:
                found = {"class": type(running).__name__, **trainer.settings(running)}
    return found


def add_axes(evidence: Evidence) -> None:
    """What a running trainer knows of the layout."""
    for trainer, _, running in _running_trainers():
        with tolerating(*_MOVED):
            if trainer.mesh is not None and (mesh := trainer.mesh(running)) is not None:
                for name, ranks in meshes.axes_of(mesh):
                    evidence.add_named(name, ranks)


def _running_trainers() -> Iterator[tuple[Trainer, Library, Any]]:
    """Innermost first, each with what its readers are given."""
    known = {(t.module, t.method): (t, each) for each in libraries() for t in each.trainers}
    for frame in stack.frames():
        if found := known.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            names = frame.f_locals
            yield *found, names["self"] if "self" in names else SimpleNamespace(**names)
