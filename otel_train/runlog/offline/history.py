"""A run's logs, merged over its ranks and restarts."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from otel_train.core.rates import rates
from otel_train.runlog.offline import layers
from otel_train.runlog.offline.attempts import Attempt, first_step_of
from otel_train.runlog.offline.lifetime import LifetimeWatch
from otel_train.runlog.offline.memory import FullestRank
from otel_train.runlog.offline.parser import count, number
from otel_train.runlog.offline.processes import Process
from otel_train.runlog.offline.segments import SegmentReader
from otel_train.runlog.offline.sources import Source
from otel_train.runlog.offline.table import RankRows, Table
from otel_train.runlog.rows import SAMPLED, Row

Column = np.ma.MaskedArray[Any, Any]

_STEP_VALUES = (
    "at",
    "loss",
    "grad_norm",
    "loss_scale",
    "skipped",
    "step_seconds",
    "tokens",
    "padding_tokens",
    "samples",
    "flops",
    "peak_flops",
)
_CHUNK = 256
_RATE, _PHASE = "learning_rate/", "phase/"


@dataclass
class Part:
    """What one process wrote."""

    opening: Row  # the `run` row, brought up to date by `info` rows
    settings: Row | None = None  # its last `settings` row
    state: str | None = None
    first_step: int | None = None
    steps: int = 0
    has_nonfinite_loss: bool = False

    @property
    def world_size(self) -> int:
        return count(self.opening.get("info", {}).get("world_size")) or 1

    def follow(self, rows: list[Row]) -> None:
        if (steps := _of(rows, "step")) and self.first_step is None:
            self.first_step = int(steps[0]["global_step"])
        self.steps += len(steps)
        losses = [number(step.get("loss")) or 0.0 for step in steps]
        self.has_nonfinite_loss |= not all(map(math.isfinite, losses))
        for row in _of(rows, "info"):
            self.opening = {**self.opening, **row, "at": self.opening["at"]}
        for row in _of(rows, "settings"):
            self.settings = row
        for row in _of(rows, "end"):
            self.state = str(row.get("state"))


class Curves:
    """The values by step, from one start at step 1 through all the resumes that followed it."""

    def __init__(self, run_id: str) -> None:
        self.run_id = run_id
        self.steps = Table(highest=("loss", "grad_norm", "skipped"))
        self.samples = Table(highest=SAMPLED)
        self.layers = Table()
        self.memory = FullestRank()
        self.custom: dict[str, Table] = defaultdict(Table)
        self.later_rates: dict[str, Table] = defaultdict(Table)
        # Of each attempt, the process that has got furthest.
        self.parts: list[Part] = []
        self.attempts: list[list[Part]] = []

    @property
    def opening(self) -> Row:
        return self.parts[-1].opening

    @property
    def state(self) -> str | None:
        """How the last attempt ended. It has finished only if each of its ranks has."""
        states = {part.state for part in self.attempts[-1]}
        for state in ("failed", "lost", "stopped"):
            if state in states:
                return state
        return "finished" if states == {"finished"} else None

    def add_rank(self, rows: Iterator[Row], attempts: list[int]) -> list[Part]:
        """`attempts` has the number of each process that the rows are of."""
        parts: list[Part] = []
        tables: dict[Table, RankRows] = defaultdict(RankRows)
        for chunk in _chunks(rows):
            if chunk[0]["type"] == "run":
                parts.append(Part(chunk[0]))
            parts[-1].follow(chunk)
            self.memory.add(_of(chunk, "sample", "end"), len(parts) - 1)
            for table, own, columns in self._split(chunk, parts[-1]):
                steps = [number(row.get("global_step")) or 0 for row in own]
                tables[table].add(steps, len(parts) - 1, columns)
        places = [(n, part.world_size) for n, part in zip(attempts, parts, strict=True)]
        stages = [
            (n, layers.stage_ranks(part.opening, size))
            for (n, size), part in zip(places, parts, strict=True)
        ]
        for table, rank_rows in tables.items():
            table.merge(rank_rows, stages if table is self.layers else places)
        self.memory.end_rank(parts[-1].opening["labels"].get("rank"), places)
        return parts

    def _split(
        self, chunk: list[Row], part: Part
    ) -> Iterator[tuple[Table, list[Row], dict[str, list[Any]]]]:
        """Each table's rows, and their values by column."""
        if steps := _of(chunk, "step"):
            columns = _columns(steps, _STEP_VALUES)
            for prefix, key in ((_RATE, "learning_rates"), (_PHASE, "phase_seconds")):
                columns |= {prefix + name: v for name, v in _nested(steps, key).items()}
            yield self.steps, steps, columns
        if samples := _of(chunk, "sample", "end"):
            yield self.samples, samples, _columns(samples, SAMPLED)
        if measured := _of(chunk, "layers"):
            yield self.layers, measured, layers.columns_of(measured, part.opening)
        for key, tables in (("values", self.custom), ("learning_rates", self.later_rates)):
            by_name: dict[str, list[Row]] = defaultdict(list)
            for row in _of(chunk, "scalars"):
                for name in row.get(key, ()):
                    by_name[name].append(row)
            for name, own in by_name.items():
                yield tables[name], own, {"value": [row[key][name] for row in own]}

    def columns(self) -> dict[str, Callable[[], Column]]:
        """The job's values at each of `steps.steps`. Each is worked out when it is asked for."""
        table = self.steps

        def rate(amount: Callable[[str], Column], name: str, key: str) -> Column:
            sums = {name: amount(name), f"{name} seconds": table.mean("step_seconds")}
            result: Column = rates(sums.get, table.mean("peak_flops"))[key]
            return result

        def nonfinite_steps() -> Column:
            so_far = np.cumsum(~np.isfinite(table.mean("loss").filled(0)))
            return np.ma.masked_array(so_far, so_far == 0)

        columns: dict[str, Callable[[], Column]] = {
            "loss": partial(table.mean, "loss"),
            "loss_max": partial(table.highest, "loss"),
            "nonfinite_steps": nonfinite_steps,
            "grad_norm": partial(table.highest, "grad_norm"),
            "loss_scale": partial(table.mean, "loss_scale"),
            "skipped": partial(table.highest, "skipped"),
            "step_seconds": partial(table.mean, "step_seconds"),
            "tokens": partial(table.total, "tokens"),
            "padding_tokens": partial(table.total, "padding_tokens"),
            "samples": partial(table.total, "samples"),
            "tokens_per_second": partial(rate, table.total, "tokens", "tokens_per_second"),
            "samples_per_second": partial(rate, table.total, "samples", "samples_per_second"),
            "device_tokens_per_second": partial(rate, table.mean, "tokens", "tokens_per_second"),
            "device_flops_per_second": partial(rate, table.mean, "flops", "flops_per_second"),
            "mfu": partial(rate, table.mean, "flops", "mfu"),
        }
        for name in table.names:
            if name.startswith(_RATE):
                columns[name] = partial(table.mean, name)
        return columns

    def phases(self) -> dict[str, Callable[[], Any]]:
        """Each phase's seconds since the step before, as the mean over ranks."""
        names = [name for name in self.steps.names if name.startswith(_PHASE)]
        return {name.removeprefix(_PHASE): partial(self.steps.per_rank, name) for name in names}


class History(Curves):
    """A whole run. Its own curves are those since it last started over from step 1."""

    def __init__(self, source: Source, reader: SegmentReader) -> None:
        super().__init__(source.run_id)
        self.source = source
        passes = _passes(source.attempts)
        # No checkpoint ties their steps to the later ones, which so do not replace them.
        self.abandoned = [Curves(source.run_id) for _ in passes[1:]]
        numbers = {process: n for n, attempt in enumerate(source.attempts) for process in attempt}
        parts: dict[Process, Part] = {}
        watch = LifetimeWatch(source)
        all_curves = list(zip(self.passes, passes, strict=True))
        for rank in source.ranks:
            for curves, own in all_curves:
                if processes := [process for process in rank if numbers[process] in own]:
                    rows = watch.rows(processes, reader)
                    read = curves.add_rank(rows, [numbers[process] for process in processes])
                    parts.update(zip(processes, read, strict=True))
        for curves, own in all_curves:
            curves.attempts = [[parts[process] for process in source.attempts[n]] for n in own]
            curves.parts = [
                max(attempt, key=lambda part: part.steps) for attempt in curves.attempts
            ]
        self.lifetime = watch.finish()

    @property
    def passes(self) -> list[Curves]:
        """Oldest first."""
        return [*self.abandoned, self]

    @property
    def all_parts(self) -> list[Part]:
        return [part for curves in self.passes for part in curves.parts]


def _passes(attempts: list[Attempt]) -> list[range]:
    """The attempts' numbers, cut wherever the run has started over from step 1."""
    firsts = [(n, step) for n, a in enumerate(attempts) if (step := first_step_of(a)) is not None]
    cuts = [0, *(number for number, step in firsts[1:] if step == 1), len(attempts)]
    return [range(*bounds) for bounds in pairwise(cuts)]


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    """Rows of one process at a time. Columns are far quicker to fill in bulk."""
    chunk: list[Row] = []
    for row in rows:
        if chunk and (len(chunk) == _CHUNK or row["type"] == "run"):
            yield chunk
            chunk = []
        chunk.append(row)
    if chunk:
        yield chunk


def _of(rows: list[Row], *kinds: str) -> list[Row]:
    return [row for row in rows if row["type"] in kinds]


def _columns(rows: list[Row], names: Iterable[str]) -> dict[str, list[Any]]:
    present = set[str]().union(*rows)
    return {name: [row.get(name) for row in rows] for name in names if name in present}


def _nested(rows: list[Row], key: str) -> dict[str, list[Any]]:
    inner = [row.get(key, {}) for row in rows]
    return _columns(inner, sorted(set[str]().union(*inner)))
