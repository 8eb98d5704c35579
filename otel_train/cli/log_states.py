"""Reads a run's state from its logs, from the few rows that a scan of them has kept."""

from __future__ import annotations

import time
from typing import Any

from otel_train.core.evidence import Crash
from otel_train.core.incidents import latest_versions
from otel_train.core.profile import Profile
from otel_train.core.rank_state import Lacks, RankState
from otel_train.core.records import STATES, Snapshot, StepRecord
from otel_train.incidents.profiling.sums import StepSums
from otel_train.incidents.run_state import RunState
from otel_train.runlog.offline.parser import count, number
from otel_train.runlog.offline.processes import Process
from otel_train.runlog.offline.sources import Source
from otel_train.runlog.rows import BY_PART, SAMPLED

# A running rank adds a row every 5 s.
_GOING_SECONDS = 60.0


def state_of(source: Source) -> RunState:
    *earlier, ranks = [list(map(_rank, attempt)) for attempt in source.attempts]
    running = [rank.seen_at for rank in ranks if rank.state == "running"]
    is_going = bool(running) and time.time() - max(running) < _GOING_SECONDS
    return RunState(source.run_id, ranks, earlier, has_every_start=True, is_going=is_going)


def _rank(process: Process) -> RankState:
    offset, last = process.clock_offset, process.last_row
    incidents = [i.shifted(offset) for i in latest_versions(process.kept_rows("incident"))]
    described = [process.opening, *process.kept_rows("info")][-1]
    sample = [{}, *process.kept_rows("sample"), *process.kept_rows("end")][-1]
    state = last["state"] if last.get("state") in STATES else "running"
    # The endpoint adds these, for a rank that could not write its own end or did not know it.
    for crash in (incident.evidence for incident in incidents if incident.is_fatal):
        if isinstance(crash, Crash) and (state == "running" or crash.exception is None):
            state = "lost" if crash.lost else "failed"
    steps = [count(row.get("global_step")) for row in (process.last_step or {}, sample)]
    figures: dict[str, Any] = {name: number(sample.get(name)) for name in SAMPLED}
    for name in BY_PART:
        figures[name] = {part: number(value) or 0.0 for part, value in sample.get(name, {}).items()}
    snapshot = Snapshot(
        labels={name: str(text) for name, text in described["labels"].items()}
        | {"rank": str(process.rank)},
        info={name: str(text) for name, text in described.get("info", {}).items()},
        state=state,
        start_time=process.opening["at"] + offset,
        restarts=process.restarts,
        global_step=max((step for step in steps if step is not None), default=None),
        target_steps=count(described.get("target_steps")),
        phase=sample.get("phase"),
        **{name: value for name, value in figures.items() if value is not None},
    )
    seen_at = max([last["at"] + offset, *(i.began_at for i in incidents if i.is_fatal)])
    return RankState(
        snapshot, incidents, _profile(process), seen_at, lacks=Lacks.COUNTERS, log=process
    )


def _profile(process: Process) -> Profile | None:
    """A log that holds none, as an older version's, is judged by its last steps."""
    if profiled := process.kept_rows("profile"):
        return Profile.from_json(profiled[-1].get("profile"))
    sums = StepSums()
    for row in process.kept_rows("step"):
        phases = {name: number(s) or 0.0 for name, s in row.get("phase_seconds", {}).items()}
        names = ("step_seconds", "busy_seconds", "tokens", "padding_tokens")
        figures: dict[str, Any] = {name: number(row.get(name)) for name in names}
        sums.add(StepRecord(0, row["global_step"], row["at"], phase_seconds=phases, **figures))
    return sums.profile(has_peers=True) if sums.steps else None
