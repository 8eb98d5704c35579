"""The record of a command's starts, from which every rank works out which run it belongs to.

Rank 0 appends to it, and all ranks apply the same rule to the lines ahead of their own start. So
they agree without talking. Each line is a JSON object that holds some fields of one `Start`.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

# This holds the last few hundred starts.
_TAIL_BYTES = 1 << 17


@dataclass
class Start:
    """One start of a command, as its rank 0 saw it."""

    key: str  # which no other start has
    launch_id: str = ""  # the run id that the launch gives by itself
    spare_id: str = ""  # for when an earlier run has that one
    port: str = ""  # the master's, which tells apart jobs that one launch runs at the same time
    host: str = ""
    config: str = ""  # a digest
    # Whether all its ranks can be trusted to see this record. If not, each keeps `launch_id`.
    is_shared: bool = False
    # From its first step on: its run, and the global step that it went on from.
    run_id: str = ""
    from_step: int = 0
    # From its end on, unless it was killed.
    state: str = ""
    last_step: int = -1
    # The host of the job's last rank, if that rank has found this start here.
    seen_from: str = ""


@dataclass
class _Run:
    """The starts that made steps under one run id."""

    starts: list[Start]

    @property
    def latest(self) -> Start:
        return self.starts[-1]

    def may_have_saved(self, step: int) -> bool:
        return any(s.from_step < step and not 0 <= s.last_step < step for s in self.starts)

    def is_of_launch(self, start: Start) -> bool:
        return any(own.launch_id == start.launch_id for own in self.starts)


def run_id_of(start: Start, earlier: Sequence[Start], from_step: int) -> str:
    """The run that a start belongs to if it goes on from that global step."""
    if not start.is_shared:
        return start.launch_id
    by_id: dict[str, _Run] = {}
    for other in (other for other in earlier if other.run_id):
        run = by_id[other.run_id] = by_id.pop(other.run_id, _Run([]))
        run.starts.append(other)
    runs = list(by_id.values())[::-1]  # the one that was started last comes first

    def likeness(run: _Run) -> tuple[bool, bool, bool]:
        has_more_to_do = run.latest.state != "finished" or run.latest.last_step == from_step
        return run.latest.config == start.config, run.is_of_launch(start), has_more_to_do

    if resumed := [run for run in runs if run.may_have_saved(from_step)]:
        return max(resumed, key=likeness).latest.run_id
    own = [run for run in runs if run.is_of_launch(start)]
    alike = next((run for run in own if run.latest.config == start.config), None)
    if alike is not None and alike.latest.state != "finished":
        return alike.latest.run_id  # it was cut short, and starts over
    return start.spare_id if own else start.launch_id


def read(path: Path) -> list[Start]:
    """Oldest first. What is missing or damaged is left out."""
    kinds = {field.name: type(getattr(Start(""), field.name)) for field in fields(Start)}
    found: dict[str, Start] = {}
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _TAIL_BYTES, 0))
        for line in file.read(2 * _TAIL_BYTES).splitlines():
            with contextlib.suppress(AttributeError, KeyError, RecursionError, ValueError):
                values = {k: v for k, v in json.loads(line).items() if type(v) is kinds.get(k)}
                vars(found.setdefault(values["key"], Start(""))).update(values)
    return [start for start in found.values() if start.launch_id]


def append(path: Path, key: str, **values: Any) -> None:
    """Set fields of the start with that key. Raises OSError if the file cannot be written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="ascii") as file:
        with contextlib.suppress(OSError):  # NFS needs it, and Lustre may have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
        # The line break comes first too, in case a full disk has cut the last line short.
        file.write(f"\n{json.dumps({'key': key, **values})}\n")
        file.flush()
        with contextlib.suppress(OSError):  # a child that was forked just now would keep it
            fcntl.flock(file, fcntl.LOCK_UN)


def delete_unused(folder: Path, seconds: float) -> None:
    """Delete the records of the commands that have not been started for that long."""
    for path in folder.iterdir():
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > seconds:
                path.unlink()
