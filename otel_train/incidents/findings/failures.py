"""The first failure, told apart from those that followed it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from otel_train.core import criteria, formats
from otel_train.core.criteria import SAME_MOMENT_SECONDS, STALL_SECONDS, Prelude
from otel_train.core.evidence import Crash, Oom, Raised, Stall
from otel_train.core.incidents import Incident
from otel_train.core.rank_state import Lacks, RankState
from otel_train.core.summaries import ABORTED_BY_NCCL, LOST, Fate, fate_of
from otel_train.incidents import words
from otel_train.incidents.differences import EVEN_DATA
from otel_train.incidents.finding import (
    Cause,
    Finding,
    Section,
    StackGroup,
    look_elsewhere,
    mention,
    numbers,
    subject,
    verb,
)
from otel_train.incidents.run_state import RunState, Seen, ranks_of

Failed = Seen[Crash]


def find(run: RunState) -> Iterator[Finding]:
    yield from _caught_ooms(run)
    failures = [_failure(rank) for rank in run.ranks if rank.has_failed]
    if not failures:
        return
    # Running out of memory is never the effect of another failure, so it wins a tie.
    failures.sort(key=lambda failed: (failed.incident.began_at, failed.incident.kind != "oom"))
    stalls = (seen.incident for seen in run.incidents(Stall) if seen.incident.is_open_stall)
    stalled_at = min((stall.began_at + STALL_SECONDS for stall in stalls), default=math.inf)
    had_stalled, left_at = stalled_at < failures[0].incident.began_at, _first_departure(run)
    causes: dict[Fate, list[Failed]] = defaultdict(list)
    effects = []
    for failed in failures:
        first = next((group[0] for group in causes.values()), None)
        prelude = Prelude(
            run_had_stalled=had_stalled,
            rank_had_stalled=failed.rank.is_stalled,
            another_had_left=not first and left_at < failed.incident.began_at - SAME_MOMENT_SECONDS,
            another_had_failed=first is not None and not _came_together(first, failed),
        )
        is_effect = criteria.is_effect(failed.evidence, prelude) or _gave_up(failed)
        if is_effect and (had_stalled or not run.is_one_process):
            effects.append(failed)
        else:
            causes[_fate(failed)].append(failed)
    if not causes:
        yield _after_stall(effects, run) if had_stalled else _without_cause(effects, run)
    for index, group in enumerate(causes.values()):
        yield _cause(group, [] if index else ranks_of(effects), run, is_first=not index)


def _gave_up(failed: Failed) -> bool:
    """Without its evidence, a failure in a stall is taken for a timeout or for `abort_after`."""
    rank = failed.rank
    return Lacks.EVIDENCE in rank.lacks and rank.is_stalled and failed.incident.kind != "oom"


def _failure(rank: RankState) -> Failed:
    for incident in rank.incidents:
        if incident.is_fatal and isinstance(incident.evidence, Crash):
            return Seen(rank, incident, incident.evidence)
    # A rank that has recorded no incident, as in an older version, still has its metrics.
    is_oom = (rank.snapshot.incident or {}).get("kind") == "oom"
    crash = Oom(fatal=True) if is_oom else Crash()
    fate = LOST if rank.state == "lost" else fate_of(crash, None)
    kind, step = "oom" if is_oom else "crash", rank.snapshot.global_step
    return Seen(rank, Incident(kind, step, fate.summary, rank.seen_at, crash), crash)


def _fate(failed: Failed) -> Fate:
    if failed.incident.summary == ABORTED_BY_NCCL.summary:
        return ABORTED_BY_NCCL
    if failed.rank.state == "lost" and not failed.evidence.lost:
        return LOST
    fate, place = fate_of(failed.evidence, failed.incident.place), failed.incident.place
    if Lacks.EVIDENCE in failed.rank.lacks and place and not failed.evidence.lost:
        return Fate(f"{fate.of_one} in {place}")
    return fate


def _came_together(first: Failed, later: Failed) -> bool:
    """Ranks that meet one bad kernel or one bad library all abort at once."""
    gap = later.incident.began_at - first.incident.began_at
    return gap < SAME_MOMENT_SECONDS and _fate(first) == _fate(later)


def _first_departure(run: RunState) -> float:
    """By when a rank that did not fail had been stopped, or had surely fallen silent."""
    stopped = (rank.seen_at for rank in run.ranks if rank.state == "stopped")
    silent = (rank.seen_at + STALL_SECONDS for rank in (*run.running, *run.vanished))
    return min([*stopped, *silent], default=math.inf)


def _cause(group: list[Failed], effects: list[RankState], run: RunState, is_first: bool) -> Finding:
    first, ranks, fate = group[0], ranks_of(group), _fate(group[0])
    incident, crash, step = first.incident, first.evidence, first.incident.global_step
    who = subject(ranks, run) if is_first else f"{subject(ranks, run)} also"
    when = "" if step is None else f" after step {step:,}" if step else " before any step"
    if when and fate != LOST:
        when = f",{when}"
    sentence = f"{who} {verb(ranks, fate.of_one, fate.of_many or fate.of_one)}{when}."
    if fate.guess and not run.is_one_process:  # the guesses are about collectives
        sentence += f" That happens {fate.guess}."
    # A kill leaves no exact time.
    if len(ranks) > 1 and not (fate == LOST and _came_together(first, group[1])):
        sentence += f" The first was {first.rank.name}."
    if effects:
        sentence += f" {subject(effects, run)} failed only on losing touch with a peer."
    stopped = [rank for rank in run.ranks if rank.state == "stopped"] if is_first else []
    details = list(_details(first))
    if stopped:
        details.append(f"{subject(stopped, run)} {verb(stopped, 'was', 'were')} then stopped.")
    blamed = ranks
    if crash.aborted and len(ranks) > 1:
        blamed = []  # they may all have waited for another
    elif incident not in first.rank.incidents or (
        crash.lost and Lacks.EVIDENCE in first.rank.lacks
    ):
        blamed = [first.rank]  # no reason is known, so the later ones may only have lost a peer
    stack = StackGroup(numbers(ranks), "failed here", crash.stack, run.is_one_process)
    return Finding(
        incident.kind,
        Section.CURRENT,
        sentence,
        ranks=numbers(blamed),
        affected=numbers([*ranks[len(blamed) :], *effects, *stopped]),
        details=tuple(details),
        advice=_advice(crash, run),
        stacks=(stack,) if crash.stack else (),
        incident=incident,
        origin=first.rank,
        place=incident.place,
        at=incident.began_at,
    )


def _details(failed: Failed) -> Iterator[str]:
    crash, who = failed.evidence, mention([failed.rank])
    if crash.exception is not None and crash.exception.message is None:
        yield f"The exception's message is in the output of {who}, and in its run log."
    elif crash.exception is not None:
        yield from _quoted(crash.exception, "")
        for cause in crash.causes:
            lead = "While handling" if cause.was_being_handled else "Raised from"
            yield from _quoted(cause, f"{lead} ")
    if crash.lost:
        facts = [f"was in {words.PHASES[crash.phase]}"] if crash.phase in words.PHASES else []
        if crash.resident_bytes:
            facts.append(f"held {crash.resident_bytes / 2**30:.1f} GiB of the host's memory")
        if facts:
            yield f"When last heard of, {who} (pid {failed.incident.pid}) {formats.listed(facts)}."


def _quoted(raised: Raised, lead: str) -> Iterator[str]:
    """The whole message, a line at a time."""
    first, *rest = [line for line in (raised.message or "").splitlines() if line.strip()] or [""]
    if first or lead:
        where = f" in {raised.place}" if raised.place else ""
        yield f"{lead}{raised.type}{where}{first and f': {first.strip()}'}"
    yield from (f"  {line.expandtabs().rstrip()}" for line in rest)


def _advice(crash: Crash, run: RunState) -> str | None:
    if crash.killed_for_memory:
        return "Raise the job's memory limit, or use fewer DataLoader workers."
    if crash.aborted and run.is_one_process:
        return "The last lines of its stderr give the reason."
    if crash.aborted:
        return (
            "The last lines of the rank's stderr give the reason. If that is a timeout, look for "
            "a rank that did not reach the collective."
        )
    if crash.lost and run.is_one_process:
        return "Its exit status gives the signal, and `dmesg` shows a kill for lack of memory."
    if crash.lost:
        return "Look for the signal in the launcher's output, and for a kill in the node's `dmesg`."
    return None


def _after_stall(failures: list[Failed], run: RunState) -> Finding:
    first, ranks = failures[0], ranks_of(failures)
    return Finding(
        "crash",
        Section.CURRENT,
        f"{subject(ranks, run)} then failed, which follows from the stall.",
        affected=numbers(ranks),
        details=tuple(_details(first)),
        incident=first.incident,
        origin=first.rank,
        at=first.incident.began_at,
    )


def _without_cause(failures: list[Failed], run: RunState) -> Finding:
    """Every failure is the loss of a peer, so the cause lies with a rank that has not failed."""
    ranks, failed_at = ranks_of(failures), failures[0].incident.began_at
    effect = f"{subject(ranks, run)} failed on losing touch with a peer."
    unheard = [
        rank
        for rank in run.ranks
        if not rank.has_failed and rank.heard_at <= failed_at + SAME_MOMENT_SECONDS
    ]
    unseen = [rank for rank in unheard if rank.missed_at is not None]
    left = _left_first([rank for rank in unheard if rank.missed_at is None], run, bool(unseen))
    cause = look_elsewhere(run, unseen)
    if left and not run.missing:
        ends = {"finished": "finished early", "stopped": f"{verb(left, 'was', 'were')} stopped"}
        how, step = ends.get(left[0].state, "fell silent"), left[0].snapshot.global_step or 0
        cause = Cause(f"{subject(left, run)} {how} after step {step:,}.", left)
        if left[0].state == "finished":
            cause = cause._replace(advice=EVEN_DATA)
    elif cause is None and (silent := [rank for rank in unheard if rank.is_running]):
        who = words.ranks(numbers(silent))
        cause = Cause(f"Nothing has come from {who} since, so the cause is not known yet.")
    elif cause is None:
        cause = Cause("No rank failed for another reason, so look at the network.")
    return Finding(
        "crash",
        Section.CURRENT,
        f"{cause.sentence} {effect}" if cause.ranks else f"{effect} {cause.sentence}",
        ranks=numbers(cause.ranks),
        affected=numbers(ranks),
        details=tuple(_details(failures[0])),
        advice=cause.advice,
        origin=next(iter(cause.ranks), None),
        at=failed_at,
    )


def _left_first(unheard: list[RankState], run: RunState, some_are_unseen: bool) -> list[RankState]:
    """Those that the failed ranks have lost, of the ranks that have said nothing since.

    A launcher stops the ranks beside one that fails, and their last words may be from just before.
    """
    gone = [rank for rank in unheard if rank.state != "running" or run.is_silent(rank)]
    failing = {rank.host for rank in run.ranks if rank.has_failed}
    beside = {rank for rank in gone if rank.state == "stopped" and rank.host in failing}
    apart = [rank for rank in gone if rank not in beside]
    if apart or some_are_unseen or len({rank.host for rank in beside}) > 1:
        gone = apart
    if (first := min(gone, key=lambda rank: rank.heard_at, default=None)) is None:
        return []
    # A pod's ranks go together.
    mates = [r for r in apart if (r.host, r.state) == (first.host, first.state) and r is not first]
    return [first] if first.host in failing else [first, *mates]


def _caught_ooms(run: RunState) -> Iterator[Finding]:
    if caught := [seen for seen in run.incidents(Oom) if not seen.incident.is_fatal]:
        first, ranks = caught[0].incident, [seen.rank for seen in caught]
        times = words.times(sum(seen.incident.count for seen in caught))
        sentence = f"{subject(ranks, run)} ran out of memory {times}, and the script caught it."
        if first.global_step is not None:
            sentence += f" The first time was after step {first.global_step:,}."
        yield Finding(
            "oom",
            Section.PAST,
            sentence,
            ranks=numbers(ranks),
            incident=first,
            origin=ranks[0],
            place=first.place,
            at=first.began_at,
        )


FIND = find
