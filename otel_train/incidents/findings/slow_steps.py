"""Each cause of slow steps, with the ranks that only waited for the slow one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from otel_train.core.criteria import STALL_SECONDS
from otel_train.core.evidence import SlowStep
from otel_train.core.rank_state import RankState
from otel_train.incidents import words
from otel_train.incidents.finding import Finding, Section, numbers, others, subject, verb
from otel_train.incidents.hangs import hangs_of
from otel_train.incidents.run_state import RunState, Seen, ranks_of

Slow = Seen[SlowStep]
# By how many steps ranks may differ on when a step was slow, and on when a lasting rise began.
_NEAR, _NEAR_LASTING = 1, 15


class _Reason(NamedTuple):
    """What makes slow steps alike."""

    cause: str
    function: str | None
    is_lasting: bool


def find(run: RunState) -> Iterator[Finding]:
    hangs = [min(one.incident.began_at for one in hang) for hang in hangs_of(run)]
    waits: list[Slow] = []
    alike: dict[_Reason, list[Slow]] = defaultdict(list)
    seen = [slow for slow in run.incidents(SlowStep) if not _is_hang(slow, hangs)]
    own = [slow for slow in seen if slow.evidence.cause != "waiting" and not _may_be_wait(slow)]
    delayed = {step for slow in own for step in _steps_near([slow])}
    for slow in seen:
        is_delayed = _may_be_wait(slow) and delayed.issuperset(slow.incident.steps)
        if is_delayed or slow.evidence.cause == "waiting":
            waits.append(slow)
        else:
            alike[_reason(slow)].append(slow)
    explained: set[int] = set()
    for reason, group in alike.items():
        steps = _steps_near(group)
        explained |= steps
        # The first steps of a lasting rise may each be slow enough by themselves.
        lasting = None if reason.is_lasting else alike.get(reason._replace(is_lasting=True))
        if not (lasting and group[0].incident.global_step in _steps_near(lasting)):
            slowed = set(ranks_of(group))
            waiting = ranks_of(
                [wait for wait in waits if not steps.isdisjoint(wait.incident.steps)]
            )
            yield _cause(group, [rank for rank in waiting if rank not in slowed], run)
    if unexplained := [wait for wait in waits if wait.incident.global_step not in explained]:
        yield _only_waits(unexplained, run)


def _reason(slow: Slow) -> _Reason:
    cause, place = slow.evidence.cause, slow.incident.place
    function = place.place if place and cause in ("code", "compile") else None
    return _Reason(cause, function, slow.evidence.is_lasting)


def _may_be_wait(slow: Slow) -> bool:
    """Such a step is taken for a wait if another rank was surely slow itself just then."""
    evidence = slow.evidence
    is_unexplained = evidence.cause in ("code", "spread") and evidence.phase != "data"
    return is_unexplained and evidence.wait_growth_seconds is None


def _is_hang(slow: Slow, hangs: list[float]) -> bool:
    """The step that a stall was in is slow too, which is no news."""
    start = slow.incident.began_at
    end = start + slow.evidence.step_seconds
    return slow.incident.count == 1 and any(start <= at + STALL_SECONDS / 2 <= end for at in hangs)


def _steps_near(group: list[Slow]) -> set[int]:
    near = _NEAR_LASTING if group[0].evidence.is_lasting else _NEAR
    steps = {step for slow in group for step in slow.incident.steps}
    return {step + offset for step in steps for offset in range(-near, near + 1)}


def _repeats(group: list[Slow]) -> str:
    count = sum(slow.incident.count for slow in group if slow.rank is group[0].rank)
    if count == 1:
        return ""
    last = max(step for slow in group for step in slow.incident.steps)
    return f" It happened {words.times(count)}, last at step {last:,}."


def _cause(group: list[Slow], waiting: list[RankState], run: RunState) -> Finding:
    incident, evidence, ranks = group[0].incident, group[0].evidence, ranks_of(group)
    sentence = f"{subject(ranks, run)} slowed down. {incident.summary}{_repeats(group)}"
    if waiting:
        who = words.capitalised(others(waiting, len(ranks), run))
        sentence += f" {who} only waited for {verb(ranks, 'it', 'them')}."
    details = []
    if evidence.cause == "compile":
        details += [f"torch's reason: {c.reason}" for c in evidence.compiles if c.reason][:1]
    elif evidence.lines and (evidence.cause != "code" or len(evidence.lines) > 1):
        details.append(words.lines(evidence.lines))
    return Finding(
        "slow_step",
        Section.PAST,
        sentence,
        ranks=numbers(ranks),
        affected=numbers(waiting),
        details=tuple(details),
        advice=words.REMEDIES.get(evidence.phase if evidence.cause == "code" else evidence.cause),
        incident=incident,
        origin=ranks[0],
        place=incident.place,
        at=incident.began_at,
        cost=_cost(group),
    )


def _cost(group: list[Slow]) -> float:
    """The share of the first rank's time."""
    origin, lost = group[0].rank, 0.0
    for slow in (slow for slow in group if slow.rank is origin):
        steps = slow.incident.count
        if slow.evidence.is_lasting:
            steps = (origin.snapshot.global_step or 0) - (slow.incident.global_step or 0) + 1
        lost += steps * (slow.evidence.step_seconds - slow.evidence.usual_seconds)
    return lost / max(origin.seen_at - origin.started_at, lost, 1e-9)


def _only_waits(group: list[Slow], run: RunState) -> Finding:
    incident, ranks = group[0].incident, ranks_of(group)
    what = words.slow_step(incident.global_step, group[0].evidence)
    awaited = "in collectives" if run.is_one_process else "for other ranks"
    sentence = f"{subject(ranks, run)} waited {awaited}. {what}.{_repeats(group)}"
    section, waited = Section.PAST, set(ranks)
    if run.missing:
        sentence += f" Nothing is known of {words.ranks(run.missing)}."
    elif absent := [rank for rank in run.ranks if rank not in waited]:
        sentence += f" {subject(absent, run)} had no slow step, as after an eval or a checkpoint."
        section = Section.NOTE
    elif run.world_size > 1:
        sentence += " No rank was slow itself, so look at the network."
    return Finding(
        "slow_step",
        section,
        sentence,
        affected=numbers(ranks),
        incident=incident,
        origin=ranks[0],
        at=incident.began_at,
    )


FIND = find
