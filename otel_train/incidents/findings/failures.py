"""The first failure, told apart from those that followed it."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator

from otel_train.core import formats, stacks
from otel_train.core.incidents import STALL_SECONDS, Incident
from otel_train.incidents import words
from otel_train.incidents.evidence import Rank, RunEvidence
from otel_train.incidents.finding import Finding, Section, StackGroup, numbers, subject, verb

Failed = tuple[Rank, Incident]

# Ends that are this close together may have come in either order.
_SAME_MOMENT_SECONDS = 1.0


def find(run: RunEvidence) -> Iterator[Finding]:
    yield from _caught_ooms(run)
    failed = [(rank, incident) for rank in run.ranks if (incident := _failure(rank))]
    if not failed:
        return
    failed.sort(key=lambda pair: pair[1].began_at)
    stalls = [stall for _, stall in run.incidents("stall") if stall.is_open_stall]
    after_stall = bool(stalls) and stalls[0].began_at + STALL_SECONDS < failed[0][1].began_at
    left_at = _first_departure(run)
    alike: dict[object, list[Failed]] = defaultdict(list)
    followers = []
    for rank, incident in failed:
        if _is_effect((rank, incident), after_stall, next(iter(alike.values()), []), left_at):
            followers.append((rank, incident))
        else:
            alike[incident.summary].append((rank, incident))
    if not alike:
        yield _after_stall(followers, run) if after_stall else _without_cause(followers, run)
    for index, group in enumerate(alike.values()):
        yield _cause(
            group, [] if index else [rank for rank, _ in followers], run, is_first=not index
        )


def _is_effect(failed: Failed, after_stall: bool, causes: list[Failed], left_at: float) -> bool:
    """Whether it follows from a stall, from the earlier `causes`, or from a rank's having left.

    A rank that loses a peer raises under gloo. Under NCCL it waits, until the watchdog aborts it
    or a launcher kills it.
    """
    rank, incident = failed
    evidence = incident.evidence
    if evidence.get("from_peer") or (after_stall and evidence.get("lost")):
        return True
    if not evidence.get("lost") or evidence.get("killed_for_memory"):
        return False
    was_aborted = bool(evidence.get("aborted"))
    if not causes:
        return was_aborted and left_at < incident.began_at - _SAME_MOMENT_SECONDS
    first = causes[0][1]
    # Ranks that meet one bad kernel or one bad library all abort at once.
    if (
        first.summary == incident.summary
        and incident.began_at - first.began_at < _SAME_MOMENT_SECONDS
    ):
        return False
    return was_aborted or any(other.is_open_stall for other in rank.incidents)


def _first_departure(run: RunEvidence) -> float:
    """By when a rank that did not fail had been stopped, or had surely fallen silent."""
    stopped = (rank.seen_at for rank in run.ranks if rank.state == "stopped")
    silent = (rank.seen_at + STALL_SECONDS for rank in run.ranks if rank.state == "running")
    return min([*stopped, *silent], default=math.inf)


def _failure(rank: Rank) -> Incident | None:
    if rank.state not in ("failed", "lost"):
        return None
    # A rank of an older version has no incident.
    summary = "The rank died without a word." if rank.state == "lost" else "The rank failed."
    plain = Incident("crash", rank.snapshot.global_step, summary, rank.seen_at)
    return next((incident for incident in rank.incidents if incident.is_fatal), plain)


def _predicate(incident: Incident, ranks: list[Rank]) -> str:
    what, _, guess = words.as_clause(incident.summary).removeprefix("the rank ").partition(", as ")
    if len(ranks) > 1:
        what = re.sub(r"^was ", "were ", what).replace(" as its ", " as their ")
    step = incident.global_step
    when = "" if step is None else f", after step {step:,}" if step else ", before any step"
    return f"{what}{when}." + (f" That happens {guess}." if guess else "")


def _cause(group: list[Failed], followers: list[Rank], run: RunEvidence, is_first: bool) -> Finding:
    (origin, incident), ranks = group[0], [rank for rank, _ in group]
    sentence = f"{subject(ranks, run)} {'' if is_first else 'also '}{_predicate(incident, ranks)}"
    if len(ranks) > 1:
        sentence += f" The first was {origin.name}."
    if followers:
        sentence += f" {subject(followers, run)} failed only on losing touch with a peer."
    stopped = [rank for rank in run.ranks if rank.state == "stopped"] if is_first else []
    details = list(_details(origin, incident))
    if stopped:
        details.append(f"{subject(stopped, run)} {verb(stopped, 'was', 'were')} then stopped.")
    stack = stacks.from_json(incident.evidence.get("stack"))
    # Ranks that are aborted together may all have waited for another.
    is_to_blame = len(ranks) == 1 or not incident.evidence.get("aborted")
    return Finding(
        incident.kind,
        Section.CURRENT,
        sentence,
        ranks=numbers(ranks) if is_to_blame else (),
        affected=numbers([*(() if is_to_blame else ranks), *followers, *stopped]),
        details=tuple(details),
        advice=_advice(incident),
        stacks=(StackGroup(numbers(ranks), "failed here", stack),) if stack else (),
        incident=incident,
        origin=origin,
        place=incident.place,
        at=incident.began_at,
    )


def _details(rank: Rank, incident: Incident) -> Iterator[str]:
    evidence = incident.evidence
    if exception := evidence.get("exception"):
        if "message" not in exception:
            yield "The exception's message is in the rank's own output, and in its run log."
        elif lines := exception["message"].strip().splitlines():
            yield f"{exception['type']}: {lines[0][:400]}"
    if evidence.get("lost"):
        phase, resident = words.PHASES.get(evidence["phase"]), evidence["resident_bytes"]
        facts = [f"was in {phase}"] if phase else []
        facts += [f"held {resident / 2**30:.1f} GiB of the host's memory"] if resident else []
        if facts:
            who = f"rank {rank.number} (pid {incident.pid})"
            yield f"When last heard of, {who} {formats.listed(facts)}."


def _advice(incident: Incident) -> str | None:
    if incident.evidence.get("killed_for_memory"):
        return "Raise the job's memory limit, or use fewer DataLoader workers."
    if incident.evidence.get("aborted"):
        return (
            "The last lines of the rank's stderr give the reason. If that is a timeout, look for "
            "a rank that did not reach the collective."
        )
    if incident.evidence.get("lost"):
        return "Look for the signal in the launcher's output, and for a kill in the node's `dmesg`."
    return None


def _after_stall(failed: list[Failed], run: RunEvidence) -> Finding:
    (origin, incident), ranks = failed[0], [rank for rank, _ in failed]
    sentence = f"{subject(ranks, run)} then failed, which follows from the stall."
    return Finding(
        "crash",
        Section.CURRENT,
        sentence,
        affected=numbers(ranks),
        details=tuple(_details(origin, incident)),
        incident=incident,
        origin=origin,
        at=incident.began_at,
    )


def _without_cause(failed: list[Failed], run: RunEvidence) -> Finding:
    """Every failure is the loss of a peer, so the cause lies with a rank that has not failed."""
    (origin, incident), ranks = failed[0], [rank for rank, _ in failed]
    effect = f"{subject(ranks, run)} failed on losing touch with a peer."
    rest = [
        r
        for r in run.ranks
        if r.state not in ("failed", "lost") and r.seen_at <= incident.began_at + 1
    ]
    first = min(rest, key=lambda rank: rank.seen_at, default=None)
    suspects: tuple[int, ...] = ()
    if run.missing:
        suspects = tuple(run.missing)
        sentence = f"{effect} Nothing is known of {words.ranks(suspects)}, so look there first."
    elif first is not None and not (run.is_live and first.state == "running"):
        origin, suspects = first, (first.number,)
        how = {"finished": "finished early", "stopped": "was stopped"}.get(
            first.state, "fell silent"
        )
        step = first.snapshot.global_step or 0
        sentence = f"{subject([first], run)} {how} after step {step:,}. {effect}"
    else:
        sentence = f"{effect} No rank failed for another reason, so look at the network."
    return Finding(
        "crash",
        Section.CURRENT,
        sentence,
        ranks=suspects,
        affected=numbers(ranks),
        details=tuple(_details(failed[0][0], incident)),
        origin=origin if suspects == (origin.number,) else None,
        at=incident.began_at,
    )


def _caught_ooms(run: RunEvidence) -> Iterator[Finding]:
    if caught := [(rank, oom) for rank, oom in run.incidents("oom") if not oom.is_fatal]:
        (origin, first), ranks = caught[0], [rank for rank, _ in caught]
        times = words.times(sum(oom.count for _, oom in caught))
        sentence = f"{subject(ranks, run)} ran out of memory {times}, and the script caught it."
        if first.global_step is not None:
            sentence += f" The first time was after step {first.global_step:,}."
        yield Finding(
            "oom",
            Section.PAST,
            sentence,
            ranks=numbers(ranks),
            incident=first,
            origin=origin,
            place=first.place,
            at=first.began_at,
        )


FIND = find
