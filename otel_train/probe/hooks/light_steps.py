"""Lets the step clock make steps light. It patches nothing, and is here so as to be turned off."""

from __future__ import annotations

from otel_train.core.patches import Patch
from otel_train.probe.probe import Probe


def _allow(probe: Probe) -> None:
    probe.clock.allow_light_steps(True)


PATCH = Patch(
    "light_steps",
    "light step, so every step is detailed",
    hooks=_allow,
    also="nothing: it lets a step that repeats the last one take short cuts",
)
