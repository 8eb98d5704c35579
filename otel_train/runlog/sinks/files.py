"""Appends rows to a rank's file."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import subprocess
from pathlib import Path

from otel_train.core import messages
from otel_train.runlog.output import Output, OutputContext
from otel_train.runlog.rows import Row

# Readers refuse a file with a line of this many characters.
MAX_LINE = 16 << 20
# What is kept for a disk that is full or gone, in case it comes back.
MAX_UNWRITTEN_BYTES = 8 << 20

_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class LogFile:
    name = "the run log"
    closing_seconds = 1.0
    takes_second_end = True

    def __init__(self, path: Path, source: Path) -> None:
        """`source` is a folder of the repository whose commit is recorded."""
        self.path = path
        self._source = source
        self._opening = b""
        self._has_opened = self._made_file = False
        self._unwritten = bytearray()

    def write(self, rows: list[Row]) -> None:
        if rows[0]["type"] == "run":
            self._opening, rows = _opening_line({**rows[0], **_commit(self._source)}), rows[1:]
        if len(self._unwritten) < MAX_UNWRITTEN_BYTES:
            self._unwritten += _lines(rows)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Opened anew each time: the file may have been moved, and on NFS closing publishes it.
        with open(self.path, "a+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                file.write(b"\n")  # after a torn line
            if not (self._has_opened and size):
                opening, self._made_file = self._opening, not size
                while opening:
                    opening = opening[file.write(opening) :]
                self._has_opened = True
            while self._unwritten:
                count = file.write(self._unwritten)
                # A row that is cut short is written again, whole, once there is room.
                whole = self._unwritten.rfind(b"\n", 0, count) + 1
                del self._unwritten[:whole]
                if whole < count:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path))

    def take_back(self) -> None:
        """Delete the file if it holds this process's rows alone, and then its folder if empty."""
        if self._made_file:
            with contextlib.suppress(OSError):
                self.path.unlink()
                self.path.parent.rmdir()


def _lines(rows: list[Row]) -> bytes:
    return "".join([_encode(row) + "\n" for row in rows]).encode()


def _opening_line(row: Row) -> bytes:
    """A config must not make the line one that readers refuse."""
    if len(line := _lines([row])) < MAX_LINE:
        return line
    messages.warn(f"the config takes {len(line) >> 20} MB, so the run log leaves it out.")
    return _lines([{**row, "config": {}}])


def _commit(folder: Path) -> Row:
    try:
        result = subprocess.run(
            ["git", "-C", folder, "rev-parse", "HEAD"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=0.5,
        )
    except (OSError, subprocess.SubprocessError):
        return {}
    return {} if result.returncode else {"git_commit": result.stdout.strip()}


def _open(run: OutputContext) -> LogFile:
    return LogFile(run.folder / f"rank-{run.rank}.jsonl", run.source)


OUTPUT = Output(lambda settings: settings.log_dir, _open, on_every_rank=True)
