"""Finds which of the ranks' processes ran together, and makes their clocks agree."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

from otel_train.core import formats
from otel_train.runlog.offline.parser import number
from otel_train.runlog.offline.processes import CLOCK_TOLERANCE_SECONDS, Process

# One start of the job: a process of each rank that has a log of it.
Attempt = list[Process]
Note = Callable[[str], object]

# A kill loses the last 2 s of a log, and a live one is that far behind.
LAG_SECONDS = 10.0
_RANKS_NAMED = 8


def in_attempts(ranks: Iterable[list[Process]]) -> list[Attempt]:
    """Oldest first, given each rank's processes in that order."""
    attempts: list[Attempt] = []
    for processes in sorted(ranks, key=len, reverse=True):
        attempts = _aligned(attempts, processes)
    return [sorted(attempt, key=lambda process: process.rank) for attempt in attempts]


def first_step_of(attempt: Attempt) -> int | None:
    firsts = (process.first_step for process in attempt)
    return min((step["global_step"] for step in firsts if step), default=None)


def attempts_of(ranks: Iterable[list[Process]], note: Note) -> list[Attempt]:
    """Like `in_attempts`, and it also sets the processes' clocks right."""
    attempts = in_attempts(ranks)
    for attempt in attempts:
        _agree_on_time(attempt, note)
        _note_gaps(attempt, "" if attempt is attempts[-1] else " before a restart", note)
    for earlier, later in pairwise(attempts):
        _follow(earlier, later, note)
    return attempts


def _steps(process: Process) -> tuple[int | None, int | None]:
    first, last = process.first_step, process.last_step
    return (first["global_step"], last["global_step"]) if first and last else (None, None)


def _likeness(one: Process, other: Process) -> float | None:
    """How much speaks for their having run together, or None if they cannot have."""
    (first, last), (other_first, other_last) = _steps(one), _steps(other)
    start, other_start = one.opening["at"], other.opening["at"]
    overlap = start <= other.last_row["at"] and other_start <= one.last_row["at"]
    restarts = {one.restarts, other.restarts} - {None}
    same_start = first == other_first or None in (first, other_first)
    if one.world_size != other.world_size or not (overlap or (same_start and len(restarts) < 2)):
        return None
    signs = 4 * (first == other_first) + 2 * overlap + (last == other_last) + (len(restarts) < 2)
    return float(signs + 1 / (2 + abs(start - other_start)))


def _aligned(attempts: list[Attempt], processes: list[Process]) -> list[Attempt]:
    """The attempts with one more rank in them. Both lists keep their order, as in a diff."""
    if len(attempts) == len(processes):
        pairs = list(zip(attempts, processes, strict=True))
        if all(_likeness(attempt[0], process) for attempt, process in pairs):
            return [[*attempt, process] for attempt, process in pairs]
    # The highest sum of likenesses that attempts[i:] and processes[j:] can reach.
    best = [[0.0] * (len(processes) + 1) for _ in range(len(attempts) + 1)]
    for i in reversed(range(len(attempts))):
        for j in reversed(range(len(processes))):
            likeness = _likeness(attempts[i][0], processes[j])
            paired = 0.0 if likeness is None else likeness + best[i + 1][j + 1]
            best[i][j] = max(paired, best[i + 1][j], best[i][j + 1])
    merged: list[Attempt] = []
    i = j = 0
    while i < len(attempts) and j < len(processes):
        can_pass_attempt = best[i][j] == best[i + 1][j]
        can_pass_process = best[i][j] == best[i][j + 1]
        is_older = processes[j].opening["at"] < attempts[i][0].opening["at"]
        if can_pass_process and (is_older or not can_pass_attempt):
            merged.append([processes[j]])
            j += 1
        elif can_pass_attempt:
            merged.append(attempts[i])
            i += 1
        else:
            merged.append([*attempts[i], processes[j]])
            i, j = i + 1, j + 1
    return [*merged, *attempts[i:], *([process] for process in processes[j:])]


def _agree_on_time(attempt: Attempt, note: Note) -> None:
    """Ranks end a step together, so the times of their first steps show how their clocks differ."""
    first = next((step for process in attempt if (step := process.first_step)), None)
    times = {
        process: step["at"]
        for process in attempt
        if first and (step := process.first_step) and step["global_step"] == first["global_step"]
    }
    if not times:
        return
    ordered = sorted(times, key=times.__getitem__)
    middle = ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2]
    reference = min(middle, key=lambda process: process.rank)
    # A pipeline's stages end the same step up to a step's time apart.
    step_seconds = number((reference.last_step or {}).get("step_seconds")) or 0.0
    for process, at in times.items():
        if abs(at - times[reference]) > CLOCK_TOLERANCE_SECONDS + step_seconds:
            process.clock_offset = times[reference] - at
    if skewed := [process for process in attempt if process.clock_offset]:
        offset = max((process.clock_offset for process in skewed), key=abs)
        up_to = "up to " if len(skewed) > 1 else ""
        note(
            f"The clock of {_named([p.rank for p in skewed])} was {up_to}"
            f"{formats.duration(abs(offset))} {'behind' if offset > 0 else 'ahead of'} that of "
            f"rank {reference.rank}. The times are shifted to agree with rank {reference.rank}'s."
        )


def _follow(earlier: Attempt, later: Attempt, note: Note) -> None:
    # Its last step and not its last row, since a rank that hangs may outlive the restart.
    end = max((p.last_step or p.opening)["at"] + p.clock_offset for p in earlier)
    start = max(process.opening["at"] + process.clock_offset for process in later)
    if (overlap := end - start) > CLOCK_TOLERANCE_SECONDS:
        for process in later:
            process.clock_offset += overlap
        note(
            f"A restart began {formats.duration(overlap)} before the last step that preceded it. "
            "Either a clock was wrong, or two jobs ran at once under this run id. The restart's "
            "times are shifted to follow that step, and the time between them is not known."
        )


def _note_gaps(attempt: Attempt, when: str, note: Note) -> None:
    stepped = [process for process in attempt if process.last_step]
    if not stepped:
        return
    size, present = attempt[0].world_size, {process.rank for process in attempt}
    effect = "the loss and rates are those of the other ranks, and the job's totals are absent."
    if len(present) < size:
        first = [
            rank for rank in range(min(size, len(present) + _RANKS_NAMED)) if rank not in present
        ]
        note(
            f"Only {len(present)} of its {size} ranks {'has' if len(present) == 1 else 'have'} "
            f"a log here{when}. With {_named(first, size - len(present))} missing, {effect}"
        )
    earliest = min(_steps(process)[0] or 0 for process in stepped)
    furthest = max(stepped, key=lambda process: _steps(process)[1] or 0)
    short = [p.rank for p in attempt if (_steps(p)[0] or 0) > earliest or _stops_early(p, furthest)]
    if short:
        note(
            f"Steps that other ranks have{when} are missing from the log of {_named(short)}. "
            f"At those steps {effect}"
        )


def _stops_early(process: Process, furthest: Process) -> bool:
    if _steps(process)[1] == _steps(furthest)[1]:
        return False
    ours, theirs = ((p.last_step or p.opening)["at"] + p.clock_offset for p in (process, furthest))
    return bool(furthest.last_row.get("state") == "finished" or theirs - ours > LAG_SECONDS)


def _named(ranks: Sequence[int], total: int = 0) -> str:
    words = [str(rank) for rank in ranks[:_RANKS_NAMED]]
    if (more := max(total, len(ranks)) - len(words)) > 0:
        words.append(f"{more:,} more")
    if len(words) == 1:
        return f"rank {words[0]}"
    return f"ranks {formats.listed(words)}"
