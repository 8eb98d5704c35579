"""The node's record: the last state, incidents and profile of each rank that has ended.

A rank does nothing for it as it ends, so it makes no difference how the rank ended. Its files stay
where they are until the endpoint has stopped showing it. That endpoint then turns them into one
file of the record. If the endpoint was killed too, the next one does, or `otel-train why`.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from otel_train.core.incidents import latest_versions
from otel_train.core.profile import Profile
from otel_train.core.rank_state import RankState
from otel_train.core.settings import DEFAULT_KEEP_DAYS
from otel_train.core.timestamps import timestamp, unix_time
from otel_train.export import claims, lease, rank_files
from otel_train.export import directory as files
from otel_train.export.rank_files import RankProcess, RankReader
from otel_train.export.watchdog import crash_of

FORMAT = 1
FOLDER = "ended"
MAX_RUNS = 50
MAX_BYTES = 100_000_000
# A pod's runtime directory may be a few MB of memory, which the running ranks need.
_MAX_SHARE_OF_DISK = 0.1
# An account tells of the latest start, and of the three before it.
_STARTS_KEPT = 4
_MAX_FILE_BYTES = 4 * files.MAX_FILE_BYTES
_DAY = 86_400.0
_LONGEST_DAYS = 36_500.0
# With the time of modification, which is when the rank ended, the name holds all that the bounds
# depend on. So they also hold for a file that is damaged or of a later format.
_NAME = re.compile(r"(?P<run>\w+)-(?P<rank>\d+)-(?P<seconds>\d+)s-rank-[\w-]+\.json", re.ASCII)


class _Entry(NamedTuple):
    """One file of the record, as its name and its status describe it."""

    path: Path
    run: str  # a digest of the id
    rank: str
    ended_at: float
    expires_at: float
    size: int


class NodeRecord:
    """One user's. Several processes may use it at once, since each file is written whole."""

    def __init__(self, root: Path, on_problem: Callable[[str], object] = lambda _: None) -> None:
        """`root` is the user's runtime directory. `on_problem` is given sentences."""
        self._root = root
        self.folder = root / FOLDER
        self._on_problem = on_problem

    # Keeping it.

    def tidy(self) -> None:
        """Take in the ranks that were left without an endpoint, and apply the bounds."""
        for directory in self._job_directories():
            if _rank_files(directory) and not lease.has_holder(directory):
                self.take_in(directory)
            claims.delete_old(directory)
        self._prune()

    def take_in(self, directory: Path) -> None:
        """Move those of the directory's ranks here that its endpoint no longer shows."""
        reader, has_grown = RankReader(directory, with_past=True), False
        for path in _rank_files(directory):
            if rank_files.is_alive(path.with_suffix(".lock")):
                continue
            try:
                if (process := reader.process(path.stem)) is None:
                    if time.time() - path.lstat().st_mtime > DEFAULT_KEEP_DAYS * _DAY:
                        rank_files.delete_files(path)
                elif process.is_past:
                    if _is_wanted(process, state := _last_state(directory, process)):
                        self._write(state, process)
                        has_grown = True
                    rank_files.delete_files(path)
            except FileNotFoundError:  # another process has been quicker
                continue
            except (OverflowError, ValueError):
                self._tell_of_damage(path)
            except OSError as error:
                self._on_problem(
                    f"A run cannot be moved to {self.folder} ({error.strerror or error}), so its "
                    f"files stay in {directory}."
                )
        if has_grown:
            self._prune()

    def _write(self, state: RankState, process: RankProcess) -> None:
        files.prepare(self.folder)
        seconds = round(min(process.keep_days, _LONGEST_DAYS) * _DAY)
        path = (
            self.folder / f"{_digest(state.run_id)}-{state.number}-{seconds}s-{process.stem}.json"
        )
        document = {
            "format": FORMAT,
            "ended_at": timestamp(state.seen_at),
            "pid": state.pid,
            "snapshot": rank_files.snapshot_to_json(state.snapshot),
            "incidents": [incident.to_json() for incident in state.incidents],
            "profile": state.profile and state.profile.to_json(),
        }
        # Another process may have moved the rank, and deleted some of its files as we read them.
        if not os.path.lexists(path):
            files.write_json(path, document)
            os.utime(path, (time.time(), state.seen_at), follow_symlinks=False)

    def _prune(self) -> None:
        """The oldest runs go whole, so that none is left with only some of its ranks."""
        with contextlib.suppress(OSError):
            runs, now = self._runs(), time.time()
            disk = os.statvfs(self.folder)
            room = min(MAX_BYTES, _MAX_SHARE_OF_DISK * disk.f_blocks * disk.f_frsize or MAX_BYTES)
            count = 0
            for entries in runs.values():
                kept = _latest_starts([entry for entry in entries if entry.expires_at > now])
                size = sum(entry.size for entry in kept)
                if count < MAX_RUNS and size <= room:
                    count, room = count + bool(kept), room - size
                else:
                    kept = []
                for entry in set(entries) - set(kept):
                    entry.path.unlink(missing_ok=True)
            for draft in self.folder.glob("*.draft") if self._is_own else ():
                if now - draft.lstat().st_mtime > files.ENDED_SECONDS:  # its writer was killed
                    draft.unlink()

    # Reading it.

    def unmoved(self) -> list[RankState]:
        """The ranks that are still in their jobs' directories, whether they are running or not."""
        states: list[RankState] = []
        for directory in self._job_directories():
            reader = RankReader(directory, with_past=True)
            for path in _rank_files(directory):
                if (process := reader.process(path.stem)) is None:
                    self._tell_of_damage(path)
                elif process.state == "running":
                    states += [process] if _has_rank(process) else []
                elif _is_wanted(process, state := _last_state(directory, process)):
                    states.append(state)
        return states

    def states_of(self, run_id: str) -> list[RankState]:
        entries = self._runs().get(_digest(run_id), ())
        return [state for entry in entries if (state := self._read(entry.path))]

    def last_ranks(self) -> Iterator[RankState]:
        """The rank of each run that ended last, the newest first. Files are read on demand."""
        for entries in self._runs().values():
            states = (self._read(entry.path) for entry in entries)
            if (state := next(filter(None, states), None)) is not None:
                yield state

    def _read(self, path: Path) -> RankState | None:
        document = files.read_json(path, _MAX_FILE_BYTES)
        version = document.get("format") if isinstance(document, dict) else None
        if isinstance(version, int) and version > FORMAT:
            self._on_problem(
                f"{path} is in format {version}, and this otel-train reads format {FORMAT}. "
                "Upgrade otel-train to read it."
            )
            return None
        state = _state_from(document) if version == FORMAT else None
        if state is None:
            self._tell_of_damage(path)
        return state

    def _tell_of_damage(self, path: Path) -> None:
        if os.path.lexists(path):
            self._on_problem(f"{path} is damaged, and is left out.")

    @property
    def _is_own(self) -> bool:
        return files.is_own(self._root) and files.is_own(self.folder)

    def check_owner(self) -> None:
        """Tell of a directory that is not read because another user may have filled it."""
        for path in (self._root, self.folder):
            if os.path.lexists(path) and not files.is_own(path):
                self._on_problem(f"{path} is not read, since it is no private directory of yours.")
                return

    def _job_directories(self) -> list[Path]:
        with contextlib.suppress(OSError):
            if files.is_own(self._root):
                paths = self._root.iterdir()
                return [path for path in paths if path != self.folder and files.is_own(path)]
        return []

    def _runs(self) -> dict[str, list[_Entry]]:
        """The files of each run. Both the runs and their files come newest first."""
        entries, runs = [], dict[str, list[_Entry]]()
        for path in self.folder.glob("*.json") if self._is_own else ():
            if name := _NAME.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    status = path.lstat()
                    at, size = status.st_mtime, status.st_size
                    expires_at = at + int(name["seconds"])
                    entries.append(_Entry(path, name["run"], name["rank"], at, expires_at, size))
        for entry in sorted(entries, key=lambda entry: -entry.ended_at):
            runs.setdefault(entry.run, []).append(entry)
        return runs


def _rank_files(directory: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        return list(directory.glob("rank-*.json"))
    return []


def _digest(run_id: str) -> str:
    return files.digest(run_id, length=16)


def _is_wanted(process: RankProcess, state: RankState) -> bool:
    is_due = time.time() - state.seen_at < process.keep_days * _DAY
    return is_due and process.keep_days > 0 and _has_rank(state)


def _has_rank(state: RankState) -> bool:
    return bool(re.fullmatch(r"\d{1,9}", state.snapshot.labels.get("rank", ""), re.ASCII))


def _latest_starts(entries: list[_Entry]) -> list[_Entry]:
    """A job that restarts in a loop must not push all other runs out."""
    kept, starts = [], Counter[str]()
    for entry in entries:
        starts[entry.rank] += 1
        if starts[entry.rank] <= _STARTS_KEPT:
            kept.append(entry)
    return kept


def _last_state(directory: Path, process: RankProcess) -> RankState:
    """With the crash that the endpoint records, if the endpoint has not lived to do so."""
    incidents = list(process.incidents)
    # `seen_at` comes from the monotonic clock, which starts anew with the machine.
    heard_at = process.snapshot.published_time or process.seen_at
    # The endpoint may have seen it stall or die long after its own last word.
    ended_at = max([heard_at, *(incident.began_at for incident in incidents)])
    if process.has_failed and not any(incident.is_fatal for incident in incidents):
        incidents.append(replace(crash_of(directory, process, ended_at), pid=process.pid))
    snapshot = replace(process.snapshot, age_seconds=None)
    return RankState(snapshot, incidents, process.profile, ended_at, process.pid)


def _state_from(document: dict[str, Any]) -> RankState | None:
    """None if any part is damaged, since a run with an incident missing may look healthy."""
    with contextlib.suppress(AttributeError, KeyError, OverflowError, TypeError, ValueError):
        snapshot = rank_files.snapshot_from_json(document["snapshot"])
        incidents, rows = latest_versions(document["incidents"]), document["incidents"]
        profile, pid = Profile.from_json(document["profile"]), document["pid"]
        is_whole = isinstance(rows, list) and len(incidents) == len(rows)
        is_whole &= (profile is None) == (document["profile"] is None)
        if snapshot is not None and snapshot.state != "running" and is_whole:
            ended_at = unix_time(document["ended_at"])
            state = RankState(snapshot, incidents, profile, ended_at, pid and int(pid))
            return state if _has_rank(state) else None
    return None
