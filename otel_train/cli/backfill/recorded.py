"""Works out what the recording rules would have recorded, from the ranks' snapshots."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Iterator

from otel_train.core import rollups
from otel_train.core.catalogue import points
from otel_train.core.criteria import overdue_seconds
from otel_train.core.records import STEP_PHASES, Snapshot
from otel_train.core.rollups import ROLLUPS, Rollup, Status, rollup
from otel_train.runlog.offline.lifetime import Lifetime

Labels = tuple[tuple[str, str], ...]
Series = tuple[str, Labels]

WINDOW_SECONDS = 300
_STATUSES = {"failed": Status.FAILED, "lost": Status.FAILED, "running": Status.STEPPING}
_STATUSES |= {"stopped": Status.STOPPED, "finished": Status.FINISHED}
_PHASES = Rollup("phase_seconds", "avg", running_only=False)
_PARTS = [Rollup(field, "avg") for field in ("padding_tokens", "tokens")]


class _Moment:
    """The ranks' values at one time."""

    def __init__(self) -> None:
        # Sum, count, minimum and maximum.
        self.figures: dict[Series, list[float]] = {}
        self.states: dict[str, int] = defaultdict(int)
        self.info: Labels = ()

    def value(self, name: str, labels: Labels = ()) -> float | None:
        if (figures := self.figures.get((name, labels))) is None:
            return None
        total, count, low, high = figures
        return {"sum": total, "avg": total / count, "min": low, "max": high}[name[-3:]]

    def by(self, entry: Rollup) -> dict[str, float]:
        keys = [labels for name, labels in self.figures if name == entry.name]
        return {labels[0][1]: self.value(entry.name, labels) or 0.0 for labels in keys}


class Recorded:
    """Works out the series that the Prometheus rules would have recorded for a run."""

    def __init__(self) -> None:
        self._moments: dict[int, _Moment] = defaultdict(_Moment)

    def add(self, at: int, snapshot: Snapshot) -> Iterator[tuple[Series, float]]:
        """Take in a rank's snapshot, and give the series that are recorded for that rank."""
        moment, running = self._moments[at], snapshot.state == "running"
        moment.states[snapshot.state] += 1
        moment.info = tuple(
            (n, snapshot.info[n]) for n in rollups.INFO_LABELS if n in snapshot.info
        )
        for entry in (*ROLLUPS, _PHASES, *_PARTS):
            for labels, value in (
                points(entry.metric, snapshot) if running or not entry.running_only else ()
            ):
                key = entry.name, tuple(labels.items())
                total, count, low, high = moment.figures.get(key, (0, 0, math.inf, -math.inf))
                moment.figures[key] = [total + value, count + 1, min(low, value), max(high, value)]
        own = tuple(snapshot.labels.items())
        yield (rollups.CURRENT, (*own, ("state", snapshot.state))), snapshot.start_time or 0
        if running and snapshot.peak_allocated_bytes and snapshot.capacity_bytes:
            yield (rollups.FULLEST, own), snapshot.peak_allocated_bytes / snapshot.capacity_bytes

    def at_end(self, life: Lifetime) -> Iterator[tuple[int, Series, float]]:
        if self._moments and life.goodput is not None:
            at = max(self._moments)
            yield at, (rollups.LIFETIME_GOODPUT, ()), life.goodput
            for part, seconds in life.seconds.items():
                labels = (("part", part),)
                yield at, (rollups.LIFETIME_SECONDS, labels), seconds
                yield at, (rollups.LIFETIME_GPU_SECONDS, labels), life.rank_seconds[part]

    def of_run(self, interval: int) -> Iterator[tuple[int, Series, float]]:
        times, first = sorted(self._moments), 0
        start = rollup("start_time", "max")
        for at in times:
            moment = self._moments[at]
            # The oldest moment in the window that has the same processes.
            while times[first] < at - WINDOW_SECONDS or self._moments[times[first]].value(
                start
            ) != moment.value(start):
                first += 1
            for series, value in _figures(at, moment, self._moments[times[first]]):
                if value is not None:
                    yield at, series, value
        # Its log just stops, and not because it is still being written.
        is_old = times and times[-1] + interval < time.time() - 60
        if is_old and set(self._moments[times[-1]].states) == {"running"}:
            yield times[-1] + interval, (rollups.STATUS, ()), Status.VANISHED


def _figures(at: int, now: _Moment, then: _Moment) -> Iterator[tuple[Series, float | None]]:
    is_whole = str(now.states.get("running")) == dict(now.info).get("world_size")
    names = {entry.name for entry in ROLLUPS if is_whole or not entry.needs_every_rank}
    yield from ((key, now.value(*key)) for key in now.figures if key[0] in names)
    yield (rollups.INFO, now.info), 1
    yield from (((rollups.RANKS, (("state", state),)), n) for state, n in now.states.items())
    last_step = now.value(rollup("last_step_time", "max"))
    status = next(status for state, status in _STATUSES.items() if state in now.states)
    is_starting = status is Status.STEPPING and last_step is None
    yield (rollups.STATUS, ()), Status.STARTING if is_starting else status
    yield (rollups.IDLE, ()), None if last_step is None else max(at - last_step, 0)

    step, target = (now.value(rollup(field, "max")) for field in ("global_step", "target_steps"))
    seconds = now.value(rollup("step_seconds", "avg"))
    # Prometheus goes on showing the last sample for five minutes, which is when its own rule
    # would call the run stalled. So the samples stop as soon as a step is overdue.
    longest = now.value(rollup("max_step_seconds", "max")) or 0
    is_overdue = last_step is None or at - last_step >= overdue_seconds(longest)
    is_advancing = status is Status.STEPPING and not is_overdue
    if is_advancing and step is not None and target is not None and seconds is not None:
        yield (rollups.ETA, ()), max(target - step, 0) * seconds
    phases, earlier = now.by(_PHASES), then.by(_PHASES)
    if total := sum(phases.values()):
        yield (rollups.GOODPUT, ()), sum(phases.get(phase, 0) for phase in STEP_PHASES) / total
    rises = {phase: max(value - earlier.get(phase, 0), 0) for phase, value in phases.items()}
    for phase, rise in rises.items() if status is Status.STEPPING and any(rises.values()) else ():
        yield (rollups.PHASE_SHARE, (("phase", phase),)), rise / sum(rises.values())
    padding, tokens = ((now.value(p.name) or 0) - (then.value(p.name) or 0) for p in _PARTS)
    if tokens > 0 and now.value(_PARTS[0].name) is not None:
        yield (rollups.PADDING_SHARE, ()), padding / tokens
