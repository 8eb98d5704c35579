"""A rank's files in the runtime directory: its snapshot, and the lock that shows it is alive."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import math
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from otel_train.core.catalogue import METRICS
from otel_train.core.incidents import Incident
from otel_train.core.outcomes import state_after
from otel_train.core.rank_state import RankState
from otel_train.core.records import PHASES, Snapshot
from otel_train.export import at_exit, incident_files
from otel_train.export.directory import (
    DAMAGED,
    ENDED_SECONDS,
    close_in_child,
    is_same_file,
    open_private,
    read_json,
    write_json,
)

FORMAT = 1
# What a rank writes to its lock file as SIGTERM ends it. An exit status there is a single byte.
SIGTERM_MARK = b"SIGTERM"
_LABEL_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)

# lockf, because a forked child would keep a dead rank's flock alive. The price is that a process
# cannot probe its own lock, and drops it by closing any descriptor of the file.
_own_locks: set[Path] = set()
# When any reader in this process last saw each rank alive. A silent rank has written nothing since.
_last_alive: dict[Path, float] = {}


class RankFile:
    """The rank's own side of its files."""

    def __init__(self, directory: Path) -> None:
        self.name = f"rank-{os.getpid()}-{os.urandom(4).hex()}"
        self.path = directory / f"{self.name}.json"
        self.lock_path = self.path.with_suffix(".lock")
        # The rank's last words go into this file: its exit status, or SIGTERM's mark.
        self.lock: int | None = None
        self.locks_taken = 0
        # Its last state is shown as `running` for as long as the exit status may yet come.
        self.awaits_status = False
        self.abort_after: float | None = None
        self.keep_days = 0.0  # in the node's record, once the rank has ended
        self.take_lock()

    def holds_lock(self) -> bool:
        """False once its file, or the directory, has been deleted."""
        return self.lock is not None and is_same_file(self.lock, self.lock_path)

    def take_lock(self) -> None:
        descriptor = open_private(self.lock_path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
        if self.lock is None:
            self.lock = descriptor
            close_in_child.add(self.release)
        else:
            os.dup2(descriptor, self.lock, inheritable=False)
            os.close(descriptor)
        fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _own_locks.add(self.lock_path)
        self.locks_taken += 1

    def write(self, snapshot: Snapshot) -> None:
        document = {
            "format": FORMAT,
            "written": time.monotonic(),
            "snapshot": snapshot_to_json(snapshot),
            "awaits_status": self.awaits_status,
            "abort_after": self.abort_after,
            "keep_days": self.keep_days,
        }
        write_json(self.path, document)

    def write_exit_status(self, status: int) -> None:
        if self.lock is not None:
            os.write(self.lock, bytes([status]))

    def write_status_at_exit(self) -> None:
        """Closing the file then also drops the lock, if the rank still holds it."""
        if at_exit.IS_AVAILABLE:
            at_exit.write_status_to(open_private(self.lock_path))

    def delete(self) -> None:
        delete_files(self.path)

    def release(self) -> None:
        close_in_child.discard(self.release)
        _own_locks.discard(self.lock_path)
        if self.lock is not None:
            descriptor, self.lock = self.lock, None
            os.close(descriptor)


def delete_files(path: Path) -> None:
    """A snapshot, and the files beside it."""
    _last_alive.pop(path, None)
    for suffix in (".json", ".lock", *incident_files.SUFFIXES):
        path.with_suffix(suffix).unlink(missing_ok=True)


def is_alive(lock_path: Path) -> bool:
    if lock_path in _own_locks:
        return True
    try:
        descriptor = open_private(lock_path, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    finally:
        os.close(descriptor)
    return False


def write_exit_status(lock_path: Path, status: int) -> None:
    """For another process's rank, which is about to exit and cannot write it."""
    with open(open_private(lock_path, os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(bytes([status]))


def live_ranks(directory: Path) -> set[str]:
    return {path.stem for path in directory.glob("rank-*.lock") if is_alive(path)}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class RankProcess(RankState):
    """All that the directory holds of one process. Its incidents have their private evidence."""

    stem: str  # of its files' names
    contact: incident_files.Contact
    last_phase: str | None  # which the snapshot of a dead rank no longer has
    exit_status: int | None
    abort_after: float | None
    keep_days: float
    is_past: bool  # it ended too long ago for the endpoint to show it


class _Reading(NamedTuple):
    """A snapshot as the lock and the endpoint's own notes have corrected it."""

    snapshot: Snapshot
    observed: list[Incident]
    last_phase: str | None
    exit_status: int | None
    abort_after: float | None
    keep_days: float
    is_past: bool


class RankReader:
    """Reads a directory's ranks, and leaves out those that ended long enough ago.

    It deletes their files, unless they are due for the node's record, which then does that.
    """

    def __init__(self, directory: Path, *, with_past: bool = False) -> None:
        """`with_past` gives those ranks too, and deletes nothing."""
        self._directory = directory
        self._with_past = with_past
        self._damaged: set[Path] = set()

    def read(self) -> list[Snapshot]:
        """One snapshot for each run and rank: a restarted rank replaces its old self."""
        newest: dict[tuple[str, str], Snapshot] = {}
        readings = filter(None, map(self._read, self._directory.glob("rank-*.json")))
        for snapshot in sorted((reading.snapshot for reading in readings), key=_precedence):
            if "rank" in snapshot.labels:
                newest[snapshot.labels["run_id"], snapshot.labels["rank"]] = snapshot
        return list(newest.values())

    def processes(self) -> list[RankProcess]:
        """Those whose rank is known, a restarted rank's old self among them."""
        found = (self.process(path.stem) for path in self._directory.glob("rank-*.json"))
        return [process for process in found if process and "rank" in process.snapshot.labels]

    def process(self, name: str) -> RankProcess | None:
        path = self._directory / f"{name}.json"
        if (reading := self._read(path)) is None:
            return None
        contact, own, profile = incident_files.read_incidents(path)
        incidents = sorted([*own, *reading.observed], key=lambda incident: incident.began_at)
        snapshot = reading.snapshot
        since_end = 0.0 if snapshot.state == "running" else snapshot.age_seconds or 0.0
        return RankProcess(
            snapshot,
            incidents,
            profile,
            seen_at=time.time() - since_end,
            pid=contact.pid,
            stem=name,
            contact=contact,
            last_phase=reading.last_phase,
            exit_status=reading.exit_status,
            abort_after=reading.abort_after,
            keep_days=reading.keep_days,
            is_past=reading.is_past,
        )

    def _read(self, path: Path) -> _Reading | None:
        lock_path = path.with_suffix(".lock")
        # The lock first: a rank writes its last snapshot before it lets go.
        alive = is_alive(lock_path)
        if (parsed := _parse(document := read_json(path))) is None:
            self._note_damage(path)
            return None
        snapshot, written = parsed
        now, phase, status = time.monotonic(), snapshot.phase, None
        words = b"" if alive else _last_words(lock_path)
        if document.get("awaits_status") and (alive or words):
            snapshot = dataclasses.replace(snapshot, state="running")
        keep_days = days if _is_number(days := document.get("keep_days")) else 0.0
        is_past = not (alive or 0 <= now - _last_alive.get(path, written) < ENDED_SECONDS)
        if is_past and not self._with_past:
            if keep_days <= 0:
                with contextlib.suppress(OSError):
                    delete_files(path)
            return None
        if alive:
            _last_alive[path] = now
        elif len(words.removesuffix(SIGTERM_MARK)) == 1:
            snapshot = _after_exit(snapshot, status := words[0])
        elif snapshot.state == "running":
            state = "stopped" if words else "lost"
            if incident_files.read_last_error(path) is not None:
                state = "failed"
            snapshot = dataclasses.replace(snapshot, state=state, phase=None)
        observed = incident_files.read_observed(path)
        abort_after = seconds if _is_number(seconds := document.get("abort_after")) else None
        # The launcher stops the other ranks once one has aborted.
        figures = _incident_figures(snapshot, observed, keeps_stall=abort_after is not None)
        snapshot = dataclasses.replace(snapshot, age_seconds=max(now - written, 0.0), **figures)
        return _Reading(snapshot, observed, phase, status, abort_after, keep_days, is_past)

    def _note_damage(self, path: Path) -> None:
        """The endpoint has no stderr, so it leaves this for the ranks to say."""
        if path not in self._damaged and os.path.lexists(path):
            self._damaged.add(path)
            with contextlib.suppress(OSError):
                write_json(self._directory / DAMAGED, path.name)


def _after_exit(snapshot: Snapshot, status: int) -> Snapshot:
    """The status settles whether the rank finished. The rank knows best why it did not."""
    if status and snapshot.state not in ("running", "finished"):
        return snapshot
    state = state_after(SystemExit(status))
    return dataclasses.replace(snapshot, state=state, phase=None, incident=None)


def _incident_figures(
    snapshot: Snapshot, observed: list[Incident], keeps_stall: bool
) -> dict[str, Any]:
    """The rank's own, with what it could not know."""
    counts, current = dict(snapshot.incidents), snapshot.incident
    for incident in observed:
        counts[incident.kind] = counts.get(incident.kind, 0) + 1
        if incident.is_fatal or incident.is_open_stall:
            current = incident.labels
    if snapshot.state in ("failed", "lost"):
        # The endpoint records its crash in a moment.
        current = {"role": "cause", **(current or {})}
        current["kind"] = "oom" if current.get("kind") == "oom" else "crash"
        # A watchdog or a launcher ends a rank that has long waited for another.
        if snapshot.state == "lost" and (snapshot.incident or {}).get("role") == "effect":
            current["role"] = "effect"
    elif snapshot.state == "finished" or (snapshot.state == "stopped" and not keeps_stall):
        current = None
    return {"incidents": counts, "incident": current}


def _precedence(snapshot: Snapshot) -> tuple[bool, float]:
    return snapshot.state == "running", snapshot.start_time or 0.0


def _last_words(lock_path: Path) -> bytes:
    """A dead rank's: one byte for its exit status, or text if SIGTERM ended it, or both."""
    try:
        with open(open_private(lock_path, os.O_RDONLY), "rb") as file:
            return file.read(64) or b""
    except OSError:
        return b""


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e308 and math.isfinite(value)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and (value.isascii() or not re.search("[\ud800-\udfff]", value))


def _are_labels(value: Any) -> bool:
    return isinstance(value, dict) and all(
        _LABEL_NAME.fullmatch(name) and _is_text(text) for name, text in value.items()
    )


def _parse(document: Any) -> tuple[Snapshot, float] | None:
    """None for a file that is damaged or of another format: it must not hide other ranks."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        return None
    snapshot = snapshot_from_json(document.get("snapshot"))
    if snapshot is None or not _is_number(document.get("written")):
        return None
    return snapshot, document["written"]


def snapshot_to_json(snapshot: Snapshot) -> dict[str, Any]:
    return {name: value for name, value in vars(snapshot).items() if value is not None}


def snapshot_from_json(fields: Any) -> Snapshot | None:
    """None if it is damaged. The node's record holds this form too, so it must stay readable."""
    if not isinstance(fields, dict):
        return None
    if not _are_labels(labels := fields.get("labels")) or "run_id" not in fields["labels"]:
        return None
    values: dict[str, Any] = {
        "labels": labels,
        "layout_settled": bool(fields.get("layout_settled")),
        "published_time": at if _is_number(at := fields.get("published_time")) else None,
    }
    for metric in METRICS:
        if (value := fields.get(metric.field)) is None:
            continue
        if metric.field == "phase" and isinstance(value, str) and value not in PHASES:
            continue  # of a later release, which a sidecar may serve
        if metric.is_info:
            valid = _are_labels(value)
        elif metric.choices:
            valid = value in metric.choices
        elif metric.by:
            valid = isinstance(value, dict) and all(
                _is_text(key) and _is_number(part) for key, part in value.items()
            )
        else:
            valid = _is_number(value)
        if not valid:
            return None
        values[metric.field] = value
    return Snapshot(**values)
