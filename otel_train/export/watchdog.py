"""Records in the endpoint process what a rank cannot: that it is silent, or that it has died."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from otel_train.core import criteria
from otel_train.core.catalogue import HOST_LIMITS
from otel_train.core.criteria import SILENT_SECONDS, can_stall, stall_seconds
from otel_train.core.evidence import Crash, Stall
from otel_train.core.failures import ABORT_SIGNAL, ABORT_STATUS
from otel_train.core.incidents import MAX_INCIDENTS, Incident
from otel_train.core.records import Snapshot
from otel_train.core.summaries import ABORTED_BY_NCCL, fate_of
from otel_train.core.timestamps import timestamp
from otel_train.export import cgroups, incident_files
from otel_train.export.log_append import append_rows
from otel_train.export.rank_files import RankProcess, RankReader, write_exit_status
from otel_train.export.silent_ranks import Silence

_POLL_SECONDS = 2.0
# While a silent rank is being looked into.
_BUSY_POLL_SECONDS = 0.5


@dataclass
class _Watched:
    """What the watchdog remembers of one rank between polls."""

    heartbeat: int | None = None
    heard_at: float = field(default_factory=time.monotonic)
    silence: Silence | None = None
    stall: Incident | None = None
    gil_seconds: float = 0.0  # of its stall, for as long as it was seen to hold the GIL
    was_aborted: bool = False
    has_looked_for_cgroup: bool = False
    cgroup: int | None = None  # the inode of its counter of kills
    was_seen_alive: bool = False
    end_is_settled: bool = False


class Watchdog:
    """The endpoint's main loop polls it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._reader = RankReader(directory)
        self._ranks: dict[str, _Watched] = {}
        self._live: set[str] = set()
        self._interval = _POLL_SECONDS
        self._polled_at = time.monotonic()
        self._kills: dict[int | None, cgroups.MemoryKills] = {}

    def poll(self, names: set[str], live: set[str]) -> None:
        """Given the ranks that have a snapshot, and those that are alive."""
        now = time.monotonic()
        gap = now - self._polled_at
        if gap < self._interval and live == self._live:
            return
        self._polled_at, self._live = now, live
        self._ranks = {name: self._ranks.get(name) or _Watched() for name in names}
        for name, rank in self._ranks.items():
            if gap > _POLL_SECONDS + 1:  # the whole job may have been frozen, we with it
                rank.heard_at = now
            with contextlib.suppress(OSError):  # the directory may be full or gone
                if name in live:
                    rank.was_seen_alive = True
                    self._listen(name, rank, now, min(gap, _POLL_SECONDS + 1))
                elif not rank.end_is_settled and (process := self._reader.process(name)):
                    self._settle_end(process, rank)
        is_busy = any(rank.silence and not rank.stall for rank in self._ranks.values())
        self._interval = _BUSY_POLL_SECONDS if is_busy else _POLL_SECONDS
        for cgroup in self._kills.keys() - {rank.cgroup for rank in self._ranks.values()}:
            self._kills.pop(cgroup).close()

    def _listen(self, name: str, rank: _Watched, now: float, gap: float) -> None:
        heartbeat = os.stat(f"{self._directory}/{name}{incident_files.HEARTBEAT}").st_mtime_ns
        if not rank.has_looked_for_cgroup:
            self._find_cgroup(name, rank)
        # Only a new snapshot ends a silence that has been looked into.
        has_asked = rank.silence is not None and rank.silence.has_asked
        if heartbeat != rank.heartbeat and not has_asked:
            rank.heartbeat, rank.heard_at, rank.silence = heartbeat, now, None
        is_quiet = has_asked or now - rank.heard_at >= SILENT_SECONDS
        if is_quiet and (process := self._reader.process(name)) is not None:
            self._follow_silence(process, rank)
            self._abort_if_overdue(process, rank, gap)

    def _follow_silence(self, process: RankProcess, rank: _Watched) -> None:
        snapshot = process.snapshot
        seconds = snapshot.age_seconds or 0.0
        longest = snapshot.max_step_seconds
        if longest is None and snapshot.steps:  # the first step has no step time
            longest = snapshot.phase_seconds.get("startup")
        if seconds < SILENT_SECONDS:
            if rank.stall is not None:
                self._record(process, replace(rank.stall, ended_at=time.time()))
            rank.silence = rank.stall = None
        elif rank.silence is None:
            rank.silence = Silence(process.contact)
        elif rank.silence.has_asked:
            if rank.stall is None:
                rank.stall = self._record(process, rank.silence.incident(snapshot, time.time()))
        elif can_stall(snapshot) and seconds >= stall_seconds(longest, snapshot.phase):
            rank.silence.ask_for_stacks()

    def _abort_if_overdue(self, process: RankProcess, rank: _Watched, gap: float) -> None:
        """A rank that holds the GIL may have begun a save unseen, so it gets the longer time.

        One that may only be waiting for its GPU is left to the ranks that can hear each other.
        """
        snapshot, seconds, pid = process.snapshot, process.abort_after, process.contact.pid
        stall = rank.stall.evidence if rank.stall else None
        if not (seconds and pid and rank.silence and isinstance(stall, Stall)):
            rank.gil_seconds = 0.0
        elif rank.silence.still_holds_gil() and not criteria.may_be_launching(snapshot, stall):
            rank.gil_seconds += gap
            is_due = rank.gil_seconds >= criteria.PATIENCE * seconds
            if is_due and criteria.owes_step(snapshot) and not rank.was_aborted:
                rank.was_aborted = True
                write_exit_status(self._directory / f"{process.stem}.lock", ABORT_STATUS)
                os.kill(pid, ABORT_SIGNAL)

    def _find_cgroup(self, name: str, rank: _Watched) -> None:
        contact = incident_files.read_incidents(self._directory / name)[0]
        rank.has_looked_for_cgroup = contact.pid is not None
        if (
            contact.pid_namespace is not None
            and contact.pid_namespace == incident_files.pid_namespace()
            and (counter := cgroups.counter_of(Path(f"/proc/{contact.pid}")))
        ):
            rank.cgroup = counter.stat().st_ino
            if rank.cgroup not in self._kills:
                self._kills[rank.cgroup] = cgroups.MemoryKills(counter)

    def _settle_end(self, process: RankProcess, rank: _Watched) -> None:
        snapshot, status = process.snapshot, process.exit_status
        # The exit status of a rank that seems to have finished may be yet to come.
        rank.end_is_settled = snapshot.state != "finished" or status is not None
        written_at = time.time() - (snapshot.age_seconds or 0.0)
        if rank.stall is not None and written_at > rank.stall.began_at + SILENT_SECONDS:
            self._record(process, replace(rank.stall, ended_at=written_at))  # it did come back
        rank.stall = None
        if snapshot.state in ("running", "finished"):
            return
        # A rank that was gone before this endpoint came may have been so for a while.
        ended_at = time.time() - (0.0 if rank.was_seen_alive else snapshot.age_seconds or 0.0)
        # A signal may have come between the rank's publishing its own failure and its logging it.
        fatal = [incident for incident in process.incidents if incident.is_fatal]
        if snapshot.state != "stopped" and not fatal:
            fatal = [self._note(process, self._crash(process, rank, ended_at))]
        if not self._has_successor(process):
            rows = [incident.to_row(ended_at) for incident in fatal]
            append_rows(process.contact.log_path, [*rows, _end_row(snapshot, ended_at)])

    def _has_successor(self, process: RankProcess) -> bool:
        """Whether a restart has begun in its log, and would be taken for the author of our rows."""
        return process.contact.log_path is not None and any(
            other.contact.log_path == process.contact.log_path
            and (other.snapshot.start_time or 0) > (process.snapshot.start_time or 0)
            for other in self._reader.processes()
        )

    def _crash(self, process: RankProcess, rank: _Watched, at: float) -> Incident:
        kills = self._kills.get(rank.cgroup)
        return crash_of(self._directory, process, at, kills, gave_up=rank.was_aborted)

    def _record(self, process: RankProcess, incident: Incident) -> Incident:
        incident = self._note(process, incident)
        append_rows(process.contact.log_path, [incident.to_row(time.time())])
        return incident

    def _note(self, process: RankProcess, incident: Incident) -> Incident:
        """Keep it beside the rank's snapshot, under an id."""
        path = self._directory / process.stem
        earlier = incident_files.read_observed(path)
        if not incident.id:
            steps = () if incident.global_step is None else (incident.global_step,)
            name = f"observed-{incident.kind}-{incident.began_at:.0f}"
            incident = replace(incident, id=name, pid=process.contact.pid, steps=steps)
        others = [other for other in earlier if other.id != incident.id]
        incident_files.write_observed(path, [*others[1 - MAX_INCIDENTS :], incident])
        return incident


def crash_of(
    directory: Path,
    process: RankProcess,
    at: float,
    kills: cgroups.MemoryKills | None = None,
    *,
    gave_up: bool = False,
) -> Incident:
    """For a rank that has failed or is lost, and that has not recorded why."""
    snapshot, path = process.snapshot, directory / process.stem
    if (error := incident_files.read_last_error(path)) is not None:
        return error
    crash, thread = Crash(fatal=True, from_peer=False), None
    if snapshot.state == "failed":
        crash = crash.revised(exit_status=process.exit_status)
        crash = crash.revised(gave_up=True) if gave_up else crash
    else:
        thread = incident_files.read_aborting_thread(path)
        crash = crash.revised(
            lost=True,
            aborted=thread is not None,
            killed_for_memory=thread is None and kills is not None and kills.has_just_killed(),
            phase=process.last_phase,
            resident_bytes=snapshot.resident_bytes,
        )
    # A watchdog such as NCCL's ends a rank that has long been stalled.
    place = next((i.place for i in process.incidents if i.is_open_stall), None)
    # torch's older NCCL backend names its threads, and nccl2 does not.
    is_by_nccl = thread is not None and thread.startswith("pt_nccl_")
    fate = ABORTED_BY_NCCL if is_by_nccl else fate_of(crash, place)
    return Incident("crash", snapshot.global_step, fate.summary, at, crash, place, "fatal")


def _end_row(snapshot: Snapshot, at: float) -> dict[str, Any]:
    """The host's limits are in it, since one of them may be why the rank has died."""
    limits = {metric.field: getattr(snapshot, metric.field) for metric in HOST_LIMITS}
    return {
        "type": "end",
        "created_at": timestamp(at),
        "state": snapshot.state,
        "global_step": snapshot.global_step,
        "total_phase_seconds": {p: round(s, 4) for p, s in snapshot.phase_seconds.items() if s},
        **{name: value for name, value in limits.items() if value not in (None, {})},
        "written_by": "endpoint",
    }
