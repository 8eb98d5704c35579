"""A step time that has risen and stayed up, or that creeps, and the part that has grown."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from statistics import fmean, median
from typing import NamedTuple

from otel_train.core import formats
from otel_train.core.budget import WAIT_PARTS
from otel_train.core.criteria import is_same_load
from otel_train.core.profile import Span
from otel_train.incidents import words
from otel_train.incidents.finding import Finding, Section, numbers, on_ranks
from otel_train.incidents.run_state import RunState
from otel_train.incidents.speed.budget import Budget, budget_of
from otel_train.incidents.speed.pace import Pace
from otel_train.incidents.speed.pricing import priced

# Under a tenth, so that a rise of a tenth is found through the noise.
_RISE = 0.08
# In standard errors. Many pairs of stretches are tried, so three would not do.
_SURE = 6.0
# Each of the two stretches that are compared must have this many steps and seconds.
_STEPS, _SECONDS = 24, 1.5
# The later one must also last for a minute, or for this share of the run.
_LASTING_SECONDS, _LASTING_SHARE = 60.0, 0.1
_WAITS = frozenset(WAIT_PARTS.values())


class _Rise(NamedTuple):
    before: Sequence[Span]
    after: Sequence[Span]
    first_step: int
    creeps: bool


def _duration(spans: Iterable[Span]) -> float:
    return sum(span.steps * span.step_seconds for span in spans)


def _is_enough(spans: Sequence[Span], seconds: float = _SECONDS) -> bool:
    return sum(span.steps for span in spans) >= _STEPS and _duration(spans) >= seconds


def _middle(spans: Sequence[Span]) -> float:
    """The median step time."""
    ordered = sorted(spans, key=lambda span: span.step_seconds)
    ends = list(accumulate(span.steps for span in ordered))
    return next(s for s, end in zip(ordered, ends, strict=True) if 2 * end >= ends[-1]).step_seconds


def _doubt(*stretches: Sequence[Span]) -> float:
    """By how much their step times may differ by chance."""
    variances = (
        sum(span.variance * span.steps for span in spans) / sum(span.steps for span in spans) ** 2
        for spans in stretches
    )
    return _SURE * math.sqrt(sum(variances))


def _rise(trend: Sequence[Span]) -> _Rise | None:
    """Where batches vary, it takes more of the latest steps for their mean work to be the usual."""
    lasting = max(min(_LASTING_SHARE * _duration(trend), _LASTING_SECONDS), _SECONDS)
    tails = (trend[start:] for start in reversed(range(1, len(trend))))
    rises = (_rise_to(tail, trend) for tail in tails if _is_enough(tail, lasting))
    return next(filter(None, rises), None)


def _rise_to(after: Sequence[Span], trend: Sequence[Span]) -> _Rise | None:
    """Only steps with the same work are compared."""
    load = _mean_of(after, "load")
    alike = [span for span in trend[: -len(after)] if is_same_load(span.load, load)]
    heads = [alike[:end] for end in range(1, len(alike) + 1) if _is_enough(alike[:end])]
    if not heads:
        return None
    before = min(heads, key=lambda head: _middle(head) + _doubt(head, after))
    usual, growth = _middle(before), _middle(after) - _middle(before)
    more_work = [load.get(name, 0.0) / was - 1 for name, was in _mean_of(before, "load").items()]
    if growth < max(usual * (_RISE + max([0.0, *more_work])), _doubt(before, after)):
        return None
    risen = [(span, (span.step_seconds - usual) / growth) for span in (*alike, *after)]
    if min(level for _, level in risen[-len(after) :]) < 0.5:
        return None
    # The spans since it was last as fast as before, and those of them in which it was rising.
    since = risen[max(i for i, (_, level) in enumerate(risen) if level <= 0.2) + 1 :]
    rising = [span for span, level in since if level < 0.8]
    creeps = len(rising) > 1 and 3 * _duration(rising) >= _duration(span for span, _ in since)
    first, level = since[0]
    into = 0 if creeps else int(first.steps * max(1 - level, 0))
    return _Rise(before, after, first.first_step + into, creeps)


def _mean_of(spans: Sequence[Span], figures: str) -> dict[str, float]:
    steps, means = sum(span.steps for span in spans), dict[str, float]()
    for span in spans:
        for name, value in getattr(span, figures).items():
            means[name] = means.get(name, 0.0) + value * span.steps / steps
    return means


def _within(pace: Pace, spans: Sequence[Span]) -> list[Span]:
    """This rank's spans that overlap another rank's."""
    return pace.profile.course.spans(spans[0].first_step, spans[-1].first_step + spans[-1].steps)


def _changes(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, float]:
    """`ideal` is a part of the model's time, and may be known on one side only."""
    changes = {part: after.get(part, 0.0) - before.get(part, 0.0) for part in {**before, **after}}
    changes["compute"] = changes.get("compute", 0.0) + changes.pop("ideal", 0.0)
    return changes


def in_this_start(budget: Budget, run: RunState) -> Iterator[Finding]:
    """All ranks have the same step time, so one shows the rise. All are asked what grew."""
    if (rise := _rise(budget.paces[0].profile.course.spans())) is None:
        return
    sides = {p: (_within(p, rise.before), _within(p, rise.after)) for p in budget.paces}
    sides = {pace: spans for pace, spans in sides.items() if all(spans)}
    everyones = ([span for spans in sides.values() for span in spans[side]] for side in (0, 1))
    before, after = (_mean_of(spans, "load") for spans in everyones)
    if not is_same_load(before, after):
        return
    changes = {
        pace: _changes(*(_mean_of(s, "part_seconds") for s in spans))
        for pace, spans in sides.items()
    }
    usual, now = _middle(rise.before), _middle(rise.after)
    own = {p: sum(s for part, s in c.items() if part not in _WAITS) for p, c in changes.items()}
    # Where a rank's own work has grown, the others' waits only follow from that.
    slowed = [pace for pace, seconds in own.items() if seconds >= (now - usual) / 2]
    grown = {
        part: median(changes[pace].get(part, 0.0) for pace in slowed or changes)
        for part in {part for pace in slowed or changes for part in changes[pace]}
        if not (slowed and part in _WAITS)
    }
    part = max(grown, key=grown.__getitem__)
    times = f"from {formats.duration(usual)} to {formats.duration(now)}"
    sentence = (
        f"At about step {rise.first_step:,}, the step time rose {times}, and it has stayed up."
    )
    if rise.creeps:
        sentence = f"The step time has crept up {times}, since about step {rise.first_step:,}."
    ranks = [pace.rank for pace in slowed] if len(slowed) < len(budget.paces) else []
    where = on_ranks(ranks, run) if ranks else ""
    sentence += (
        f" What grew most is {words.PARTS[part]}{where}, by {formats.duration(grown[part])}."
    )
    if part in _WAITS and run.missing:
        sentence += f" Nothing is known of {words.ranks(run.missing)}."
    elif part in _WAITS and not run.is_one_process:
        sentence += " No rank became slower itself, so look at the links between them."
    yield priced("slowdown", 1 - usual / now, sentence, ranks=numbers(ranks))


def _load(budget: Budget) -> dict[str, float]:
    totals = {
        name: fmean(getattr(pace.profile, name) / pace.steps for pace in budget.paces)
        for name in ("flops", "tokens", "samples")
    }
    return {name: value for name, value in totals.items() if value}


def across_a_restart(budget: Budget, run: RunState) -> Iterator[Finding]:
    earlier = next(filter(None, map(budget_of, reversed(run.earlier[-3:]))), None)
    if earlier is None or not is_same_load(_load(earlier), _load(budget)):
        return
    if len(earlier.paces) != len(budget.paces) or not all(
        one.paces[0].steps >= _STEPS / 2 for one in (earlier, budget)
    ):
        return
    before, after = earlier.step_seconds, budget.step_seconds
    if max(before, after) < min(before, after) * (1 + _RISE):
        return
    changes = _changes(earlier.parts, budget.parts)
    part = (max if after > before else min)(changes, key=changes.__getitem__)
    sentence = (
        f"Since the restart a step takes {formats.duration(after)}, against "
        f"{formats.duration(before)} before it. What {'grew' if after > before else 'shrank'} "
        f"most is {words.PARTS[part]}, by {formats.duration(abs(changes[part]))}."
    )
    if after < before:
        yield Finding("restart_speedup", Section.NOTE, sentence)
        return
    hosts = {p.rank.host for p in budget.paces} - {p.rank.host for p in earlier.paces}
    if hosts:
        sentence += f" New to the job: {formats.listed(sorted(hosts)[:3], len(hosts) - 3)}."
    yield priced("restart_slowdown", 1 - before / after, sentence)
