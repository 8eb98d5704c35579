"""A rank's incidents as far as the labels of `train_incident_info` tell of them."""

from __future__ import annotations

from collections.abc import Mapping

from otel_train.core import criteria
from otel_train.core.evidence import Crash, Oom, Stall
from otel_train.core.incidents import Incident
from otel_train.core.rank_state import Lacks, RankState
from otel_train.core.records import Snapshot
from otel_train.core.stacks import Frame
from otel_train.core.summaries import fate_of
from otel_train.incidents import clocks

Shown = tuple[float, Mapping[str, str]]  # when an incident was last on show, and its labels


def state_of(snapshot: Snapshot, last_stall: Shown | None, missed_at: float | None) -> RankState:
    """`last_stall` is for a rank that has ended, and so shows none. Times are on its own clock."""
    current, seen_at = snapshot.incident or {}, clocks.seen_at(snapshot)
    if snapshot.state == "running":
        last_stall = (seen_at, current) if current.get("kind") == "stall" else None
    else:
        missed_at = None
    incidents = []
    times = (snapshot.start_time, snapshot.last_step_time, snapshot.last_idle_time)
    moved_at = max(at or 0.0 for at in times)
    if last_stall and last_stall[0] > moved_at and snapshot.state != "finished":
        incidents.append(_stall(snapshot, last_stall, moved_at))
        seen_at = max(seen_at, last_stall[0])
    if snapshot.state in ("failed", "lost"):
        incidents.append(_failure(snapshot, current, seen_at))
    return RankState(snapshot, incidents, None, seen_at, lacks=Lacks.EVIDENCE, missed_at=missed_at)


def _stall(snapshot: Snapshot, shown: Shown, began_at: float) -> Incident:
    shown_at, labels = shown
    place, waits = _place(labels), labels.get("role") == "effect"
    # Ranks of a release that gave no role may as well be waiting.
    stall = Stall(phase=snapshot.phase, waits_for_ranks=waits or "role" not in labels)
    if not waits and shown_at - clocks.published_at(snapshot) > criteria.SILENT_SECONDS:
        # A silent rank has a place only if its stack was read from behind a held GIL.
        stall = stall.revised(silent="gil" if place else "unknown", waits_for_ranks=False)
    step, summary = snapshot.global_step, "No step has ended."
    return Incident("stall", step, summary, began_at, stall, place, pid=_pid(snapshot))


def _failure(snapshot: Snapshot, labels: Mapping[str, str], at: float) -> Incident:
    kind = "oom" if labels.get("kind") == "oom" else "crash"
    crash = (Oom if kind == "oom" else Crash)(
        fatal=True, from_peer=labels.get("role") == "effect", lost=snapshot.state == "lost"
    )
    place, step = _place(labels), snapshot.global_step
    return Incident(kind, step, fate_of(crash, place).summary, at, crash, place, pid=_pid(snapshot))


def _place(labels: Mapping[str, str]) -> Frame | None:
    file, _, function = labels.get("place", "").rpartition(":")
    return Frame(file, 0, function) if file else None


def _pid(snapshot: Snapshot) -> int | None:
    pid = snapshot.info.get("pid", "")
    return int(pid) if pid.isdecimal() else None
