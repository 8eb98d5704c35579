"""Splits a run's whole life, across its restarts, into the steps that were kept and the rest."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from otel_train.core import formats
from otel_train.core.criteria import STALL_SECONDS, stall_seconds
from otel_train.core.records import IDLE_PHASE, STEP_PHASES
from otel_train.runlog.offline.attempts import LAG_SECONDS, Attempt
from otel_train.runlog.offline.carrying_on import Ends, carrying_on
from otel_train.runlog.offline.parser import number
from otel_train.runlog.offline.processes import Process
from otel_train.runlog.offline.segments import SegmentReader
from otel_train.runlog.offline.sources import Source
from otel_train.runlog.rows import Row

PARTS = {
    "kept": "kept steps",
    "repeated": "repeated steps",
    "downtime": "downtime",
    "startup": "start-up and compilation",
    "checkpoint": "checkpoints",
    "eval": "eval",
    "stall": "stalls",
}
_PART_OF_PHASE = {
    "startup": "startup",
    "checkpoint": "checkpoint",
    "eval": "eval",
    "generate": "eval",
    IDLE_PHASE: "downtime",
}
_RECENT_STEPS = 20
# A run that never restarted has lost time once its stalls and repeated steps take this share.
_LOST_SHARE = 0.01
# One failure says nothing of how often they come.
_FAILURES_FOR_A_RATE = 2


@dataclass
class Lifetime:
    """Where a run's time has gone since it first started."""

    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    # The same, times the number of ranks that the job had then.
    rank_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    # The seconds of each phase outside the steps, and the global steps that held a stall.
    pauses: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_PART_OF_PHASE, 0.0))
    stalled_steps: set[int] = field(default_factory=set)
    on_gpus: bool = False
    restarts: int = 0
    failures: int = 0
    checkpoints: int = 0

    def add(self, part: str, seconds: float, ranks: int) -> None:
        self.seconds[part] += seconds
        self.rank_seconds[part] += seconds * ranks

    @property
    def wall_seconds(self) -> float:
        return sum(self.seconds.values())

    @property
    def goodput(self) -> float | None:
        return self.seconds["kept"] / self.wall_seconds if self.wall_seconds else None

    @property
    def has_lost_time(self) -> bool:
        """Whether the goodput is worth showing. Start-up, evals and checkpoints are no loss."""
        lost = self.seconds["repeated"] + self.seconds["stall"]
        return self.restarts > 0 or lost >= max(STALL_SECONDS, _LOST_SHARE * self.wall_seconds)

    @property
    def unit(self) -> str:
        return "GPU-hours" if self.on_gpus else "rank-hours"

    def hours(self, part: str) -> str:
        """To three figures, and with no exponent."""
        hours = self.rank_seconds[part] / 3600
        decimals = 2 - math.floor(math.log10(hours)) if hours else 0
        return f"{hours:,.{min(max(decimals, 0), 5)}f}"

    @property
    def checkpoint_interval(self) -> float | None:
        """Young's: the interval at which saving and repeating together cost least."""
        if self.failures < _FAILURES_FOR_A_RATE or not self.checkpoints:
            return None
        return math.sqrt(2 * self._checkpoint_seconds * self._uptime / self.failures)

    @property
    def _uptime(self) -> float:
        return self.wall_seconds - self.seconds["downtime"]

    @property
    def _checkpoint_seconds(self) -> float:
        return self.seconds["checkpoint"] / self.checkpoints

    def headline(self) -> str:
        restarts = f" across {formats.count(self.restarts, 'restart')}," if self.restarts else ""
        return (
            f"Goodput is {formats.percent(self.goodput)}: of the "
            f"{formats.duration(self.wall_seconds)} since the run first started,{restarts} "
            f"{formats.duration(self.seconds['kept'])} went into steps that were kept. "
            "It counts a slow step in full, so waiting for data or for a rank does not lower it."
        )

    def split(self) -> str:
        """The parts other than the kept steps, the longest first."""
        rest = [part for part in PARTS if part != "kept"]
        least = self.wall_seconds / 1000
        shown = sorted((p for p in rest if self.seconds[p] > least), key=lambda p: -self.seconds[p])
        if not shown:
            return "Next to no time went to anything else."
        parts = (f"{PARTS[part]} ({formats.duration(self.seconds[part])})" for part in shown)
        hours = sum(self.rank_seconds[part] for part in rest) / 3600
        price = f" That is {hours:,.1f} GPU-hours." if self.on_gpus and hours >= 0.1 else ""
        return f"The rest went to {formats.listed(parts)}.{price}"

    def advice(self) -> str | None:
        if self.failures < _FAILURES_FOR_A_RATE:
            return None
        history = (
            f"It was cut short {self.failures:,} times in {formats.duration(self._uptime)} of "
            "running"
        )
        if self.checkpoint_interval is None:
            return (
                f"{history}, but no checkpoint was seen, so no interval can be suggested. If the "
                'script saves any, put that in `with run.phase("checkpoint"):`.'
            )
        return (
            f"{history}, and a checkpoint takes {formats.duration(self._checkpoint_seconds)}. "
            f"At that rate, saving every {formats.duration(self.checkpoint_interval)} loses the "
            f"least time. It saved every {formats.duration(self._uptime / self.checkpoints)}."
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "goodput": self.goodput,
            "seconds": self.seconds,
            "rank_hours": {part: seconds / 3600 for part, seconds in self.rank_seconds.items()},
            "restarts": self.restarts,
            "failures": self.failures,
            "suggested_checkpoint_seconds": self.checkpoint_interval,
        }


def lifetime_of(source: Source, reader: SegmentReader) -> Lifetime:
    """It reads one rank's rows for each start of the job."""
    watch = LifetimeWatch(source)
    deque(watch.rows(watch.leads, reader), maxlen=0)
    return watch.finish()


class LifetimeWatch:
    """Works the lifetime out from rows that pass by, so that they need not be read for it."""

    def __init__(self, source: Source) -> None:
        self._note = source.note
        self._life = life = Lifetime(restarts=len(source.attempts) - 1)
        self.leads = leads = [_lead(attempt) for attempt in source.attempts]
        restarts = [*(lead.opening["at"] + lead.clock_offset for lead in leads[1:]), None]
        self._tallies: dict[Process, _Tally] = {}
        for attempt, lead, restart in zip(source.attempts, leads, restarts, strict=True):
            self._tallies[lead] = _Tally(life, lead.world_size, restart)
            states = {str(process.last_row.get("state")) for process in attempt}
            was_restarted = restart is not None and "finished" not in states
            life.failures += was_restarted or bool(states & {"failed", "lost"})

    def rows(self, processes: list[Process], reader: SegmentReader) -> Iterator[Row]:
        """Each of the `leads` must be read through this once, in any order, before `finish`."""
        for process in processes:
            rows = process.rows(reader, self._note)
            yield from self._tallies[process].follow(rows) if process in self._tallies else rows

    def finish(self) -> Lifetime:
        back_to = math.inf  # the lowest step of any later process
        uncounted = carrying_on([tally.ends for tally in self._tallies.values()])
        is_loaded = False  # a later process has gone on from its last checkpoint, counting from 1
        for tally in reversed(self._tallies.values()):
            kept = bisect_left(tally.steps, back_to)
            if is_loaded:
                kept = tally.saved_steps if self._life.checkpoints else len(tally.steps)
                is_loaded = not kept
            self._life.add("kept", sum(tally.seconds[:kept]), tally.ranks)
            self._life.add("repeated", sum(tally.seconds[kept:]), tally.ranks)
            if tally.ends in uncounted and back_to > 1:
                is_loaded, back_to = True, math.inf
            elif not is_loaded:
                back_to = min([back_to, *tally.steps[:1]])
        return self._life


def _lead(attempt: Attempt) -> Process:
    """The first rank whose log is whole. That one usually saves, while the others only wait."""
    reached = {p: p.last_step["at"] + p.clock_offset for p in attempt if p.last_step}
    latest = max(reached.values(), default=0)
    return next((p for p, at in reached.items() if at >= latest - LAG_SECONDS), attempt[0])


def _durations(phases: Mapping[str, Any]) -> dict[str, float]:
    numbers = ((phase, number(value) or 0.0) for phase, value in phases.items())
    return {phase: seconds for phase, seconds in numbers if 0 < seconds < math.inf}


class _Tally:
    """Adds one process, and the time until the next, to a lifetime. Its steps it holds back."""

    def __init__(self, life: Lifetime, ranks: int, restarted_at: float | None) -> None:
        self.ranks = ranks
        # The steps that the process itself has not gone back over, and their seconds.
        self.steps, self.seconds = array("q"), array("d")
        self.saved_steps = 0  # how many of them came before its last checkpoint
        self.ends = Ends()
        self._life = life
        self._restarted_at = restarted_at
        self._paused = dict.fromkeys(_PART_OF_PHASE, 0.0)
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)

    def follow(self, rows: Iterator[Row]) -> Iterator[Row]:
        totals: Mapping[str, Any] = {}
        stepped_at = ended_at = -math.inf
        state = None
        for row in rows:
            if (kind := row["type"]) == "step":
                stepped_at = row["at"]
                self._step(row)
            else:
                ended_at = max(ended_at, row["at"])
                totals, state = row.get("total_phase_seconds", totals), row.get("state", state)
                if kind in ("run", "info"):
                    stepped_at = row["at"] if kind == "run" else stepped_at
                    self._life.on_gpus |= row.get("info", {}).get("device") not in (None, "cpu")
            yield row
        if self._recent and not self.seconds[0]:
            # The first step is logged as start-up, although it also does a step's work.
            self.seconds[0] = min(median(self._recent), self._paused["startup"])
            self._add("startup", -self.seconds[0])
        self._end(stepped_at, max(ended_at, stepped_at), totals, state)

    def _step(self, row: Row) -> None:
        phases = row.get("phase_seconds") or {"other": row.get("step_seconds")}
        try:
            seconds = sum(phases.values())
        except (OverflowError, TypeError):
            seconds = math.nan
        if not (0 <= seconds < math.inf and _PART_OF_PHASE.keys().isdisjoint(phases)):
            phases = _durations(phases)
            seconds = sum(phases.get(phase, 0) for phase in STEP_PHASES)
            for phase in phases.keys() & _PART_OF_PHASE.keys():
                self._pause(phase, phases[phase])
        kept, step = seconds, row["global_step"]
        if seconds >= STALL_SECONDS and self._recent and self._is_stall(seconds):
            kept = median(self._recent)
            self._add("stall", seconds - kept)
            self._life.stalled_steps.add(step)
        if seconds:
            self._recent.append(seconds)
        while self.steps and self.steps[-1] >= step:
            self.steps.pop()
            self._add("repeated", self.seconds.pop())
        self.steps.append(step)
        self.ends.add(step, number(row.get("loss")))
        self.seconds.append(kept)

    def _end(
        self, stepped_at: float, ended_at: float, totals: Mapping[str, Any], state: object
    ) -> None:
        """Divide up the time after the last step."""
        if self._restarted_at is not None:
            self._add("downtime", max(self._restarted_at - ended_at, 0))
            ended_at = min(ended_at, self._restarted_at)  # a rank that hangs may outlive it
        rest = max(ended_at - stepped_at, 0)
        for phase, total in _durations(totals).items():
            # The totals are rounded, and may be older than the last step.
            if phase in self._paused and (seconds := min(total - self._paused[phase], rest)) > 1e-3:
                self._pause(phase, seconds)
                rest -= seconds
        if not self.steps:
            part = "startup"
        elif state == "finished":
            part = "downtime"
        elif self._is_stall(rest):
            part = "stall"
        else:  # a step was cut short, or is still going on
            part = "kept" if state is None and self._restarted_at is None else "repeated"
        self._add(part, rest)

    def _add(self, part: str, seconds: float) -> None:
        self._life.add(part, seconds, self.ranks)

    def _pause(self, phase: str, seconds: float) -> None:
        self._add(_PART_OF_PHASE[phase], seconds)
        self._paused[phase] += seconds
        self._life.pauses[phase] += seconds
        if phase == "checkpoint":
            self._life.checkpoints += 1
            self.saved_steps = len(self.steps)

    def _is_stall(self, seconds: float) -> bool:
        return seconds >= stall_seconds(max(self._recent, default=None), "other")
