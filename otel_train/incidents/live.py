"""Reads the runs' states from what their endpoints have answered."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from otel_train.core.rank_state import Lacks, RankState, from_document
from otel_train.core.records import Snapshot
from otel_train.incidents.run_state import RunState

_SAME_START_SECONDS = 0.01


def live_runs(
    snapshots: Iterable[Snapshot],
    documents: Iterable[Any],
    before: Sequence[Sequence[RunState]] = (),
) -> list[RunState]:
    """`documents` are answers to `GET /incidents`, and `before` holds earlier results of this.

    The runs that are going come first.
    """
    processes: dict[tuple[str, int], list[RankState]] = defaultdict(list)
    for process in (process for document in documents for process in from_document(document)):
        processes[process.snapshot.labels["run_id"], process.number].append(process)
    # A rank that has restarted on another host is still on show at its old one.
    newest: dict[str, dict[int, Snapshot]] = defaultdict(dict)
    for snapshot in sorted(snapshots, key=lambda snapshot: snapshot.start_time or 0):
        newest[snapshot.labels.get("run_id", "")][int(snapshot.labels["rank"])] = snapshot
    runs = []
    for run_id, own in newest.items():
        ranks: list[RankState] = []
        earlier: dict[int, list[RankState]] = defaultdict(list)  # by how many starts ago
        for number, snapshot in sorted(own.items()):
            rank, older = _split(snapshot, processes[run_id, number])
            ranks.append(rank)
            for age, process in enumerate(older):
                earlier[age].append(process)
        readings = [run.ranks for reading in before for run in reading if run.run_id == run_id]
        starts = [earlier[age] for age in sorted(earlier, reverse=True)]
        is_going = any(rank.state == "running" for rank in ranks)
        runs.append(RunState(run_id, ranks, starts, readings=readings, is_going=is_going))
    return sorted(runs, key=lambda run: not run.is_going)


def _split(snapshot: Snapshot, processes: list[RankState]) -> tuple[RankState, list[RankState]]:
    """The process that the snapshot is of, and those before it, the latest first."""
    start = snapshot.start_time or 0.0
    seen_at = start + sum(snapshot.phase_seconds.values())
    if snapshot.state == "running":
        seen_at += snapshot.age_seconds or 0.0
    rank, older = RankState(snapshot, seen_at=seen_at, lacks=Lacks.INCIDENTS), []
    for process in sorted(processes, key=lambda process: -(process.snapshot.start_time or 0.0)):
        gap = start - (process.snapshot.start_time or 0.0)
        if abs(gap) < _SAME_START_SECONDS:
            rank = replace(process, snapshot=snapshot, lacks=Lacks.NOTHING)
        elif gap > 0:
            older.append(process)
    return rank, older
