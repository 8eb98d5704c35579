"""Which rank holds the others up in a hang, and where it is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from otel_train.core import criteria, formats
from otel_train.core.criteria import SILENT_SECONDS, STALL_SECONDS, Suspicion
from otel_train.core.rank_state import Lacks, RankState
from otel_train.core.records import PAUSE_PHASES
from otel_train.incidents import counters, differences, words
from otel_train.incidents.finding import (
    Cause,
    Finding,
    Section,
    StackGroup,
    look_elsewhere,
    numbers,
    others,
    subject,
    verb,
    whose,
)
from otel_train.incidents.hangs import (
    Stalled,
    grouped,
    hangs_of,
    left_behind,
    mismatch,
    suspects_in,
)
from otel_train.incidents.run_state import RunState, ranks_of

_STACK_GROUPS = 4
_SAME_ORDER = "Make every rank call the same collectives in the same order, on every branch."
_WHICH_COLLECTIVE = "NCCL_DEBUG=INFO with NCCL_DEBUG_SUBSYS=COLL logs each rank's collectives."
_DEVICE_ADVICE = "Look for an XID error in the node's `dmesg`, or for a kernel that never ends."
_FULL_QUEUE = "a launch waits for room in the GPU's queue"


class Hang:
    """Finds the cause of one hang, and puts it into words."""

    def __init__(self, stalled: list[Stalled], run: RunState) -> None:
        self.stalled = stalled
        self._run = run
        self.is_open = any(one.incident.is_open_stall for one in stalled)
        self._is_going = run.is_going and any(
            one.incident.is_open_stall and one.rank.is_running for one in stalled
        )
        ended_at = max(one.incident.ended_at or one.rank.seen_at for one in stalled)
        self.began_at = min(one.incident.began_at for one in stalled)
        self._seconds = max(ended_at - self.began_at, STALL_SECONDS)
        self._length = formats.duration(self._seconds)

    @property
    def is_after_training(self) -> bool:
        """What a script does after its last step holds up no training."""
        # A rank that fell silent just after its last step has yet to publish that step.
        if self.is_open and self._run.is_at_target and all(s.evidence.silent for s in self.stalled):
            return True
        return all(
            one.rank.state == "finished"
            and one.rank.snapshot.global_step == one.incident.global_step
            for one in self.stalled
        )

    def cause(self) -> Cause:
        stalled = set(ranks_of(self.stalled))
        absent = [
            rank
            for rank in self._run.ranks
            if rank not in stalled and rank.missed_at is None and not _has_lost_a_peer(rank)
        ]
        if self._run.is_one_process:  # which has no other rank to wait for
            return self._stuck(self.stalled)
        suspects = self._narrowed(suspects_in(self.stalled))
        is_sure = bool(suspects) and suspects[0].suspicion >= Suspicion.IN_OWN_CODE
        if not is_sure and (pending := [rank for rank in absent if self._is_pending(rank)]):
            return self._ended(absent) or self._paused(absent) or self._too_early(pending)
        if suspects:
            return self._stuck(suspects)
        if groups := mismatch(self.stalled):
            return self._explained(self._disagreement(groups, "called"))
        if cause := self._ended(absent) or self._fell_silent(absent) or self._paused(absent):
            return cause
        if cause := self._elsewhere(stalled):
            return cause
        if absent and not self.is_open:
            excuse = "recorded no stall, as in an eval or a checkpoint."
            sentence = f"{self._all_wait()} {subject(absent, self._run)} {excuse}"
            return Cause(sentence, absent, is_harmless=True)
        if silent := [one for one in self.stalled if one.may_be_launching]:
            return self._stuck(silent)
        if absent:
            who = subject(absent, self._run)
            return Cause(f"{self._all_wait()} {who} recorded no stall, so look there.", absent)
        return self._explained(self._deadlock())

    def _explained(self, symptom: Cause) -> Cause:
        """What made the ranks differ goes before the calls in which they came to wait."""
        if (cause := differences.difference(self.stalled, self._run)) is not None:
            wait = symptom.sentence if symptom.ranks else self._all_wait()
            return cause._replace(sentence=f"{cause.sentence} {wait}")
        return symptom._replace(detail=differences.counts(self.stalled) if symptom.ranks else None)

    def _narrowed(self, suspects: list[Stalled]) -> list[Stalled]:
        """Without its evidence, a rank that seems stuck may be in a wait that no hook sees.

        It is cleared if it has started more collectives than another that seems stuck.
        """
        behind = set(counters.behind(ranks_of(suspects)))
        stages = {rank.stage for rank in behind}
        return [
            one
            for one in suspects
            if Lacks.EVIDENCE not in one.rank.lacks
            or one.rank in behind
            or one.rank.stage not in stages
        ]

    def _elsewhere(self, stalled: set[RankState]) -> Cause | None:
        """A rank that was seen to wait is no suspect for going out of reach afterwards."""
        run = self._run
        unseen = [rank for rank in run.unreached if self.is_open and rank not in stalled]
        if (cause := look_elsewhere(run, unseen)) is None:
            return None
        if cause.ranks:
            waiting = self._waiting(self.stalled, cause.ranks)
            return cause._replace(sentence=f"{cause.sentence} {waiting}")
        return cause._replace(sentence=f"{self._all_wait()} {cause.sentence}")

    def _is_pending(self, rank: RankState) -> bool:
        """Whether the rank may well be stalled too, although no stall of its own has been read."""
        if not self.is_open or rank.state not in ("running", "stopped"):
            return False
        # A detector that could not run for a while starts its count anew.
        due_at = self.began_at + 2 * _stall_seconds(rank)
        # Without its evidence, what is known of a rank may be a scrape older than of the others.
        known_at = rank.seen_at if Lacks.EVIDENCE in rank.lacks else self._run.seen_at
        return Lacks.INCIDENTS in rank.lacks or known_at < due_at

    def _too_early(self, pending: list[RankState]) -> Cause:
        """One of these ranks is named only if its counters show that it is stuck."""
        cause = counters.cause_of_hang(self._run)
        if cause and cause.ranks and set(cause.ranks) <= set(pending):
            return cause
        unknown = f"No stall has come from {words.ranks(numbers(pending))} so far"
        return Cause(f"{self._all_wait()} {unknown}, so the cause is not known.")

    def _tense(self, ranks: Sequence[object], singular: str, plural: str, past: str) -> str:
        return verb(ranks, singular, plural) if self._is_going else past

    def _stuck(self, stuck: list[Stalled]) -> Cause:
        groups = grouped(stuck, lambda one: one.incident.place and one.incident.place.place)
        first = groups[0][0]
        ranks, stall = ranks_of(groups[0]), first.incident
        evidence, who = first.evidence, subject(ranks, self._run)
        been = self._tense(ranks, "has been", "have been", verb(ranks, "was", "were"))
        it_is = "is" if self._is_going else "was"
        stay = self._seconds - evidence.seconds_before_place
        where = f"in {first.place} for {formats.duration(stay)}"
        advice = None
        if evidence.silent == "stopped":
            sentence = f"{who} {been} suspended by a signal or a debugger for {self._length}."
        elif evidence.silent == "gil":
            sentence = f"{who} {been} {where}, with the GIL held."
            advice = f"`py-spy dump --native --pid {stall.pid or 'PID'}` shows the native call."
            if why_not := evidence.why_no_stack:
                advice = f"Its line is not known, since {why_not}. {advice}"
        elif evidence.silent:
            sentence = f"{who} {been} silent for {self._length}, as when a call holds the GIL."
        elif evidence.device_is_silent and self._run.is_one_process:
            sentence = f"{who} got no answer from its GPU for {self._length}, in {first.place}."
            advice = _DEVICE_ADVICE
        elif evidence.behind == "device":
            phase = words.PHASES.get(evidence.phase or "", "its work")
            sentence = (
                f"{who} {been} stuck on the GPU, in {phase}, for {self._length}. "
                f"The host {it_is} ahead of it, in {first.place}."
            )
            advice = _DEVICE_ADVICE
        elif workers := evidence.workers:
            sentence = (
                f"{who} {been} waiting for a DataLoader worker (pid {workers[0].pid}) for "
                f"{self._length}. The worker {it_is} in {first.place}."
            )
        elif evidence.awaits_worker:
            pid = f" (pid {evidence.worker_pid})" if evidence.worker_pid else ""
            sentence = f"{who} {been} waiting for a DataLoader worker{pid} {where}."
            if pid:
                advice = f"`py-spy dump --native --pid {evidence.worker_pid}` shows where it is."
        elif evidence.is_compiling:
            sentence = f"{who} {been} {where}, where torch {it_is} compiling."
        else:
            sentence = f"{who} {been} {where}."
        if first.may_be_launching:
            doubt = f"The GIL can also be held while {_FULL_QUEUE}."
            if not self._run.is_one_process:
                doubt += " Then the rank only waits."
            advice = f"{advice} {doubt}" if advice else doubt
        if elsewhere := ranks_of([one for group in groups[1:] for one in group]):
            be = self._tense(elsewhere, "is", "are", verb(elsewhere, "was", "were"))
            sentence += f" {subject(elsewhere, self._run)} {be} stuck too, in other code."
        suspects = [*ranks, *elsewhere]
        blamed = set(suspects)
        if waiting := [one for one in self.stalled if one.rank not in blamed]:
            sentence += f" {self._waiting(waiting, suspects)}"
        return Cause(sentence, suspects, advice)

    def _waiting(self, waiting: list[Stalled], awaited: Sequence[RankState]) -> str:
        who = words.capitalised(others(ranks_of(waiting), len(awaited), self._run))
        wait = self._tense(waiting, "waits", "wait", "waited")
        *rarer, commonest = grouped(waiting, lambda one: one.awaited_name or one.incident.place)
        where = commonest[0].awaited_name or commonest[0].incident.place
        some = f", {len(commonest):,} of them" if rarer else ""
        there = f"{some} in {where}" if where else ""
        sentence = f"{who} {wait} for {verb(awaited, 'it', 'them')}{there}."
        if silent := ranks_of([one for one in waiting if one.may_be_launching]):
            be = self._tense(silent, "is", "are", verb(silent, "was", "were"))
            sentence += f" {subject(silent, self._run)} {be} silent, as when {_FULL_QUEUE}."
        return sentence

    def _disagreement(self, groups: list[list[Stalled]], did: str) -> Cause:
        odd, usual = groups[0], groups[-1]
        calls = [group[0].collective_name for group in (odd, usual)]
        if calls[0] == calls[1] and did == "called":
            sizes = [own.sizes for own in (odd[0].collective, usual[0].collective) if own]
            calls = [f"{call} on sizes {own}" for call, own in zip(calls, sizes, strict=True)]
        waited = "have waited" if self._is_going else "waited"
        sentence = (
            f"{subject(ranks_of(odd), self._run)} {did} {calls[0]} in {odd[0].place}, while "
            f"{others(ranks_of(usual), len(odd), self._run)} {did} {calls[1]} in "
            f"{usual[0].place}. They {waited} for each other for {self._length}."
        )
        # With as many on either side, nothing shows which is wrong.
        blamed = odd if len(odd) < len(usual) else [*odd, *usual]
        return Cause(sentence, ranks_of(blamed), _SAME_ORDER)

    def _awaited(self, ranks: list[RankState], predicate: str) -> str:
        return f"{subject(ranks, self._run)} {predicate}. {self._waiting(self.stalled, ranks)}"

    def _ended(self, absent: list[RankState]) -> Cause | None:
        if not self.is_open:
            return None
        if dead := [rank for rank in absent if rank.has_failed]:
            return Cause(self._awaited(dead, "had failed by then"), dead)
        if left := [rank for rank in absent if rank.state == "finished"]:
            how = f"finished early, after step {left[0].snapshot.global_step or 0:,}"
            return Cause(self._awaited(left, how), left, differences.EVEN_DATA)
        is_all_seen = set(self._run.vanished) <= set(ranks_of(self.stalled))
        if is_all_seen and (stopped := self._stopped_first(absent)):
            step = max(rank.snapshot.global_step or 0 for rank in stopped)
            how = f"{verb(stopped, 'was', 'were')} stopped after step {step:,}"
            return Cause(self._awaited(stopped, how), stopped)
        return None

    def _stopped_first(self, absent: list[RankState]) -> list[RankState]:
        """Before they could have stalled, and well before those that wait: as by an eviction.

        A launcher also stops the ranks beside one that has lost a peer.
        """
        waited_until = min(one.rank.seen_at for one in self.stalled) - SILENT_SECONDS
        failing = {rank.host for rank in self._run.ranks if rank.has_failed}
        return [
            rank
            for rank in absent
            if rank.state == "stopped"
            and rank.host not in failing
            and rank.seen_at < min(waited_until, self.began_at + _stall_seconds(rank))
        ]

    def _fell_silent(self, absent: list[RankState]) -> Cause | None:
        """On a GPU such a rank may only wait, for one of which nothing is known."""
        silent = [
            rank
            for rank in absent
            if self._run.is_silent(rank)
            and rank.heard_at < self.began_at + SILENT_SECONDS
            and (criteria.is_on_cpu(rank.snapshot) or not self._run.missing)
        ]
        if not (self.is_open and silent):
            return None
        step = silent[0].snapshot.global_step or 0
        how = f"fell silent after step {step:,}, as when a call holds the GIL"
        return Cause(self._awaited(silent, how), silent)

    def _paused(self, absent: list[RankState]) -> Cause | None:
        paused = [rank for rank in absent if rank.snapshot.phase in PAUSE_PHASES]
        if not (self.is_open and paused):
            return None
        be = self._tense(paused, "is", "are", verb(paused, "was", "were"))
        phase = words.PHASES[paused[0].snapshot.phase or ""]
        return Cause(self._awaited(paused, f"{be} in {phase}"), paused, is_harmless=True)

    def _all_wait(self) -> str:
        ranks, commonest = ranks_of(self.stalled), grouped(self.stalled, _wait_of)[-1]
        waited = self._tense(ranks, "has waited", "have waited", "waited")
        where = commonest[0].awaited_name or commonest[0].place
        some = f", {len(commonest):,} of them" if len(commonest) < len(ranks) else ""
        return f"{subject(ranks, self._run)} {waited} for {self._length}{some} in {where}."

    def _deadlock(self) -> Cause:
        if hidden := ranks_of([one for one in self.stalled if one.evidence.device_is_silent]):
            return self._hidden(hidden)
        if any(Lacks.EVIDENCE in one.rank.lacks for one in self.stalled):
            unknown = "No rank is stuck in its own code, and their collectives are not known."
            advice = f"{_WHICH_COLLECTIVE} If those agree, look at the network."
            return Cause(f"{self._all_wait()} {unknown}", (), advice)
        if sides := left_behind(self.stalled):
            return self._cut_short(*sides)
        groups = grouped(self.stalled, _wait_of)
        collectives = [one.collective for one in self.stalled]
        if len(groups) == 2 and all(own and not own.is_p2p for own in collectives):
            return self._disagreement(groups, "went into")
        if len(groups) > 1:
            return Cause(f"{self._all_wait()} They wait in different places.", (), _SAME_ORDER)
        if not all(collectives):
            unknown = "The flight recorder does not show whether they are in the same collective."
            advice = f"{_WHICH_COLLECTIVE} If those agree, look at the network."
            return Cause(f"{self._all_wait()} {unknown}", (), advice)
        advice = "Look at the network, and run with NCCL_DEBUG=INFO."
        return Cause(f"{self._all_wait()} No rank is behind the others.", (), advice)

    def _cut_short(self, behind: list[Stalled], ahead: list[Stalled]) -> Cause:
        """A link that fails in mid-collective may leave either of its ends behind."""
        be = self._tense(behind, "is", "are", verb(behind, "was", "were"))
        have = self._tense(ahead, "has", "have", "had")
        sentence = (
            f"{subject(ranks_of(behind), self._run)} {be} still in {behind[0].collective_name} "
            f"after {self._length}, although {others(ranks_of(ahead), len(behind), self._run)} "
            f"{have} finished it."
        )
        advice = "Look at the network. If it is sound, the ranks' calls may differ."
        return Cause(sentence, (), f"{advice} {_WHICH_COLLECTIVE}")

    def _hidden(self, ranks: list[RankState]) -> Cause:
        """Any of these may wait or be stuck on its GPU, so none is blamed."""
        gpus = verb(ranks, "its GPU", "their GPUs")
        sentence = (
            f"{subject(ranks, self._run)} got no answer from {gpus} for {self._length}, as when "
            f"{_FULL_QUEUE}. So it is not known which rank holds the others up."
        )
        advice = f"Look there for an XID error in `dmesg`. {_WHICH_COLLECTIVE}"
        return Cause(sentence, (), advice)

    def stacks(self, suspects: set[RankState]) -> tuple[StackGroup, ...]:
        def key(one: Stalled) -> tuple[object, ...]:
            frames = tuple((frame.function, frame.line) for frame in one.evidence.stack)
            return one.rank in suspects, _title(one), one.incident.place, frames

        groups = sorted(grouped(self.stalled, key), key=lambda group: group[0].rank not in suspects)
        shown = groups[: _STACK_GROUPS - 1] + groups[_STACK_GROUPS - 1 :][-1:]
        alone = self._run.is_one_process
        found = (StackGroup(numbers(ranks_of(g)), _title(g[0]), g[0].stack, alone) for g in shown)
        return tuple(group for group in found if group.stack)


def _stall_seconds(rank: RankState) -> float:
    longest = rank.snapshot.max_step_seconds
    if longest is None and rank.profile and rank.profile.steps:
        longest = sum(rank.profile.phase_seconds.values()) / rank.profile.steps
    return criteria.stall_seconds(longest, rank.snapshot.phase)


def _has_lost_a_peer(rank: RankState) -> bool:
    return any(incident.is_fatal and incident.role == "effect" for incident in rank.incidents)


def _wait_of(one: Stalled) -> object:
    return one.awaited_name, one.incident.place


def _title(one: Stalled) -> str:
    if one.may_be_launching:
        return "silent"
    if one.evidence.waits_for_ranks and not one.evidence.device_is_silent:
        return f"waiting in {one.collective_name}" if one.collective else "waiting for other ranks"
    return "ahead of the GPU" if one.evidence.behind == "device" else "stuck"


def find(run: RunState) -> Iterator[Finding]:
    yield from (_recorded(Hang(stalled, run)) for stalled in hangs_of(run))
    if not any(rank.is_stalled for rank in run.ranks) and (cause := counters.cause_of_hang(run)):
        yield Finding(
            "stall",
            Section.CURRENT,
            cause.sentence,
            ranks=numbers(cause.ranks),
            origin=next(iter(cause.ranks), None),
            at=min(rank.heard_at for rank in run.running) - criteria.OVERDUE_SECONDS,
        )


def _recorded(hang: Hang) -> Finding:
    stalled, cause = hang.stalled, hang.cause()
    suspects, origin = set(cause.ranks), next(iter(cause.ranks), None)
    stall = next((one.incident for one in stalled if one.rank is origin), None)
    # A silent rank's own count may be a moment old.
    step = max(one.incident.global_step or 0 for one in stalled)
    section, sentence, details = Section.CURRENT, cause.sentence, []
    if hang.is_open:
        details.append(f"The last step to end was {step:,}." if step else "No step has ended.")
        if stall is not None and stall.pid is not None and origin is not None:
            details.append(f"{whose(origin)} pid is {stall.pid}.")
    else:
        section, sentence = Section.PAST, f"After step {step:,}, {words.uncapitalised(sentence)}"
    return Finding(
        "stall",
        Section.NOTE if cause.is_harmless or hang.is_after_training else section,
        sentence,
        ranks=numbers(cause.ranks),
        affected=numbers([one.rank for one in stalled if one.rank not in suspects]),
        details=tuple(filter(None, (cause.detail, " ".join(details)))),
        advice=cause.advice,
        stacks=hang.stacks(suspects) if hang.is_open and not cause.is_harmless else (),
        incident=stall,
        origin=origin,
        place=stall.place if stall else None,
        at=hang.began_at + STALL_SECONDS,
    )


FIND = find
