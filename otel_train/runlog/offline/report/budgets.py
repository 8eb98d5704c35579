"""The runs' budgets side by side, and the part that makes one run slower than another."""

from __future__ import annotations

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from otel_train.core import formats
from otel_train.core.criteria import is_same_load
from otel_train.runlog.offline.report.results import Speed

# A run is slower if its steps take this much longer, and this many standard errors longer.
_SLOWER, _SURE = 1.1, 3.0
# A budget covers the steps in a log's profiles. It stands for the run if their mean is this close.
_SAME_STEPS = 0.1
_SWOLLEN = 0.1  # the rise in a part's share of the step
_MAX_SENTENCES = 3
_CORE_WAIT = "core wait"
_WORK = {"ranks": "ranks", "tokens": "tokens a step", "samples": "samples a step"}
_WORK |= {"flops": "FLOPs a step"}

# By what factor a run is slower, and the sentences that say so.
Slowness = tuple[float, str]


class RunBudget(NamedTuple):
    """A run's mean step over all its starts."""

    parts: Mapping[str, float]  # in seconds, by the names in core/budget.py
    # On a CPU: the share of the step in which the training thread was ready and had no core.
    core_wait: float
    lines: Mapping[str, str]  # by part, the line of code that has most of its time

    def fitted(self, speed: Speed | None) -> RunBudget | None:
        """With parts that add up to the run's step time. None if it is of other steps."""
        scale = speed.step_seconds / sum(self.parts.values()) if speed else math.inf
        if abs(scale - 1) > _SAME_STEPS:
            return None
        return self._replace(parts={part: s * scale for part, s in self.parts.items()})


class Timed(NamedTuple):
    """A run whose speed is known."""

    label: str  # as HTML
    speed: Speed
    budget: RunBudget | None
    parameters: object


def slower_runs(runs: Sequence[Timed], words: Mapping[str, str]) -> list[str]:
    """What makes the slowest runs slow, as HTML. `words` names the parts.

    A run that is slower at the same work is the greater surprise, so those come first.
    """
    alike = sorted(filter(None, (_at_same_work(run, runs, words) for run in runs)), reverse=True)
    sentences = [sentence for _, sentence in alike[:_MAX_SENTENCES]]
    if (more := len(alike) - _MAX_SENTENCES) > 0:
        others = "1 more run is" if more == 1 else f"{more} more runs are"
        return [*sentences, f"{others} slower than another that does the same work."]
    unlike = sorted(filter(None, (_at_other_work(run, runs) for run in runs)), reverse=True)
    return sentences + [sentence for _, sentence in unlike[:1]]


def _at_same_work(run: Timed, runs: Sequence[Timed], words: Mapping[str, str]) -> Slowness | None:
    alike = (other for other in runs if is_same_load(run.speed.work, other.speed.work))
    peer = min(alike, key=lambda other: other.speed.step_seconds)
    factor = run.speed.step_seconds / peer.speed.step_seconds
    if not _is_slower(factor, run.speed, peer.speed):
        return None
    seconds, theirs = (formats.duration(one.speed.step_seconds) for one in (run, peer))
    said = [f"A step of {run.label} takes {seconds}, against {theirs} for {peer.label}."]
    if run.budget and peer.budget:
        said += _causes(run.budget, peer.budget, words)
    return factor, " ".join(said)


def _at_other_work(run: Timed, runs: Sequence[Timed]) -> Slowness | None:
    """Against the same model with another batch or number of ranks, where no part compares."""
    ours = run.speed
    if (unit := next((u for u in ("tokens", "samples") if u in ours.per_second), None)) is None:
        return None
    peers = (other for other in runs if other.parameters == run.parameters)
    peer = max(peers, key=lambda other: other.speed.per_second.get(unit, 0.0))
    rate, best, work = ours.per_second[unit], peer.speed.per_second[unit], peer.speed.work
    unlike = [name for name, own in ours.work.items() if not is_same_load({name: own}, work)]
    if not unlike or not _is_slower(best / rate, ours, peer.speed):
        return None
    amounts = (formats.scaled(own[unlike[0]]) for own in (ours.work, work))
    return best / rate, (
        f"{run.label} trains {formats.scaled(rate)} {unit}/s, against {formats.scaled(best)} for "
        f"{peer.label}. They differ in {_WORK[unlike[0]]}: {' against '.join(amounts)}."
    )


def _is_slower(factor: float, *speeds: Speed) -> bool:
    doubt = math.hypot(*(speed.standard_error / speed.step_seconds for speed in speeds))
    return factor >= _SLOWER and math.log(factor) > _SURE * doubt


def _model_as_one(budget: RunBudget) -> dict[str, float]:
    """`ideal` is a part of the model's time, and may be known in one run only."""
    parts = dict(budget.parts)
    parts["compute"] = parts.get("compute", 0.0) + parts.pop("ideal", 0.0)
    return parts


def _causes(slow: RunBudget, fast: RunBudget, words: Mapping[str, str]) -> Iterator[str]:
    """A busy host stretches every part, so the wait for a core is taken out of them first."""
    ours, theirs = _model_as_one(slow), _model_as_one(fast)
    gap = sum(ours.values()) - sum(theirs.values())
    growth = {
        part: seconds * (1 - slow.core_wait) - theirs.get(part, 0.0) * (1 - fast.core_wait)
        for part, seconds in ours.items()
    }
    for parts, budget in ((ours, slow), (theirs, fast)):
        parts[_CORE_WAIT] = budget.core_wait * sum(parts.values())
    growth[_CORE_WAIT] = ours[_CORE_WAIT] - theirs[_CORE_WAIT]
    # A part that has grown out of proportion is named however busy the host was.
    slow_step, fast_step = (sum(budget.parts.values()) for budget in (slow, fast))
    swollen = [p for p in ours if ours[p] / slow_step - theirs.get(p, 0.0) / fast_step >= _SWOLLEN]
    ordered = sorted(growth, key=lambda part: -growth[part])
    named = [part for part in ordered if growth[part] >= (0 if part in swollen else gap / 4)]
    if sum(growth[part] for part in named[:2]) < gap / 2:
        yield "No single part of the step explains that."
        return
    for index, part in enumerate(named[:2]):
        lead = "Next comes" if index else "The largest difference is in"
        what = "the wait for a free CPU core" if part == _CORE_WAIT else words[part]
        times = (formats.duration(parts.get(part, 0.0)) for parts in (ours, theirs))
        line = f", mostly in {html.escape(slow.lines[part])}" if part in slow.lines else ""
        yield f"{lead} {what}: {' against '.join(times)}{line}."
