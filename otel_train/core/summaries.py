"""The words for a failure, a GPU error and a loss that went wrong, made from their evidence.

An incident's summary and the account both use them, so that neither takes a sentence apart.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from otel_train.core import formats
from otel_train.core.bad_steps import Diverged, LossSpike, Nonfinite
from otel_train.core.evidence import Crash, GpuError, Oom
from otel_train.core.stacks import Frame


class Fate(NamedTuple):
    """What became of a rank that failed."""

    of_one: str  # follows "The rank"
    of_many: str | None = None  # follows "The ranks", where that differs
    guess: str | None = None  # when such a thing happens

    @property
    def summary(self) -> str:
        guess = f", as {self.guess}" if self.guess else ""
        return f"The rank {self.of_one}{guess}."


# It left no exception and no exit status, as on SIGKILL or a fault in native code.
LOST = Fate("was killed or crashed", "were killed or crashed")
# The evidence does not tell this abort from any other, so the account knows it by its whole
# summary. Run logs hold that summary, and its wording must therefore stay.
ABORTED_BY_NCCL = Fate(
    "was aborted by NCCL's watchdog",
    "were aborted by NCCL's watchdog",
    "on a timeout, a lost peer or a CUDA error",
)
# By the `cause` of an incident that has no XID code.
_CARD_STATES = {
    "gone": "is gone: NVML can no longer reach it",
    "reset": "needs a reset",
    "no answer": "no longer answers NVML",
}
_FIGURES = {"loss": "loss", "grad_norm": "gradient norm"}


def fate_of(crash: Crash, place: Frame | None) -> Fate:
    if crash.killed_for_memory:
        return Fate(
            "was killed as its cgroup ran out of memory",
            "were killed as their cgroup ran out of memory",
        )
    if crash.aborted:
        guess = "on an NCCL timeout or an error in native code"
        return Fate("was aborted with SIGABRT", "were aborted with SIGABRT", guess)
    if crash.lost:
        return LOST
    if crash.gave_up:
        return Fate(f"exited with status {crash.exit_status}, since a stall outlasted abort_after")
    # Without an exception, the place is only where the rank had stalled before.
    where = f" in {place}" if place and crash.exception else ""
    if isinstance(crash, Oom):
        return Fate(f"failed after running out of memory{where}")
    if crash.exit_status:
        return Fate(f"exited with status {crash.exit_status}{where}")
    return Fate(f"failed with {crash.exception.type}{where}" if crash.exception else "failed")


def card_did(error: GpuError, cause: str) -> str:
    """What follows "The card"."""
    if error.xid is None:
        return _CARD_STATES.get(cause, "has a fault")
    meaning = f", which means {error.meaning}" if error.meaning else ""
    return f"reported XID {error.xid}{meaning}"


def became(bad: Nonfinite, step: int | None) -> str:
    """What follows the name of its figure."""
    value = "NaN" if bad.value is None or math.isnan(bad.value) else "infinite"
    return f"became {value} at step {formats.whole(step)}"


def nonfinite(bad: Nonfinite, step: int | None) -> str:
    """What follows "The"."""
    if bad.figure != "loss_scale":
        return f"{_FIGURES.get(bad.figure, bad.figure)} {became(bad, step)}"
    skipped = f"optimizer's updates kept being skipped from step {formats.whole(step)} on"
    if bad.last_loss_scale is None or bad.last_loss_scale == bad.loss_scale:
        return f"{skipped}, for gradients that were not finite"
    fell = f"the loss scale fell to {bad.last_loss_scale:.3g}"
    return f"{skipped}, for gradients that were not finite, and {fell}"


def loss_diverged(diverged: Diverged, step: int | None) -> str:
    """What follows "The loss"."""
    rates, first = diverged.learning_rates.values(), formats.loss(diverged.first_loss)
    rate = f", at a learning rate of {max(rates):.3g}" if rates else ""
    fell = "" if diverged.lowest_loss is None else f" fell to {formats.loss(diverged.lowest_loss)},"
    end = f"and rose to about {formats.loss(diverged.level)}"
    if (peak := diverged.highest_loss or 0.0) > 3 * diverged.level:
        end = f"leapt to {formats.loss(peak)}, and stayed at about {formats.loss(diverged.level)}"
    return f"diverged at step {formats.whole(step)}{rate}: it began at {first},{fell} {end}"


def figure_rose(spike: LossSpike, step: int | None) -> str:
    """What follows "The"."""
    start = "" if spike.level is None else f" from about {formats.loss(spike.level)}"
    figure = _FIGURES.get(spike.figure, spike.figure)
    return f"{figure} rose{start} to {formats.loss(spike.peak)} at step {formats.whole(step)}"
