"""What one process wrote, however often it was copied or split, and the order of a rank's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice

from otel_train.core import formats
from otel_train.runlog.offline.parser import Listener, count, lines, number, parse
from otel_train.runlog.offline.segments import Segment, SegmentReader
from otel_train.runlog.rows import Row

# Clocks that differ by less than this are taken to agree.
CLOCK_TOLERANCE_SECONDS = 5.0
_JUMP_SECONDS = 60.0


class Process:
    """It has several segments if its file was copied, or was moved away while it ran."""

    def __init__(self, segment: Segment, rank: int) -> None:
        self.segments = [segment]
        self.opening = opening = segment.opening
        self.rank = rank
        self.world_size = count(opening.get("info", {}).get("world_size")) or 1
        self.restarts = count(opening.get("restarts"))
        # What to add to its times, so that they agree with the other processes'.
        self.clock_offset = 0.0

    def wrote(self, segment: Segment) -> bool:
        ours, theirs = self.first_step, segment.first_step
        if ours and theirs and ours["global_step"] == theirs["global_step"] and ours != theirs:
            return False
        return segment.opening == self.opening

    def add(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.segments.sort(key=lambda s: ((s.first_step or s.last_row)["at"], s.last_row["at"]))

    @property
    def first_step(self) -> Row | None:
        return next((s.first_step for s in self.segments if s.first_step), None)

    @property
    def last_step(self) -> Row | None:
        steps = (segment.last_step for segment in self.segments if segment.last_step)
        return max(steps, key=lambda row: (row["at"], row["global_step"]), default=None)

    @property
    def last_row(self) -> Row:
        rows = (segment.last_row for segment in self.segments)
        return max(rows, key=lambda row: (row["type"] == "end", row["at"]))

    def kept_rows(self, kind: str) -> list[Row]:
        """Those that the scan has kept, oldest first. Their times are as they were written."""
        return [row for segment in self.segments for row in segment.kept_rows(kind)]

    def rows_of(self, kind: str) -> Iterator[Row]:
        """All of one type, for which the files are read again. A copied row comes twice."""
        for segment in self.segments:
            own = islice(
                lines(segment.path, Listener()), segment.line, segment.line + segment.length
            )
            rows = (parse(line, segment.path) for line in own if f'"{kind}"' in line)
            yield from (row for row in rows if row and row["type"] == kind)

    def rows(self, reader: SegmentReader, note: Callable[[str], object]) -> Iterator[Row]:
        """Each row once, from the `run` row on, with `at` set right."""
        offset = self.clock_offset
        yield {**self.opening, "at": self.opening["at"] + offset}
        may_be_mixed = any(segment.follows_open_segment for segment in self.segments)
        previous: Row | None = None
        is_mixed = has_ended = False
        jump = 0.0
        rows = self._distinct(reader)
        if _counted_trainers_apart(self.opening) and not may_be_mixed:
            rows = _counted_on(rows)
        for row in rows:
            row["at"] += offset
            if row["type"] == "step":
                if previous is not None:
                    is_mixed |= may_be_mixed and row["global_step"] <= previous["global_step"]
                    jump = jump or _jump(previous, row)
                is_mixed |= has_ended
                previous = row
            elif row["type"] == "end":
                has_ended = True
            yield row
        for earlier, later in self._gaps():
            note(
                f"Rank {self.rank}'s log lacks the steps between {earlier:,} and {later:,}. "
                "A file that was moved away during the run may be missing."
            )
        if is_mixed:
            note(
                f"The rows of several processes are mixed in {self.segments[0].path}, and cannot "
                "be told apart. Give each trial its own run_id, and join files whole."
            )
        elif jump:
            note(
                f"Rank {self.rank}'s clock jumped {formats.duration(abs(jump))} "
                f"{'forward' if jump > 0 else 'back'} while it ran. Its times follow the jump."
            )

    def _gaps(self) -> Iterator[tuple[int, int]]:
        reached: int | None = None
        for segment in self.segments:
            if segment.first_step and segment.last_step:
                first, last = segment.first_step["global_step"], segment.last_step["global_step"]
                if reached is not None and first > reached + 1:
                    yield reached, first
                reached = max(reached or last, last)

    def _distinct(self, reader: SegmentReader) -> Iterator[Row]:
        if len(self.segments) == 1:
            yield from reader.rows(self.segments[0])
            return
        seen: set[int] = set()
        for segment in self.segments:
            earlier = seen.copy()
            for row in reader.rows(segment):
                values = repr(sorted(row.get("values", {}).items()))
                groups = tuple(sorted(row.get("learning_rates", ())))
                key = hash(f"{row['type']} {row['at']} {row.get('global_step')} {values} {groups}")
                seen.add(key)
                if key not in earlier:
                    yield row


def _counted_trainers_apart(opening: Row) -> bool:
    """Releases before 0.3 gave each trainer's first step the number 1."""
    versions = opening.get("versions")
    version = versions.get("otel_train") if isinstance(versions, dict) else None
    return str(version).startswith(("0.1.", "0.2."))


def _counted_on(rows: Iterator[Row]) -> Iterator[Row]:
    """With each later trainer's steps numbered on from the last, so that none replaces another."""
    base = last = 0
    for row in rows:
        if (step := count(row.get("global_step"))) is not None:
            if row["type"] == "step":
                base = last if step == 1 else base
                last = base + step
            row["global_step"] = base + step
        yield row


def _jump(previous: Row, step: Row) -> float:
    """By how much the wall clock has moved against the durations, which do not follow it."""
    passed: float = step["at"] - previous["at"]
    if -CLOCK_TOLERANCE_SECONDS < passed < _JUMP_SECONDS:
        return 0.0
    timed = sum(number(seconds) or 0 for seconds in step.get("phase_seconds", {}).values())
    is_next = bool(timed) and step["global_step"] == previous["global_step"] + 1
    return passed - timed if passed < 0 or (is_next and passed - timed > _JUMP_SECONDS) else 0.0


def by_rank(processes: list[Process], note: Callable[[str], object]) -> list[list[Process]]:
    """Each rank's processes, oldest first. They are given in the order of their files."""
    found = defaultdict(list)
    for process in processes:
        found[process.rank].append(process)
    return [_in_order(found[rank], note) for rank in sorted(found)]


def _in_order(processes: list[Process], note: Callable[[str], object]) -> list[Process]:
    ordered: list[Process] = []
    for process in processes:
        place = len(ordered)
        while place and _precedes(process, ordered[place - 1]):
            place -= 1
        if place < len(ordered) and _file_order(process, ordered[place]) < 0:
            note(
                f"The restarts in {process.segments[0].path} seem to have been joined out of "
                "order. They are read in the order of their times and steps."
            )
        ordered.insert(place, process)
    return ordered


def _precedes(one: Process, other: Process) -> bool:
    """Files get joined in any order, clocks are wrong and runs begin anew, so the signs vote."""
    starts = [p.first_step["global_step"] if p.first_step else None for p in (one, other)]
    votes = [
        _file_order(one, other),
        _sign(one.restarts, other.restarts),
        _sign(one.opening["at"], other.opening["at"]),
        _sign(*starts),
    ]
    # In a tie, the first sign that says anything decides.
    return (sum(votes) or next(filter(None, votes), 0)) > 0


def _sign(first: float | None, second: float | None) -> int:
    """1 if they are in rising order, -1 if in falling order, and 0 if that is not known."""
    return 0 if first is None or second is None else (first < second) - (first > second)


def _file_order(one: Process, other: Process) -> int:
    pairs = [(ours, theirs) for ours in one.segments for theirs in other.segments]
    for ours, theirs in pairs:
        if ours.path == theirs.path:
            return _sign(ours.line, theirs.line)
    # A resumed run begins a new file beside the one that was compressed or rotated.
    for ours, theirs in pairs:
        if str(ours.path).startswith(f"{theirs.path}."):
            return 1
        if str(theirs.path).startswith(f"{ours.path}."):
            return -1
    return 0
