"""A few plain sentences on a run, and on where its time went."""

from __future__ import annotations

import numpy as np

from otel_train.core import formats
from otel_train.core.rates import MEDIAN_LOSS_STEPS
from otel_train.core.records import IDLE_PHASE, STEP_PHASES
from otel_train.runlog.offline.history import Column, History
from otel_train.runlog.offline.report.results import final_loss, speed_of

_WORDS = {"startup": "start-up", "data": "waiting for data", "checkpoint": "checkpoints"}
_WORDS |= {"optimizer": "the optimizer", "other": "the rest of the loop", "generate": "generation"}
_WORDS |= {"down": "downtime", "stall": "stalls", "idle": "the time between cells or trainers"}
_ENDS = {"finished": "finished", "failed": "failed", "stopped": "was stopped"}
_ENDS |= {"lost": "was killed"}
_MISSING = {
    "loss": "No loss was seen: pass it to run.record(loss=...).",
    "mfu": "There is no MFU: it needs FLOPs and the device's peak (flops_per_token=, peak_flops=).",
}


def _listed(shares: dict[str, float]) -> str:
    ordered = sorted(shares.items(), key=lambda item: -item[1])
    words = [f"{_WORDS.get(name, name)} ({share:.0%})" for name, share in ordered if share >= 0.005]
    return formats.listed(words) if words else ""


def _time(history: History) -> dict[str, float]:
    """Seconds by phase. Stalls stand apart, or the ranks that waited would lend them theirs."""
    life = history.lifetime
    is_usual = ~np.isin(history.steps.steps, list(life.stalled_steps))
    phases = history.phases()
    inside = {name: float(phases[name]()[is_usual].sum()) for name in STEP_PHASES if name in phases}
    scale = (life.seconds["kept"] + life.seconds["repeated"]) / (sum(inside.values()) or 1)
    return {
        **{phase: seconds * scale for phase, seconds in inside.items()},
        **life.pauses,
        "startup": life.seconds["startup"],
        "stall": life.seconds["stall"],
        "down": life.seconds["downtime"] - life.pauses[IDLE_PHASE],
    }


def _overview(history: History, seconds: float) -> str:
    last = history.parts[-1]
    end = _ENDS.get(str(history.state), "has no recorded end: it is still running, or was killed")
    steps = formats.count(len(history.steps.steps), "step")
    ranks = f" on {last.world_size:,} ranks" if last.world_size > 1 else ""
    return f"It trained {steps}{ranks} in {formats.duration(seconds)}, and {end}."


def _loss(history: History, column: Column) -> list[str]:
    losses, steps = column.compressed(), history.steps.steps[~np.ma.getmaskarray(column)]
    if not len(losses):
        return []
    is_finite = np.isfinite(losses)
    finite, bad = losses[is_finite], steps[~is_finite]
    if not len(finite):
        return ["The loss was not finite in any step."]
    end = formats.loss(final_loss(history))
    if is_finite[-1] and len(finite) > 1:
        end = f"a median of {end} in the last {min(len(finite), MEDIAN_LOSS_STEPS)} steps"
    said = [f"The loss went from {formats.loss(finite[0])} to {end}."]
    if len(bad):
        said.append(f"It was not finite in {formats.count(len(bad), 'step')}.")
        said.append(f"The first was step {bad[0]:,}.")
    elif any(p.has_nonfinite_loss for own in history.passes for a in own.attempts for p in a):
        said.append("It was not finite in steps that were later repeated.")
    return said


def _results(history: History) -> list[str]:
    losses = history.steps.mean("loss")
    sentences = _loss(history, losses)
    if (speed := speed_of(history)) is not None:
        tokens = speed.per_second.get("tokens")
        rates = [f"{formats.scaled(tokens)} tokens/s"] if tokens else []
        rates += [f"{formats.percent(speed.mfu)} MFU"] if speed.mfu is not None else []
        step = "Over all its starts, a step" if len(history.parts) > 1 else "A step"
        at = f", at {formats.listed(rates)}" if rates else ""
        sentences.append(f"{step} took {formats.duration(speed.step_seconds)} on average{at}.")
    known = {"loss": losses.count(), "mfu": speed is None or speed.mfu is not None}
    return sentences + [sentence for name, sentence in _MISSING.items() if not known[name]]


def sentences(history: History) -> list[str]:
    seconds = _time(history)
    total = history.lifetime.wall_seconds
    shares = {name: value / total for name, value in seconds.items() if total}
    inside = {name: share for name, share in shares.items() if name in STEP_PHASES}
    outside = {name: share for name, share in shares.items() if name not in inside}
    said = [_overview(history, total)]
    if parts := _listed(inside):
        said.append(f"Steps took {sum(inside.values()):.0%} of that time: {parts}.")
    if parts := _listed(outside):
        said.append(f"{'The rest' if _listed(inside) else 'The time'} went to {parts}.")
    if restarts := len(history.all_parts) - 1:
        repeated = max(sum(part.steps for part in history.all_parts) - len(history.steps.steps), 0)
        times = "once" if restarts == 1 else f"{restarts} times"
        said.append(f"It restarted {times} and repeated {formats.count(repeated, 'step')}.")
    if history.abandoned:
        said.append("It started over from step 1. The plots show the earlier steps as abandoned.")
    return said + (_results(history) if len(history.steps.steps) else [])
