"""All that is known of a run, wherever it was read. Findings are made from this alone."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from otel_train.core import criteria
from otel_train.core.evidence import Evidence
from otel_train.core.incidents import Incident
from otel_train.core.rank_state import Lacks, RankState
from otel_train.core.records import Snapshot
from otel_train.incidents.speed.budget import Budget, budget_of

_Evidence = TypeVar("_Evidence", bound=Evidence)
# A rank adds a row to its log every 5 s, and its clock may be 5 s off the others'.
_LOG_SILENCE_SECONDS = 15.0


@dataclass(frozen=True)
class Seen(Generic[_Evidence]):
    """An incident, with its rank and with its evidence under the type of its kind."""

    rank: RankState
    incident: Incident
    evidence: _Evidence


def is_alone(rank: RankState) -> bool:
    """Whether this rank is its whole job. One that does not know its world size may not be."""
    return rank.snapshot.info.get("world_size") == "1"


def ranks_of(group: Iterable[Seen[_Evidence]]) -> list[RankState]:
    """Each once, in the order of their first incidents."""
    return list(dict.fromkeys(seen.rank for seen in group))


@dataclass(frozen=True)
class RunState:
    """A run's ranks at one moment."""

    run_id: str
    ranks: Sequence[RankState]  # of the latest start, in order
    earlier: Sequence[Sequence[RankState]] = ()  # the starts before it, oldest first
    has_every_start: bool = False  # `earlier` goes back to the run's first start
    readings: Sequence[Sequence[RankState]] = ()  # of the same run before this one, oldest first
    is_going: bool = True  # its ranks may still be running
    # Pods or addresses that show no rank, and may be where the missing ones were to run.
    idle_targets: Sequence[str] = ()

    @cached_property
    def world_size(self) -> int:
        sizes = (rank.snapshot.info.get("world_size", "") for rank in self.ranks)
        return max([len(self.ranks), *(int(size) for size in sizes if size.isdecimal())])

    @cached_property
    def is_one_process(self) -> bool:
        """Whether the job is known to have no other rank, so that no sentence may speak of one."""
        return self.world_size == 1 and is_alone(self.ranks[0])

    @cached_property
    def missing(self) -> list[int]:
        """The ranks of which nothing is known."""
        present = {rank.number for rank in self.ranks}
        return [number for number in range(min(self.world_size, 1 << 20)) if number not in present]

    @cached_property
    def running(self) -> list[RankState]:
        return [rank for rank in self.ranks if rank.is_running]

    @cached_property
    def unreached(self) -> list[RankState]:
        """Those that were running when their hosts were last reached."""
        return [rank for rank in self.ranks if rank.missed_at is not None]

    @cached_property
    def vanished(self) -> list[RankState]:
        """Those that went out of reach as the steps ceased. A gap in monitoring stops no step."""
        since = self.moved_at - criteria.SAME_MOMENT_SECONDS
        watched = (rank for rank in self.unreached if Lacks.COUNTERS not in rank.lacks)
        return [rank for rank in watched if (rank.missed_at or 0.0) >= since]

    @cached_property
    def moved_at(self) -> float:
        """When the last step ended, or failing that when the first rank started."""
        ends = (at + r.clock_offset for r in self.ranks if (at := r.snapshot.last_step_time))
        return max(ends, default=min(rank.started_at for rank in self.ranks))

    @cached_property
    def seen_at(self) -> float:
        """The latest Unix time of which anything is known."""
        return max(rank.seen_at for rank in self.ranks)

    @cached_property
    def has_counters(self) -> bool:
        """Whether some ranks are running, and their counters show what they do at this moment."""
        return bool(self.running) and not any(Lacks.COUNTERS in r.lacks for r in self.running)

    @cached_property
    def is_overdue(self) -> bool:
        """Whether the counters show that a step is overdue."""
        return self.has_counters and criteria.is_overdue([r.snapshot for r in self.running])

    @cached_property
    def budget(self) -> Budget | None:
        """None if no rank has a profile of enough steps, or if its figures make no sense."""
        with contextlib.suppress(ArithmeticError, LookupError, ValueError):
            return budget_of(self.ranks)
        return None

    @property
    def is_at_target(self) -> bool:
        """It goes by the rank that has got furthest, since a silent rank's count may be old."""
        furthest = max(self.ranks, key=lambda rank: rank.snapshot.global_step or 0)
        return criteria.is_at_target(furthest.snapshot)

    def is_silent(self, rank: RankState) -> bool:
        """Whether the rank has stopped reporting without having ended."""
        if rank.state != "running":
            return False
        if rank.missed_at is not None:
            return True
        if rank.snapshot.age_seconds is not None:
            return rank.snapshot.age_seconds > criteria.SILENT_SECONDS
        return not self.is_going or self.seen_at - rank.seen_at > _LOG_SILENCE_SECONDS

    def reading(self, index: int) -> dict[RankState, Snapshot]:
        """Each running rank's snapshot in one of `readings`, if that is of the same process."""
        earlier = self.readings[index] if self.readings else ()
        then = {(rank.number, rank.snapshot.start_time): rank.snapshot for rank in earlier}
        found = ((rank, then.get((rank.number, rank.snapshot.start_time))) for rank in self.running)
        return {rank: snapshot for rank, snapshot in found if snapshot is not None}

    def all_incidents(self) -> Iterator[tuple[RankState, Incident]]:
        """Those before a restart too."""
        for ranks in (*self.earlier, self.ranks):
            yield from ((rank, incident) for rank in ranks for incident in rank.incidents)

    def incidents(self, kind: type[_Evidence]) -> list[Seen[_Evidence]]:
        """Those of the latest start whose evidence is of this class, oldest first."""
        found = [
            Seen(rank, incident, incident.evidence)
            for rank in self.ranks
            for incident in rank.incidents
            if isinstance(incident.evidence, kind)
        ]
        return sorted(found, key=lambda seen: seen.incident.began_at)
