"""A resource of the host that is running out, or was, and what grows in it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from otel_train.core import formats
from otel_train.core.memory import size
from otel_train.core.rank_state import RankState
from otel_train.core.resources import (
    CHECKPOINT_DISK,
    CHECKPOINTS,
    IMMINENT_SECONDS,
    MEMORY,
    OPEN_FILES,
    OTHER,
    PROCESS,
    SHARED_MEMORY,
    WORKERS,
)
from otel_train.incidents import words
from otel_train.incidents.finding import Finding, Section, name_of, numbers
from otel_train.incidents.findings.memory import horizon_seconds
from otel_train.incidents.oom_causes import HOST_LEAK_ADVICE
from otel_train.incidents.run_state import RunState, is_alone

# Further off than this, a shortage is a note, and the run is still called healthy.
_SOON_SECONDS = 6 * 3600.0
# What the run does not hold may well be a neighbour's passing need.
_SOON_FOR_OTHERS_SECONDS = 600.0
# The ranks are named if they hold this share of the growth.
_OWN_SHARE = 0.25
_KINDS = {MEMORY: "host_memory"}  # the other findings have their resources' names
_NAMES = {
    MEMORY: "host memory",
    SHARED_MEMORY: "shared memory (/dev/shm)",
    OPEN_FILES: "file descriptors",
    CHECKPOINT_DISK: "disk space for checkpoints",
}
_KEPT_BATCHES = "Each batch from a DataLoader worker holds {} for as long as it is kept, so"
_ADVICE = {
    (MEMORY, PROCESS): f"{HOST_LEAK_ADVICE} If a cache is filling, check that it will fit.",
    (MEMORY, WORKERS): "A worker copies each Python object of the data set that it reads, so hold "
    "long lists and dicts as NumPy or Arrow arrays. Also look for a cache in the data set, or use "
    "fewer workers.",
    (MEMORY, OTHER): "See with `top` what else runs on the host, and with `df` what its tmpfs "
    "mounts hold.",
    (SHARED_MEMORY, OTHER): "Enlarge /dev/shm (--shm-size in Docker), or see what fills it. It may "
    f"be another program. {_KEPT_BATCHES.format('shared memory')} keep only a .clone() of one.",
    (OPEN_FILES, PROCESS): f"{_KEPT_BATCHES.format('a descriptor')} keep a .clone() instead. "
    "Also look for files and sockets that are never closed. `ulimit -n` raises the limit.",
    (OPEN_FILES, WORKERS): "Look for files that the data set opens and never closes. `ulimit -n` "
    "raises the limit.",
    (CHECKPOINT_DISK, CHECKPOINTS): "Delete old checkpoints, keep only the last few, or save to a "
    "larger disk.",
    (
        CHECKPOINT_DISK,
        OTHER,
    ): "See with `du` what else is written to that disk, or save to another.",
}


class _Shortage(NamedTuple):
    """Of one resource, on one host or for open files in one rank."""

    resource: str
    reporter: RankState
    seconds_left: float
    holder: str | None = None  # None if it is not known
    rate: float = 0.0  # of that holder
    holders: Sequence[RankState] = ()  # the ranks whose own growth it is

    @property
    def used(self) -> str:
        return f"{self.reporter.snapshot.resource_used_ratios.get(self.resource, 0.0):.0%}"


def find(run: RunState) -> Iterator[Finding]:
    alike: dict[str, list[_Shortage]] = defaultdict(list)
    passing: dict[str, list[_Shortage]] = defaultdict(list)
    for shortage in _shortages(run):
        if shortage.seconds_left < horizon_seconds(shortage.reporter):
            (passing if _may_be_cache(shortage) else alike)[shortage.resource].append(shortage)
    yield from (_finding(shortages, run) for shortages in alike.values())
    if MEMORY not in alike and (own := [one for one in passing[MEMORY] if one.holders]):
        yield _in_first_pass(own[0], run)
    full = [rank for rank in run.ranks if rank.snapshot.checkpoint_room == 0]
    if full and CHECKPOINT_DISK not in alike and full[0].state != "finished":
        yield _no_room(full[0], run)


def elaborate(finding: Finding, run: RunState) -> Finding:
    """A failure is told with what had all but run out on its host."""
    origin = finding.origin
    if finding.kind not in ("crash", "oom") or origin is None or not origin.has_failed:
        return finding
    for shortage in _shortages(run):
        reporter, name = shortage.reporter, shortage.resource
        is_there = reporter is origin or (name != OPEN_FILES and reporter.host == origin.host)
        if is_there and not reporter.is_running and shortage.seconds_left < IMMINENT_SECONDS:
            ran_out = f"It had been running out of {_NAMES[name]}, with {shortage.used} in use."
            said = (finding.sentence, ran_out, _what_grows(shortage, is_now=False))
            finding = replace(finding, sentence=" ".join(filter(None, said)))
    return finding


def _shortages(run: RunState) -> Iterator[_Shortage]:
    growing = defaultdict(list)
    for rank in run.ranks:
        if rank.snapshot.host_memory_growth:
            growing[rank.snapshot.labels.get("host")].append(rank)
    for rank in run.ranks:
        now = rank.snapshot
        if memory := _of_memory(rank, growing.get(now.labels.get("host"), ())):
            yield memory
        for name, seconds in now.resource_seconds_left.items():
            if name == SHARED_MEMORY:
                yield _Shortage(name, rank, seconds)
            elif name in (OPEN_FILES, CHECKPOINT_DISK):
                rates = now.open_files_growth if name == OPEN_FILES else now.disk_growth
                holder, rate = next(iter(rates.items()), (None, 0.0))
                holders = [rank] if name == OPEN_FILES else []
                yield _Shortage(name, rank, seconds, holder, rate, holders)


def _of_memory(reporter: RankState, growing: Sequence[RankState]) -> _Shortage | None:
    """The node's first rank knows the room, and each rank its own growth."""
    room, seconds = reporter.snapshot.host_available_bytes, []
    if MEMORY in reporter.snapshot.resource_seconds_left:
        seconds.append(reporter.snapshot.resource_seconds_left[MEMORY])
    elif room is None or not growing:
        return None
    own = {
        holder: sum(rank.snapshot.host_memory_growth.get(holder, 0.0) for rank in growing)
        for holder in (PROCESS, WORKERS)
    }
    if (total := sum(own.values())) > 0 and room is not None:
        seconds.append(room / total)
    if not seconds:
        return None
    rates = reporter.snapshot.host_memory_growth
    if total > 0 and total >= _OWN_SHARE * sum(rates.values()):
        holder = max(own, key=own.__getitem__)
        holders = [rank for rank in growing if holder in rank.snapshot.host_memory_growth]
        return _Shortage(MEMORY, reporter, min(seconds), holder, own[holder], holders)
    if OTHER in rates:
        return _Shortage(MEMORY, reporter, min(seconds), OTHER, sum(rates.values()) - total)
    return _Shortage(MEMORY, reporter, min(seconds))


def _may_be_cache(shortage: _Shortage) -> bool:
    """Whether memory grows in the first pass over the data, and may last through that."""
    if shortage.resource != MEMORY or MEMORY in shortage.reporter.snapshot.resource_seconds_left:
        return False
    if _is_in_unsized_pass(shortage.reporter):
        return True
    passes = [rank.snapshot.first_pass_seconds_left for rank in shortage.holders]
    return all(left is not None and left < shortage.seconds_left for left in passes)


def _is_in_unsized_pass(reporter: RankState) -> bool:
    """A rank that knows the room gives growth with neither time left for no other reason."""
    now = reporter.snapshot
    return bool(now.host_memory_growth) and now.first_pass_seconds_left is None


def _in_first_pass(shortage: _Shortage, run: RunState) -> Finding:
    is_now = run.is_going and shortage.reporter.is_running
    what = _what_grows(shortage, is_now=is_now).removesuffix(".")
    advice = words.uncapitalised(_ADVICE[MEMORY, shortage.holder or OTHER])
    verb = "is" if is_now else "was"
    outlook = f"The host's memory {verb} enough for that pass."
    if _is_in_unsized_pass(shortage.reporter):
        outlook = (
            f"The length of that pass is not known, and {shortage.used} of the host's memory "
            f"{verb} in use."
        )
    return Finding(
        _KINDS[MEMORY],
        Section.NOTE,
        f"{what} in the first pass over the data, which may be a cache that fills. {outlook}",
        advice=f"If it does not level off: {advice}",
        origin=shortage.holders[0],
    )


def _finding(shortages: list[_Shortage], run: RunState) -> Finding:
    worst = min(shortages, key=lambda shortage: shortage.seconds_left)
    name, reporter = worst.resource, worst.reporter
    is_now = run.is_going and reporter.is_running
    who = words.capitalised(name_of(reporter)) if name == OPEN_FILES else f"Node {reporter.host}"
    said = [
        f"{who} {'is' if is_now else 'was'} running out of {_NAMES[name]}, "
        f"with {worst.used} in use.",
        _what_grows(worst, is_now=is_now),
        _time_left(worst, is_now=is_now),
    ]
    if more := len(shortages) - 1:
        others = formats.count(more, "other rank" if name == OPEN_FILES else "other node")
        said.append(f"The same {'goes' if is_now else 'went'} for {others}.")
    is_own = worst.holder not in (None, OTHER)
    is_soon = worst.seconds_left < (_SOON_SECONDS if is_own else _SOON_FOR_OTHERS_SECONDS)
    section = Section.CURRENT if is_now and is_soon else Section.NOTE
    if not is_now and (is_own or is_soon):
        section = Section.PAST
    return Finding(
        _KINDS.get(name, name),
        section,
        " ".join(filter(None, said)),
        ranks=numbers([rank for shortage in shortages for rank in shortage.holders]),
        advice=_ADVICE.get((name, OTHER if name == SHARED_MEMORY else worst.holder or "")),
        origin=next(iter(worst.holders), reporter),
        at=run.seen_at + worst.seconds_left,  # so that what is wrong already comes first
    )


def _what_grows(shortage: _Shortage, *, is_now: bool) -> str:
    name, holder, grows = shortage.resource, shortage.holder, "grows" if is_now else "grew"
    if holder is None:
        return ""
    if name == OPEN_FILES:
        where = "" if holder == PROCESS else " in one of its DataLoader workers"
        return f"The number of open files{where} {grows} by {_pace(shortage.rate, name)}."
    if name == CHECKPOINT_DISK and holder == CHECKPOINTS:
        return f"The use {grows} with each checkpoint, by {_pace(shortage.rate, name)}."
    if name == CHECKPOINT_DISK:
        return f"The use of that disk {grows} by {_pace(shortage.rate, name)}."
    if holder == OTHER:
        what = "Something other than the ranks and their DataLoader workers"
        return f"{what} {grows} by {_pace(shortage.rate, name)}."
    whose = "" if is_alone(shortage.reporter) else f" of {words.ranks(numbers(shortage.holders))}"
    what = f"The process memory{whose}"
    if holder == WORKERS:
        what = f"The private memory of the DataLoader workers{whose}"
    return f"{what} {grows} by {_pace(shortage.rate, name)}."


def _pace(per_second: float, resource: str) -> str:
    least = 10 if resource == OPEN_FILES else 2**20
    units = (("a second", 1), ("a minute", 60), ("an hour", 3600))
    unit, seconds = next((u for u in units if per_second * u[1] >= least), units[-1])
    amount = per_second * seconds
    return f"{formats.whole(amount) if resource == OPEN_FILES else size(amount)} {unit}"


def _time_left(shortage: _Shortage, *, is_now: bool) -> str:
    if shortage.resource == CHECKPOINT_DISK and shortage.reporter.snapshot.checkpoint_room == 0:
        return f"The next checkpoint {'will not fit' if is_now else 'had no room'}."
    if shortage.seconds_left < 1:
        return f"Next to none {'is' if is_now else 'was'} left."
    left = formats.duration(shortage.seconds_left)
    return f"At that pace, {'it runs out' if is_now else 'it would have run out'} in {left}."


def _no_room(rank: RankState, run: RunState) -> Finding:
    is_now, used = run.is_going and rank.is_running, _Shortage(CHECKPOINT_DISK, rank, 0.0).used
    verb, fits = ("is", "will not fit") if is_now else ("was", "had no room")
    return Finding(
        CHECKPOINT_DISK,
        Section.CURRENT if is_now else Section.PAST,
        f"The checkpoints' disk on {rank.host} {verb} {used} full, and the next checkpoint {fits} "
        "beside the last.",
        advice=_ADVICE[CHECKPOINT_DISK, CHECKPOINTS],
        origin=rank,
        at=run.seen_at,
    )


ELABORATE = elaborate
FIND = find
