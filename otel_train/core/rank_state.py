"""All that is known of one process of one rank, and its form in the answer to `GET /incidents`."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import cached_property
from typing import Any, Protocol

from otel_train.core.incidents import Incident, latest_versions, public
from otel_train.core.profile import Profile
from otel_train.core.records import Snapshot
from otel_train.core.stored import Stored
from otel_train.core.timestamps import timestamp, unix_time

FORMAT = 1

Row = Mapping[str, Any]


class Lacks(Flag):
    """What a reader could not give. That evidence is unknown, which is not the same as empty."""

    NOTHING = 0
    # The snapshot's figures of the present moment, such as the busy time and the collectives.
    COUNTERS = auto()
    INCIDENTS = auto()
    # Its profile, and all of its incidents but the kind, place and role of a last stall or failure.
    EVIDENCE = auto()


class ProcessLog(Protocol):
    """One process's part of a run log. Each row has its Unix time as `at`."""

    def kept_rows(self, kind: str) -> Sequence[Row]:
        """The last few of one type, which are at hand."""

    def rows_of(self, kind: str) -> Iterator[Row]:
        """Those of one type. It goes through the file again, which takes time."""


@dataclass(frozen=True, eq=False)
class RankState:
    """The readers of the runtime directory, of endpoints and of run logs all give this."""

    snapshot: Snapshot
    incidents: Sequence[Incident] = ()  # oldest first
    profile: Profile | None = None
    # The latest Unix time at which it is known to have been in its state. An endpoint knows that
    # a silent rank is still running.
    seen_at: float = 0.0
    pid: int | None = None
    lacks: Lacks = Lacks.NOTHING
    log: ProcessLog | None = None  # for its earlier steps
    # For a rank that was running when its host was last reached: by when it no longer could be.
    missed_at: float | None = None
    # The snapshot's times are on its host's clock. Adding this puts them on the run's.
    clock_offset: float = 0.0

    @property
    def run_id(self) -> str:
        return self.snapshot.labels.get("run_id", "")

    @cached_property
    def number(self) -> int:
        return int(self.snapshot.labels["rank"])

    @property
    def host(self) -> str:
        labels = self.snapshot.labels
        return labels.get("node") or labels.get("host", "an unknown host")

    @property
    def name(self) -> str:
        return f"rank {self.number} on {self.host}"

    @property
    def stage(self) -> str | None:
        return self.snapshot.labels.get("pp_rank")

    @property
    def state(self) -> str:
        return self.snapshot.state

    @property
    def is_running(self) -> bool:
        """As far as is known, which it is not of a rank that is out of reach."""
        return self.state == "running" and self.missed_at is None

    @property
    def started_at(self) -> float:
        return (self.snapshot.start_time or 0.0) + self.clock_offset

    @property
    def has_failed(self) -> bool:
        return self.state in ("failed", "lost")

    @property
    def is_stalled(self) -> bool:
        return any(incident.is_open_stall for incident in self.incidents)

    @property
    def heard_at(self) -> float:
        """When the rank itself last said anything."""
        silence = self.snapshot.age_seconds if self.state == "running" else None
        return self.seen_at - (silence or 0.0)


@dataclass(frozen=True, kw_only=True)
class _Standing(Stored):
    """What a process's incidents are judged by once its metrics have gone."""

    pid: int | None = None
    world_size: int | None = None
    device: str | None = None
    global_step: int | None = None
    target_steps: int | None = None
    last_step_at: str | None = None
    step_seconds: float | None = None


def _standing(state: RankState) -> _Standing:
    snapshot, size = state.snapshot, state.snapshot.info.get("world_size", "")
    return _Standing(
        pid=state.pid,
        world_size=int(size) if size.isdecimal() else None,
        device=snapshot.info.get("device"),
        global_step=snapshot.global_step,
        target_steps=snapshot.target_steps,
        last_step_at=timestamp(snapshot.last_step_time) if snapshot.last_step_time else None,
        step_seconds=snapshot.step_seconds,
    )


def to_document(states: Iterable[RankState]) -> dict[str, Any]:
    """It has nothing private, and leaves most of the snapshots' figures to the metrics.

    A rank that has restarted has several processes, which `started_at` tells apart.
    """
    incidents, processes = [], []
    for state in sorted(states, key=lambda state: state.snapshot.start_time or 0.0):
        own = {
            "run_id": state.snapshot.labels["run_id"],
            "rank": state.number,
            "host": state.snapshot.labels.get("host"),
            "started_at": timestamp(state.snapshot.start_time or 0.0),
        }
        incidents += [own | public(incident.to_json()) for incident in state.incidents]
        profile = state.profile and public(state.profile.to_json())
        present = {"state": state.state, "seen_at": timestamp(state.seen_at)}
        processes.append(own | present | _standing(state).to_json() | {"profile": profile})
    incidents.sort(key=lambda incident: incident["began_at"])
    sent_at = timestamp(time.time())
    return {"format": FORMAT, "sent_at": sent_at, "incidents": incidents, "processes": processes}


def sent_at(document: Any) -> float | None:
    """What the endpoint's clock showed as it answered."""
    try:
        return unix_time(document["sent_at"])
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        return None


def from_document(document: Any) -> Iterator[RankState]:
    """What is not of the expected form is left out."""

    def key(entry: Mapping[str, Any]) -> tuple[str, int, str]:
        return str(entry["run_id"]), int(entry["rank"]), entry["started_at"]

    with contextlib.suppress(AttributeError, KeyError, OverflowError, TypeError, ValueError):
        incidents = defaultdict(list)
        for entry in document["incidents"]:
            incidents[key(entry)].append(entry)
        for entry in document["processes"]:
            run_id, number, started_at = key(entry)
            labels = {"run_id": run_id, "rank": str(number), "host": str(entry["host"])}
            own = _Standing.from_json(entry) or _Standing()
            info = {"world_size": own.world_size, "device": own.device}
            snapshot = Snapshot(
                labels,
                {name: str(value) for name, value in info.items() if value is not None},
                state=str(entry["state"]),
                start_time=unix_time(started_at),
                global_step=own.global_step,
                target_steps=own.target_steps,
                last_step_time=unix_time(own.last_step_at) if own.last_step_at else None,
                step_seconds=own.step_seconds,
            )
            yield RankState(
                snapshot,
                latest_versions(incidents[run_id, number, started_at]),
                Profile.from_json(entry["profile"]),
                unix_time(entry["seen_at"]),
                own.pid,
                Lacks.COUNTERS,
            )
