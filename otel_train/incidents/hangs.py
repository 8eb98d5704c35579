"""One hang of a run: the stalls that its ranks recorded at the same time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from otel_train.core import criteria
from otel_train.core.criteria import Suspicion
from otel_train.core.evidence import Collective, Stall
from otel_train.core.rank_state import RankState
from otel_train.core.stacks import Frame
from otel_train.incidents.run_state import RunState, Seen


class Stalled(Seen[Stall]):
    """One rank's part in a hang."""

    @property
    def may_be_launching(self) -> bool:
        return criteria.may_be_launching(self.rank.snapshot, self.evidence)

    @property
    def suspicion(self) -> Suspicion:
        return criteria.suspicion(self.rank.snapshot, self.evidence)

    @property
    def place(self) -> str:
        return str(self.incident.place or "native code")

    @property
    def collective(self) -> Collective | None:
        """The oldest that it has not finished."""
        return next(iter(self.evidence.collectives or ()), None)

    @property
    def collective_name(self) -> str | None:
        collective = self.collective
        return None if collective is None else f"{collective.operation} {collective.sequence:,}"

    @property
    def awaited_name(self) -> str | None:
        """The collective that it waits in. A silent device may have finished the oldest unseen."""
        return None if self.evidence.device_is_silent else self.collective_name

    @property
    def stack(self) -> list[Frame]:
        """The training thread's, and on top of it that of the worker or hook that it waits for."""
        stall, place = self.evidence, self.incident.place
        if place in stall.stack:
            return list(stall.stack)
        others = [*(worker.stack for worker in stall.workers), *stall.autograd_stacks]
        return [*stall.stack, *next((stack for stack in others if place in stack), ())]


def hangs_of(run: RunState) -> list[list[Stalled]]:
    """Oldest first. Each holds a rank once, with its latest stall in that time."""
    hangs: list[dict[int, Stalled]] = []
    until = -math.inf
    for seen in run.incidents(Stall):
        if seen.incident.began_at >= until - 1:  # ranks come out of a hang a moment apart
            hangs.append({})
        hangs[-1][seen.rank.number] = Stalled(seen.rank, seen.incident, seen.evidence)
        until = max(until, seen.incident.ended_at or math.inf)
    return [[hang[number] for number in sorted(hang)] for hang in hangs]


def suspects_in(hang: list[Stalled]) -> list[Stalled]:
    """The ranks that are surest to hold the others up. There are none if all may be waiting."""
    most = max(one.suspicion for one in hang)
    suspects = [one for one in hang if one.suspicion == most > Suspicion.MAY_WAIT]
    are_most = len(suspects) > criteria.UNSEEN_WAIT_SHARE * len(hang)
    is_unseen_wait = most < Suspicion.IN_OWN_CODE and are_most
    return [] if is_unseen_wait and any(one.may_be_launching for one in hang) else suspects


def grouped(stalled: Iterable[Stalled], key: Callable[[Stalled], Hashable]) -> list[list[Stalled]]:
    """The smallest group first."""
    groups = defaultdict(list)
    for one in stalled:
        groups[key(one)].append(one)
    return sorted(groups.values(), key=len)


def _in_collectives(waiting: list[Stalled]) -> tuple[list[Stalled], dict[RankState, Collective]]:
    """Those that are in a collective, and not in a send or a receive, with what each called."""
    called = {one.rank: own for one in waiting if (own := one.collective) and not own.is_p2p}
    return [one for one in waiting if one.rank in called], called


def mismatch(waiting: list[Stalled]) -> list[list[Stalled]] | None:
    """The ranks by what they called, if they disagree about one collective of one group."""
    in_collectives, called = _in_collectives(waiting)

    def slot(one: Stalled) -> Hashable:
        return called[one.rank].group, called[one.rank].sequence

    def call(one: Stalled) -> Hashable:
        collective = called[one.rank]
        # Other collectives may be given tensors of different sizes.
        is_even = collective.operation in ("all_reduce", "broadcast")
        return collective.operation, str(collective.sizes) if is_even else None

    calls = (grouped(same_slot, call) for same_slot in grouped(in_collectives, slot))
    return next((groups for groups in calls if len(groups) > 1), None)


def left_behind(waiting: list[Stalled]) -> tuple[list[Stalled], list[Stalled]] | None:
    """The ranks that are still in a collective, and those of their group that have finished it."""
    in_collectives, called = _in_collectives(waiting)
    for group in grouped(in_collectives, lambda one: called[one.rank].group):
        oldest = min(called[one.rank].sequence for one in group)
        if ahead := [one for one in group if called[one.rank].sequence > oldest]:
            return [one for one in group if called[one.rank].sequence == oldest], ahead
    return None
