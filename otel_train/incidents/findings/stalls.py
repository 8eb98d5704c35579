"""Which rank holds the others up in a hang, and where it is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otel_train.core import formats
from otel_train.core.incidents import STALL_SECONDS
from otel_train.core.records import PAUSE_PHASES
from otel_train.incidents import words
from otel_train.incidents.evidence import Rank, RunEvidence
from otel_train.incidents.finding import (
    Finding,
    Section,
    StackGroup,
    numbers,
    others,
    subject,
    verb,
)
from otel_train.incidents.hangs import Stalled, grouped, hangs_of, mismatch, suspects_in
from otel_train.incidents.status import SILENT_SECONDS

_STACK_GROUPS = 4
_SAME_ORDER = "Make every rank call the same collectives in the same order, on every branch."
_WHICH_COLLECTIVE = "NCCL_DEBUG=INFO with NCCL_DEBUG_SUBSYS=COLL logs each rank's collectives."
_FULL_QUEUE = "a launch waits for room in the GPU's queue"


class Cause(NamedTuple):
    sentence: str
    ranks: Sequence[Rank] = ()
    advice: str | None = None
    is_harmless: bool = False


class Hang:
    """Puts one hang into words."""

    def __init__(self, stalled: list[Stalled], run: RunEvidence) -> None:
        self.stalled = stalled
        self._run = run
        self.is_open = any(one.stall.is_open_stall for one in stalled)
        self._is_going = run.is_going and any(
            one.stall.is_open_stall and one.rank.state == "running" for one in stalled
        )
        ended_at = max(one.stall.ended_at or one.rank.seen_at for one in stalled)
        self.began_at = min(one.stall.began_at for one in stalled)
        self._seconds = max(ended_at - self.began_at, STALL_SECONDS)
        self._length = formats.duration(self._seconds)

    def cause(self) -> Cause:
        if suspects := suspects_in(self.stalled):
            return self._stuck(suspects)
        if groups := mismatch(self.stalled):
            return self._disagreement(groups, "called")
        stalled = set(_ranks(self.stalled))
        absent = [rank for rank in self._run.ranks if rank not in stalled]
        if cause := self._away(absent):
            return cause
        unheard = self._unheard(absent)
        silent = [one for one in self.stalled if one.may_be_launching]
        if silent and not (unheard and unheard.is_harmless):
            return self._stuck(silent)
        return unheard or self._deadlock()

    def _tense(self, ranks: Sequence[object], singular: str, plural: str, past: str) -> str:
        return verb(ranks, singular, plural) if self._is_going else past

    def _stuck(self, stuck: list[Stalled]) -> Cause:
        groups = grouped(stuck, lambda one: one.stall.place and one.stall.place.place)
        first = groups[0][0]
        ranks, stall = _ranks(groups[0]), first.stall
        evidence, who = stall.evidence, subject(ranks, self._run)
        been = self._tense(ranks, "has been", "have been", verb(ranks, "was", "were"))
        it_is = "is" if self._is_going else "was"
        stay = self._seconds - (evidence.get("seconds_before_place") or 0)
        where = f"in {first.place} for {formats.duration(stay)}"
        advice = None
        if evidence.get("silent") == "stopped":
            sentence = f"{who} {been} suspended by a signal or a debugger for {self._length}."
        elif evidence.get("silent") == "gil":
            sentence = f"{who} {been} {where}, with the GIL held."
            advice = f"`py-spy dump --native --pid {stall.pid}` shows the native call."
            if why_not := evidence.get("why_no_stack"):
                advice = f"Its line is not known, since {why_not}. {advice}"
        elif evidence.get("silent"):
            sentence = f"{who} {been} silent for {self._length}, as when a call holds the GIL."
        elif evidence.get("behind") == "device":
            phase = words.PHASES.get(evidence["phase"], "its work")
            sentence = (
                f"{who} {been} stuck on the GPU, in {phase}, for {self._length}. "
                f"The host {it_is} ahead of it, in {first.place}."
            )
            advice = "Look for an XID error in the node's `dmesg`, or for a kernel that never ends."
        elif workers := evidence.get("workers"):
            sentence = (
                f"{who} {been} waiting for a DataLoader worker (pid {workers[0]['pid']}) for "
                f"{self._length}. The worker {it_is} in {first.place}."
            )
        elif evidence.get("awaits_worker"):
            sentence = f"{who} {been} waiting for a DataLoader worker {where}."
        elif evidence.get("is_compiling"):
            sentence = f"{who} {been} {where}, where torch {it_is} compiling."
        else:
            sentence = f"{who} {been} {where}."
        if first.may_be_launching:
            doubt = f"The GIL can also be held while {_FULL_QUEUE}. Then the rank only waits."
            advice = f"{advice} {doubt}" if advice else doubt
        if elsewhere := _ranks([one for group in groups[1:] for one in group]):
            be = self._tense(elsewhere, "is", "are", verb(elsewhere, "was", "were"))
            sentence += f" {subject(elsewhere, self._run)} {be} stuck too, in other code."
        suspects = [*ranks, *elsewhere]
        blamed = set(suspects)
        if waiting := [one for one in self.stalled if one.rank not in blamed]:
            sentence += f" {self._waiting(waiting, suspects)}"
        return Cause(sentence, suspects, advice)

    def _waiting(self, waiting: list[Stalled], awaited: Sequence[Rank]) -> str:
        who = words.capitalised(others(_ranks(waiting), len(awaited), self._run))
        wait = self._tense(waiting, "waits", "wait", "waited")
        *rarer, commonest = grouped(waiting, lambda one: one.awaited_name or one.stall.place)
        where = commonest[0].awaited_name or commonest[0].stall.place
        some = f", {len(commonest):,} of them" if rarer else ""
        there = f"{some} in {where}" if where else ""
        sentence = f"{who} {wait} for {verb(awaited, 'it', 'them')}{there}."
        if silent := _ranks([one for one in waiting if one.may_be_launching]):
            be = self._tense(silent, "is", "are", verb(silent, "was", "were"))
            sentence += f" {subject(silent, self._run)} {be} silent, as when {_FULL_QUEUE}."
        return sentence

    def _disagreement(self, groups: list[list[Stalled]], did: str) -> Cause:
        odd, usual = groups[0], groups[-1]
        calls = [group[0].collective_name for group in (odd, usual)]
        if calls[0] == calls[1] and did == "called":
            sizes = [(group[0].collective or {})["sizes"] for group in (odd, usual)]
            calls = [f"{call} on sizes {own}" for call, own in zip(calls, sizes, strict=True)]
        sentence = (
            f"{subject(_ranks(odd), self._run)} {did} {calls[0]} in {odd[0].place}, while "
            f"{others(_ranks(usual), len(odd), self._run)} {did} {calls[1]} in "
            f"{usual[0].place}. They {'have ' * self._is_going}waited for each other for "
            f"{self._length}."
        )
        # With as many on either side, nothing shows which is wrong.
        blamed = odd if len(odd) < len(usual) else [*odd, *usual]
        return Cause(sentence, _ranks(blamed), _SAME_ORDER)

    def _away(self, absent: list[Rank]) -> Cause | None:
        """Looks among the ranks that recorded no stall for one that is known not to be training."""

        def awaited(ranks: list[Rank], predicate: str) -> str:
            return f"{subject(ranks, self._run)} {predicate}. {self._waiting(self.stalled, ranks)}"

        if self.is_open:
            if dead := [rank for rank in absent if rank.state in ("failed", "lost")]:
                return Cause(awaited(dead, "had failed by then"), dead)
            if left := [rank for rank in absent if rank.state == "finished"]:
                step = left[0].snapshot.global_step or 0
                advice = "Give every rank the same number of batches and of collectives."
                return Cause(awaited(left, f"finished early, after step {step:,}"), left, advice)
            if silent := [rank for rank in absent if self._is_silent(rank)]:
                step = silent[0].snapshot.global_step or 0
                how = f"fell silent after step {step:,}, as when a call holds the GIL"
                return Cause(awaited(silent, how), silent)
            if paused := [rank for rank in absent if rank.snapshot.phase in PAUSE_PHASES]:
                be = self._tense(paused, "is", "are", verb(paused, "was", "were"))
                phase = words.PHASES[paused[0].snapshot.phase or ""]
                return Cause(awaited(paused, f"{be} in {phase}"), paused, is_harmless=True)
        return None

    def _unheard(self, absent: list[Rank]) -> Cause | None:
        """Points to the ranks of which nothing is known, or that recorded no stall."""
        run, wait = self._run, self._all_wait()
        if run.missing:
            return Cause(f"{wait} Nothing is known of {words.ranks(run.missing)}, so look there.")
        if absent:
            sentence = f"{wait} {subject(absent, run)} recorded no stall"
            if self.is_open:
                return Cause(f"{sentence}, so look there.", absent)
            return Cause(f"{sentence}, as in an eval or a checkpoint.", absent, is_harmless=True)
        return None

    def _is_silent(self, rank: Rank) -> bool:
        if self._run.is_live:
            return rank.state == "running" and (rank.snapshot.age_seconds or 0) > SILENT_SECONDS
        return rank.seen_at < self.began_at + SILENT_SECONDS

    def _all_wait(self) -> str:
        ranks, commonest = _ranks(self.stalled), grouped(self.stalled, _wait_of)[-1]
        waited = self._tense(ranks, "has waited", "have waited", "waited")
        where = commonest[0].awaited_name or commonest[0].place
        some = f", {len(commonest):,} of them" if len(commonest) < len(ranks) else ""
        return f"{subject(ranks, self._run)} {waited} for {self._length}{some} in {where}."

    def _deadlock(self) -> Cause:
        if hidden := _ranks([one for one in self.stalled if one.device_is_silent]):
            return self._hidden(hidden)
        groups = grouped(self.stalled, _wait_of)
        collectives = [one.collective for one in self.stalled]
        if len(groups) == 2 and all(own and not own["is_p2p"] for own in collectives):
            return self._disagreement(groups, "went into")
        if len(groups) > 1:
            return Cause(f"{self._all_wait()} They wait in different places.", (), _SAME_ORDER)
        if not all(collectives):
            unknown = "The flight recorder does not show whether they are in the same collective."
            advice = f"{_WHICH_COLLECTIVE} If those agree, look at the network."
            return Cause(f"{self._all_wait()} {unknown}", (), advice)
        advice = "Look at the network, and run with NCCL_DEBUG=INFO."
        return Cause(f"{self._all_wait()} No rank is behind the others.", (), advice)

    def _hidden(self, ranks: list[Rank]) -> Cause:
        """Any of these may wait or be stuck on its GPU, so none is blamed."""
        gpus = verb(ranks, "its GPU", "their GPUs")
        sentence = (
            f"{subject(ranks, self._run)} got no answer from {gpus} for {self._length}, as when "
            f"{_FULL_QUEUE}. So it is not known which rank holds the others up."
        )
        advice = f"Look there for an XID error in `dmesg`. {_WHICH_COLLECTIVE}"
        return Cause(sentence, (), advice)

    def stacks(self, suspects: set[Rank]) -> tuple[StackGroup, ...]:
        def key(one: Stalled) -> tuple[object, ...]:
            evidence = one.stall.evidence
            frames = tuple(
                (frame["function"], frame["line"]) for frame in evidence.get("stack", ())
            )
            return one.rank in suspects, _title(one), one.stall.place, frames

        groups = sorted(grouped(self.stalled, key), key=lambda group: group[0].rank not in suspects)
        shown = groups[: _STACK_GROUPS - 1] + groups[_STACK_GROUPS - 1 :][-1:]
        found = (StackGroup(numbers(_ranks(g)), _title(g[0]), g[0].stack) for g in shown)
        return tuple(group for group in found if group.stack)


def _ranks(stalled: Sequence[Stalled]) -> list[Rank]:
    return [one.rank for one in stalled]


def _wait_of(one: Stalled) -> object:
    return one.awaited_name, one.stall.place


def _title(one: Stalled) -> str:
    if one.may_be_launching:
        return "silent"
    if one.waits and not one.device_is_silent:
        return f"waiting in {one.collective_name}" if one.collective else "waiting for other ranks"
    return "ahead of the GPU" if one.stall.evidence.get("behind") == "device" else "stuck"


def find(run: RunEvidence) -> Iterator[Finding]:
    for stalled in hangs_of(run):
        hang = Hang(stalled, run)
        cause = hang.cause()
        suspects, origin = set(cause.ranks), next(iter(cause.ranks), None)
        stall = next((one.stall for one in stalled if one.rank is origin), None)
        # A silent rank's own count may be a moment old.
        sentence, step = cause.sentence, max(one.stall.global_step or 0 for one in stalled)
        section = Section.CURRENT if hang.is_open else Section.PAST
        if not hang.is_open:
            sentence = f"After step {step:,}, {words.as_clause(sentence)}."
        # What a script does after its last step holds up no training.
        is_after_training = all(
            one.rank.state == "finished" and one.rank.snapshot.global_step == one.stall.global_step
            for one in stalled
        )
        details = []
        if hang.is_open:
            details.append(f"The last step to end was {step:,}." if step else "No step has ended.")
        if hang.is_open and stall is not None and origin is not None:
            details.append(f"Rank {origin.number}'s pid is {stall.pid}.")
        yield Finding(
            "stall",
            Section.NOTE if cause.is_harmless or is_after_training else section,
            sentence,
            ranks=numbers(cause.ranks),
            affected=numbers([one.rank for one in stalled if one.rank not in suspects]),
            details=(" ".join(details),) if details else (),
            advice=cause.advice,
            stacks=hang.stacks(suspects) if hang.is_open and not cause.is_harmless else (),
            incident=stall,
            origin=origin,
            place=stall.place if stall else None,
            at=hang.began_at + STALL_SECONDS,
        )


FIND = find
