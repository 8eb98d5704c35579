"""Makes the runs' states of what their endpoints have answered, now or to Prometheus."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from otel_train.core.rank_state import Lacks, RankState, from_document
from otel_train.core.records import Snapshot
from otel_train.incidents import clocks
from otel_train.incidents.run_state import RunState

_SAME_START_SECONDS = 0.01


def live_runs(
    snapshots: Iterable[Snapshot],
    documents: Iterable[Any],
    before: Sequence[Sequence[RunState]] = (),
) -> list[RunState]:
    """For ranks that share a clock."""
    return runs_of(processes_of(snapshots, documents), before)


def processes_of(snapshots: Iterable[Snapshot], documents: Iterable[Any]) -> list[RankState]:
    """`documents` are answers to `GET /incidents`, which also have the ranks' earlier selves."""
    told: dict[tuple[str, int], list[RankState]] = defaultdict(list)
    for process in (process for document in documents for process in from_document(document)):
        told[process.run_id, process.number].append(process)
    processes = []
    for snapshot in snapshots:
        rank = RankState(snapshot, seen_at=clocks.seen_at(snapshot), lacks=Lacks.INCIDENTS)
        for process in told[rank.run_id, rank.number]:
            if is_same_process(process, rank):
                rank = replace(process, snapshot=snapshot, lacks=Lacks.NOTHING)
            elif process.started_at < rank.started_at:
                processes.append(process)
        processes.append(rank)
    return processes


def is_same_process(one: RankState, other: RankState) -> bool:
    """Of two states of one rank."""
    gap = (one.snapshot.start_time or 0.0) - (other.snapshot.start_time or 0.0)
    return abs(gap) < _SAME_START_SECONDS


def runs_of(
    processes: Iterable[RankState], before: Sequence[Sequence[RunState]] = ()
) -> list[RunState]:
    """Of two states of one process, the first counts, though the second may add its counters.

    `before` holds earlier results of this. The runs that are going come first.
    """
    by_run: dict[str, dict[int, list[RankState]]] = defaultdict(lambda: defaultdict(list))
    for process in processes:
        own = by_run[process.run_id][process.number]
        index = next((n for n, other in enumerate(own) if is_same_process(process, other)), None)
        if index is None:
            own.append(process)
        elif Lacks.COUNTERS in own[index].lacks and Lacks.COUNTERS not in process.lacks:
            snapshot = replace(process.snapshot, state=own[index].state)
            own[index] = replace(own[index], snapshot=snapshot, lacks=Lacks.NOTHING)
    runs = []
    for run_id, by_rank in by_run.items():
        ranks, *earlier = _starts(by_rank)
        readings = [run.ranks for reading in before for run in reading if run.run_id == run_id]
        is_going = any(rank.is_running for rank in ranks)
        run = RunState(run_id, ranks, earlier[::-1], readings=readings, is_going=is_going)
        runs.append(replace(run, ranks=[_without_old_stall(rank, run) for rank in ranks]))
    return sorted(runs, key=lambda run: not run.is_going)


def _without_old_stall(rank: RankState, run: RunState) -> RankState:
    """A stall whose end was not seen is over if the run has since taken a step."""
    if rank.missed_at is None or run.moved_at <= rank.seen_at:
        return rank
    return replace(rank, incidents=[i for i in rank.incidents if not i.is_open_stall])


def _starts(by_rank: dict[int, list[RankState]]) -> list[list[RankState]]:
    """The processes that ran together, the latest first.

    A rank that had gone before the others restarted is no part of their new start.
    """
    left = [sorted(by_rank[number], key=lambda p: p.started_at) for number in sorted(by_rank)]
    starts = []
    while left := [own for own in left if own]:
        pairs = [(own[-2].started_at, own[-1].started_at) for own in left if len(own) > 1]
        last_replaced = max((old for old, _ in pairs), default=0.0)
        restarted_at = min((new for _, new in pairs if new >= last_replaced), default=0.0)
        together = [own for own in left if max(own[-1].seen_at, own[-1].started_at) >= restarted_at]
        starts.append([own.pop() for own in together])
    return starts
