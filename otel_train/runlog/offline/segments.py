"""Cuts a file into segments: a `run` row, and the lines up to the next one."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path

from otel_train.runlog.offline.parser import PADDING, Listener, LogError, lines, parse
from otel_train.runlog.rows import Row

_RUN_ROW = re.compile(r'\{"type": ?"run"')
_MAX_LINES_BEFORE = 100
_STEP_START = '{"type":"step"'
_LAYERS_START = re.compile(r'\{"type": ?"layers"')
_KEPT_TYPE = re.compile(r'"type": ?"(info|sample|end|incident)"')
_INCIDENT_ID = re.compile(r'"id": ?"([^"]+)"')
_MAX_INCIDENTS = 1000


@dataclass(eq=False)
class Segment:
    """Where its rows are, and enough of them to tell how it fits among the others."""

    path: Path
    line: int  # of its `run` row, from 1
    opening: Row
    last_row: Row
    # The one before it in the file has no `end` row, so its process may have been writing still.
    follows_open_segment: bool = False
    length: int = 0  # in lines, after the `run` row
    # A last line with no line end, to which `cat` has joined the next segment's `run` row.
    remainder: str = ""
    first_step: Row | None = None
    last_step: Row | None = None
    # So that `why` need not read the file again: the lines of each incident, of the last steps
    # and layers, of the last `info`, `sample` and `end` row, and of the last that has a `profile`.
    kept: dict[str, Collection[str]] = field(default_factory=dict)
    # The numbers of the lines that do not even end as a row does.
    cut_lines: list[int] = field(default_factory=list)

    def kept_rows(self, kind: str) -> list[Row]:
        rows = (parse(line, self.path) for line in self.kept.get(kind, ()))
        return [row for row in rows if row and kind in (row["type"], "profile")]


@dataclass
class _Scan:
    """Parses only the first and last lines of a segment, which keeps this pass short."""

    segment: Segment
    last_steps: deque[str] = field(default_factory=lambda: deque(maxlen=32))
    last_lines: deque[str] = field(default_factory=lambda: deque(maxlen=8))
    last_layers: deque[str] = field(default_factory=lambda: deque(maxlen=4))
    incidents: dict[str, str] = field(default_factory=dict)  # the latest version of each

    def add(self, line: str) -> None:
        is_step = line.startswith(_STEP_START)
        if not is_step and _LAYERS_START.match(line):
            self.last_layers.append(line)
        elif not is_step and (match := _KEPT_TYPE.search(line)):
            if match[1] == "incident":  # which the endpoint may add after the `end` row
                key = own[1] if (own := _INCIDENT_ID.search(line)) else line
                self.incidents[key] = line
                if len(self.incidents) > _MAX_INCIDENTS:
                    del self.incidents[next(islice(self.incidents, _MAX_INCIDENTS // 2, None))]
                return
            if match[1] == "info":
                parse(line, self.segment.path)  # so that a damaged one is refused at once
            self.segment.kept[match[1]] = [line]
            if '"profile"' in line and match[1] != "info":
                self.segment.kept["profile"] = [line]
        self.last_lines.append(line)
        if '"step"' in line:
            self.last_steps.append(line)
            if self.segment.first_step is None:
                self.segment.first_step = self._last([line], "step")

    def finish(self, length: int, remainder: str = "") -> Segment:
        segment = self.segment
        self.add(remainder)
        segment.length, segment.remainder = length, remainder
        segment.kept |= {"incident": self.incidents.values(), "step": self.last_steps}
        segment.kept["layers"] = self.last_layers
        # A kill tears a process's last line, and the endpoint may then add its rows.
        segment.cut_lines = [n for n in segment.cut_lines if n < segment.line + length - 2]
        segment.last_step = self._last(self.last_steps, "step") or segment.first_step
        segment.last_row = self._last(self.last_lines) or segment.last_step or segment.opening
        return segment

    def _last(self, texts: Iterable[str], kind: str | None = None) -> Row | None:
        rows = (parse(text, self.segment.path) for text in reversed(list(texts)))
        return next((row for row in rows if row and kind in (None, row["type"])), None)


def _opening_in(line: str, path: Path) -> tuple[str, Row] | None:
    """What comes before the line's `run` row, and that row."""
    if (row := parse(line, path)) is not None:
        return ("", row) if row["type"] == "run" else None
    for match in islice(_RUN_ROW.finditer(line, 1), 8):
        if (row := parse(line[match.start() :], path)) is not None:
            return line[: match.start()], row
    return None


def segments_of(path: Path, listener: Listener) -> list[Segment]:
    """There are none in a file that is empty, or whose only line a kill has torn."""
    found: list[Segment] = []
    scan: _Scan | None = None
    strays: list[int] = []
    number = 0
    for number, line in enumerate(lines(path, listener), 1):
        if '"run"' in line and (opening := _opening_in(line, path)) is not None:
            remainder, row = opening
            if scan is not None:
                found.append(scan.finish(number - scan.segment.line - 1, remainder))
            is_open = bool(found) and found[-1].last_row["type"] != "end"
            scan = _Scan(Segment(path, number, row, row, is_open))
        elif scan is not None:
            # Nearly every line is a whole step, and this loop is all that `why` waits for.
            if line.startswith(_STEP_START) and line.endswith("}\n") and scan.segment.first_step:
                scan.last_lines.append(line)
                scan.last_steps.append(line)
                continue
            scan.add(line)
            if not line.endswith("}\n") and line.strip(PADDING) and parse(line, path) is None:
                scan.segment.cut_lines.append(number)
        elif parse(line, path) is not None:
            raise LogError(f"{path} is no run log: line {number} comes before any `run` row")
        elif text := line.strip(PADDING):
            if not '{"type":"run"'.startswith(text[:13]):
                strays.append(number)
            if len(strays) > _MAX_LINES_BEFORE:
                break
    if scan is None and strays:
        raise LogError(
            f"{path} is no run log: it does not begin with a `run` row, in JSON on one line"
        )
    name_bad_lines(path, strays, listener)
    return found if scan is None else [*found, scan.finish(number - scan.segment.line)]


def name_bad_lines(path: Path, numbers: list[int], listener: Listener) -> None:
    if numbers:
        more = f" and {len(numbers) - 1} more" if len(numbers) > 1 else ""
        listener.warn(f"{path}: line {numbers[0]}{more} cannot be read as a row, and is left out.")


class SegmentReader:
    """Keeps its place in a file, so that one of many segments is not read anew for each."""

    def __init__(self, listener: Listener) -> None:
        """The listener is advanced by lines."""
        self.listener = listener
        self._path: Path | None = None
        self._lines: Iterator[tuple[int, str]] = iter(())
        self._number = 0

    def rows(self, segment: Segment) -> Iterator[Row]:
        """Those after its `run` row."""
        path = segment.path
        if path != self._path or self._number > segment.line:
            self._path, self._number = path, 0
            self._lines = enumerate(lines(path, Listener()), 1)
        skipped, end = segment.line - self._number, segment.line + segment.length
        own = islice(self._lines, skipped, skipped + segment.length)
        self._path = None  # the place is known again once they are all read
        bad: list[int] = []
        is_torn = False
        for number, line in chain(own, [(end + 1, segment.remainder)]):
            if number % 2048 == 0:
                self.listener.advance(2048)
            if (row := parse(line, path)) is not None:
                is_torn &= row["type"] in ("incident", "end")  # which the endpoint may add
                yield row
            elif text := line.strip(PADDING):
                bad.append(number)
                is_torn = text.startswith("{")
        self._path, self._number = path, end
        # A kill tears a process's last line, and nothing is wrong with the file.
        name_bad_lines(path, bad[:-1] if is_torn else bad, self.listener)
