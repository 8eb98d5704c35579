"""Tells apart the runs that were logged under one run id, as when a script gives a fixed one."""

from __future__ import annotations

from otel_train.core.config import config_digest
from otel_train.runlog.offline.attempts import Attempt, first_step_of, in_attempts
from otel_train.runlog.offline.processes import Process, by_rank


def separate_runs(processes: list[Process]) -> list[list[Process]]:
    """Each run's processes, oldest run first. Both keep the order that they are given in."""
    if len({process.rank for process in processes}) == len(processes):
        return [processes]
    runs: list[set[Process]] = [set()]
    last: Attempt | None = None  # to have made a step
    unstepped: set[Process] = set()  # since that one
    for attempt in in_attempts(by_rank(processes, lambda _: None)):
        unstepped.update(attempt)
        if (first_step := first_step_of(attempt)) is None:
            continue
        if first_step == 1 and last is not None and _is_another_run(last, attempt):
            runs.append(set())
        runs[-1] |= unstepped
        last, unstepped = attempt, set()
    runs[-1] |= unstepped
    return [[process for process in processes if process in run] for run in runs]


def _is_another_run(earlier: Attempt, later: Attempt) -> bool:
    """Given that the later one starts from step 1. A config may hold the rank's own number."""
    if all(process.last_row.get("state") == "finished" for process in earlier):
        return True
    same_rank = ((one, other) for one in earlier for other in later if one.rank == other.rank)
    configs = {config_digest(process.opening.get("config")) for process in next(same_rank, ())}
    return len(configs) > 1
