"""The lines that `serve` prints for the cluster's log store, and the runs that they tell of.

A line has a process as `GET /incidents` gives it, and one of its incidents unless it only tells
that the process trains, is still stalled or has ended.
"""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import replace

from otel_train.core import formats, rank_state
from otel_train.core.incidents import Incident
from otel_train.core.rank_state import RankState
from otel_train.incidents import clocks
from otel_train.incidents.clocks import Sighting
from otel_train.incidents.live import runs_of
from otel_train.incidents.run_state import RunState

MARK = "otel_train"  # the first key, whose value is the format
_MARKED = re.compile(rf'"{MARK}"\s*:')
_OPENING = re.compile(rf"\{{\s*{_MARKED.pattern}")
# So that the length of a stall is known, even if its node is then lost.
_STALL_REMINDER_SECONDS = 60
# Ranks end a step within this time of each other, and keep their pace for this long.
_STEP_DOUBT_SECONDS = 2.0
_PACE_SECONDS = 60.0


def lines_of(
    process: RankState, printed: Container[Hashable] = ()
) -> Iterator[tuple[Hashable, str]]:
    """Those not yet `printed`, each with a key that changes when it is worth printing again."""
    has_ended = process.state != "running"
    # Until its first step, a run's id may change.
    if not (has_ended or process.incidents or process.snapshot.steps):
        return
    key: Hashable
    for incident in sorted(process.incidents, key=lambda incident: incident.began_at):
        count = incident.count if has_ended else incident.count.bit_length()
        key = incident.id, incident.summary, incident.ended_at, count
        if key not in printed:
            yield key, _line(process, incident)
    stalls = (process.seen_at - i.began_at for i in process.incidents if i.is_open_stall)
    key = process.state, max(stalls, default=0) // _STALL_REMINDER_SECONDS
    if key not in printed:
        yield key, _line(process, None)


def _line(process: RankState, incident: Incident | None) -> str:
    shown = replace(process, incidents=[incident] if incident else [], profile=None)
    document = rank_state.to_document([shown])
    [own] = document["processes"]
    del own["profile"]
    told = document["incidents"][0] if incident else {}
    return json.dumps({MARK: rank_state.FORMAT, **told, "process": own})


def is_marked(line: str) -> bool:
    return _MARKED.search(line) is not None


def runs_in(lines: Iterable[str], warn: Callable[[str], object]) -> list[RunState]:
    """They may have prefixes, be in any order, and be among other lines."""
    told, damaged = defaultdict(list), 0
    for line in filter(is_marked, lines):
        if (state := _parse(line)) is None:
            damaged += 1
        else:
            told[state.run_id, state.number, state.snapshot.start_time].append(state)
    if damaged:
        count = formats.count(damaged, "line")
        cause = "cut short, no longer one line of JSON as it was printed, or of a later release"
        warn(f"This leaves out {count} of `serve`: {cause}.")
    by_run = defaultdict(list)
    for (run_id, *_), states in told.items():
        by_run[run_id].append(_joined(states))
    return runs_of(process for own in by_run.values() for process in _on_one_clock(own))


def _parse(line: str) -> RankState | None:
    # A log store may have put the keys in another order.
    start = opening.start() if (opening := _OPENING.search(line)) else line.find("{")
    try:
        entry = json.JSONDecoder().raw_decode(line, start)[0]
        process = entry["process"] | {"profile": None}
        document = {"incidents": [entry] if "kind" in entry else [], "processes": [process]}
        [state] = rank_state.from_document(document)
        is_whole = len(state.incidents) == len(document["incidents"])
        return state if is_whole and entry[MARK] == rank_state.FORMAT else None
    except (LookupError, RecursionError, TypeError, ValueError):
        return None


def _joined(states: list[RankState]) -> RankState:
    """One process. Nothing tells what became of one that was running at its last line."""
    states.sort(key=lambda state: (state.state != "running", state.seen_at))
    versions = [incident for state in states for incident in state.incidents]
    incidents = sorted({i.id: i for i in versions}.values(), key=lambda i: i.began_at)
    seen_at = max(state.seen_at for state in states)
    missed_at = seen_at if states[-1].state == "running" else None
    return replace(states[-1], incidents=incidents, seen_at=seen_at, missed_at=missed_at)


def _on_one_clock(processes: list[RankState]) -> list[RankState]:
    """The hosts' clocks are compared by when their ranks ended one and the same step."""
    latest = {p.number: p for p in sorted(processes, key=lambda process: process.started_at)}
    stepped = [process for process in latest.values() if process.snapshot.last_step_time]
    steps = Counter(process.snapshot.global_step or 0 for process in stepped)
    usual = max(steps, key=lambda step: (steps[step], step), default=0)
    ended_at = {}
    for process in stepped:
        snapshot = process.snapshot
        seconds = (usual - (snapshot.global_step or 0)) * (snapshot.step_seconds or _PACE_SECONDS)
        if abs(seconds) < _PACE_SECONDS:
            doubt = _STEP_DOUBT_SECONDS + abs(seconds)
            ended_at[process.host] = (snapshot.last_step_time or 0.0) + seconds, doubt
    compared = [Sighting(p, *ended_at[p.host]) for p in processes if p.host in ended_at]
    return [*clocks.on_one_clock(compared), *(p for p in processes if p.host not in ended_at)]
