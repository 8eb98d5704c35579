"""A rank's files in the runtime directory: its snapshot, and the lock that shows it is alive."""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from otel_train.catalogue import METRICS
from otel_train.ending import state_after, write_status_at_exit
from otel_train.export.directory import (
    DAMAGED,
    ENDED_SECONDS,
    close_in_child,
    is_same_file,
    open_private,
    read_json,
    write_json,
)
from otel_train.records import Snapshot

FORMAT = 1
_LABEL_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)

# lockf, because a forked child would keep a dead rank's flock alive. The price is that a process
# cannot probe its own lock, and drops it by closing any descriptor of the file.
_own_locks: set[Path] = set()


class RankFile:
    def __init__(self, directory: Path) -> None:
        self._path = directory / f"rank-{os.getpid()}-{os.urandom(4).hex()}.json"
        self._lock_path = self._path.with_suffix(".lock")
        # The rank's SIGTERM marker writes to this file: a dead rank with text in it was stopped.
        self.lock: int | None = None
        self.take_lock()

    def holds_lock(self) -> bool:
        """False once its file, or the directory, has been deleted."""
        return self.lock is not None and is_same_file(self.lock, self._lock_path)

    def take_lock(self) -> None:
        descriptor = open_private(self._lock_path)
        if self.lock is None:
            self.lock = descriptor
            close_in_child.add(self.release)
        else:
            os.dup2(descriptor, self.lock, inheritable=False)
            os.close(descriptor)
        fcntl.lockf(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _own_locks.add(self._lock_path)

    def write(self, snapshot: Snapshot) -> None:
        known = {name: value for name, value in vars(snapshot).items() if value is not None}
        write_json(self._path, {"format": FORMAT, "written": time.monotonic(), "snapshot": known})

    def note_exit_status(self) -> None:
        """At exit, and once the lock is released: opening its file again would drop it."""
        write_status_at_exit(open_private(self._lock_path))

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)
        self._lock_path.unlink(missing_ok=True)

    def release(self) -> None:
        close_in_child.discard(self.release)
        _own_locks.discard(self._lock_path)
        if self.lock is not None:
            descriptor, self.lock = self.lock, None
            os.close(descriptor)


def _is_alive(lock_path: Path) -> bool:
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


def live_ranks(directory: Path) -> set[str]:
    return {path.stem for path in directory.glob("rank-*.lock") if _is_alive(path)}


class RankReader:
    """Reads a directory's ranks, and clears away those that ended long enough ago."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._last_alive: dict[Path, float] = {}
        self._damaged: set[Path] = set()

    def read(self) -> list[Snapshot]:
        """One snapshot for each run and rank: a restarted rank replaces its old self."""
        newest: dict[tuple[str, str], Snapshot] = {}
        for snapshot in sorted(self._each(), key=_precedence):
            if "rank" in snapshot.labels:
                newest[snapshot.labels["run_id"], snapshot.labels["rank"]] = snapshot
        return list(newest.values())

    def _each(self) -> Iterator[Snapshot]:
        for path in self._directory.glob("rank-*.json"):
            lock_path = path.with_suffix(".lock")
            # The lock first: a rank writes its last snapshot before it lets go.
            alive = _is_alive(lock_path)
            if (parsed := _parse(read_json(path))) is None:
                self._note_damage(path)
                continue
            snapshot, written = parsed
            now = time.monotonic()
            if alive:
                self._last_alive[path] = now
            elif not 0 <= now - self._last_alive.get(path, written) < ENDED_SECONDS:
                self._last_alive.pop(path, None)
                with contextlib.suppress(OSError):
                    path.unlink()
                    lock_path.unlink()
                continue
            elif snapshot.state == "running":
                state = "stopped" if _last_words(lock_path) else "lost"
                snapshot = dataclasses.replace(snapshot, state=state, phase=None)
            elif snapshot.state == "finished" and len(status := _last_words(lock_path)) == 1:
                snapshot = dataclasses.replace(snapshot, state=state_after(SystemExit(status[0])))
            yield dataclasses.replace(snapshot, age_seconds=max(now - written, 0.0))

    def _note_damage(self, path: Path) -> None:
        """The endpoint has no stderr, so it leaves this for the ranks to say."""
        if path not in self._damaged and os.path.lexists(path):
            self._damaged.add(path)
            with contextlib.suppress(OSError):
                write_json(self._directory / DAMAGED, path.name)


def _precedence(snapshot: Snapshot) -> tuple[bool, float]:
    return snapshot.state == "running", snapshot.start_time or 0.0


def _last_words(lock_path: Path) -> bytes:
    """A dead rank's: a traceback if SIGTERM ended it, or one byte for its exit status."""
    try:
        with open(open_private(lock_path, os.O_RDONLY), "rb") as file:
            return file.read(2) or b""
    except OSError:
        return b""


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e308 and math.isfinite(value)


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def _are_labels(value: Any) -> bool:
    return isinstance(value, dict) and all(
        _LABEL_NAME.fullmatch(name) and _is_text(text) for name, text in value.items()
    )


def _parse(document: Any) -> tuple[Snapshot, float] | None:
    """None for a file that is damaged or of another format: it must not hide other ranks."""
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        return None
    fields, written = document.get("snapshot"), document.get("written")
    if not isinstance(fields, dict) or not _is_number(written):
        return None
    if not _are_labels(labels := fields.get("labels")) or "run_id" not in fields["labels"]:
        return None
    values: dict[str, Any] = {
        "labels": labels,
        "layout_settled": bool(fields.get("layout_settled")),
    }
    for metric in METRICS:
        if (value := fields.get(metric.field)) is None:
            continue
        if metric.field == "info":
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
    return Snapshot(**values), document["written"]
