"""A run's logs, merged over its ranks and restarts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from otel_train.runlog.reading import Listener, LogError, Source, number, read_rank
from otel_train.runlog.rows import SAMPLED, Row
from otel_train.runlog.table import RankRows, Table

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
    ended_at: float
    state: str | None = None
    first_step: int | None = None
    steps: int = 0
    phase_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def world_size(self) -> int:
        return int(number(self.opening.get("info", {}).get("world_size")) or 1)

    def follow(self, rows: list[Row]) -> None:
        self.ended_at = max(self.ended_at, *[row["at"] for row in rows])
        if (steps := _of(rows, "step")) and self.first_step is None:
            self.first_step = int(steps[0]["global_step"])
        self.steps += len(steps)
        for phase, seconds in _nested(steps, "phase_seconds").items():
            self.phase_seconds[phase] += sum([s for s in seconds if type(s) in (float, int)])
        for row in _of(rows, "info"):
            self.opening = {**self.opening, **row, "at": self.opening["at"]}
        for row in _of(rows, "end"):  # which also has the time after the last step
            self.state = row.get("state")
            for phase, total in row.get("total_phase_seconds", {}).items():
                self.phase_seconds[phase] = max(self.phase_seconds[phase], number(total) or 0)


class History:
    def __init__(self, source: Source, listener: Listener) -> None:
        self.source = source
        self.steps = Table(highest=("loss", "grad_norm", "skipped"))
        self.samples = Table(highest=SAMPLED)
        self.custom: dict[str, Table] = defaultdict(Table)
        self.later_rates: dict[str, Table] = defaultdict(Table)
        by_rank = [self._read(read_rank(paths, listener)) for paths in source.files.values()]
        self.ranks = [parts for parts in by_rank if parts]
        if not self.ranks:
            raise LogError(f"the logs in {source.folder} are empty")
        # The processes of the rank that has seen the most restarts.
        self.parts = max(self.ranks, key=len)
        self.opening = self.parts[-1].opening
        self.run_id: str = self.opening["labels"]["run_id"]

    def _read(self, rows: Iterator[Row]) -> list[Part]:
        parts: list[Part] = []
        tables: dict[Table, RankRows] = defaultdict(RankRows)
        for chunk in _chunks(rows):
            if chunk[0]["type"] == "run":
                parts.append(Part(chunk[0], chunk[0]["at"]))
            parts[-1].follow(chunk)
            for table, own, columns in self._split(chunk):
                steps = [number(row.get("global_step")) or 0 for row in own]
                tables[table].add(steps, len(parts) - 1, columns)
        lives = [(part.opening["at"], part.ended_at, part.world_size) for part in parts]
        for table, rank_rows in tables.items():
            table.merge(rank_rows, lives)
        return parts

    def _split(self, chunk: list[Row]) -> Iterator[tuple[Table, list[Row], dict[str, list[Any]]]]:
        """Each table's rows, and their values by column."""
        if steps := _of(chunk, "step"):
            columns = _columns(steps, _STEP_VALUES)
            for prefix, key in ((_RATE, "learning_rates"), (_PHASE, "phase_seconds")):
                columns |= {prefix + name: v for name, v in _nested(steps, key).items()}
            yield self.steps, steps, columns
        if samples := _of(chunk, "sample", "end"):
            yield self.samples, samples, _columns(samples, SAMPLED)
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

        def rate(amount: Callable[[str], Column], name: str) -> Column:
            result: Column = amount(name) / table.mean("step_seconds")
            return result

        columns: dict[str, Callable[[], Column]] = {
            "loss": partial(table.mean, "loss"),
            "loss_max": partial(table.highest, "loss"),
            "grad_norm": partial(table.highest, "grad_norm"),
            "loss_scale": partial(table.mean, "loss_scale"),
            "skipped": partial(table.highest, "skipped"),
            "step_seconds": partial(table.mean, "step_seconds"),
            "tokens": partial(table.total, "tokens"),
            "padding_tokens": partial(table.total, "padding_tokens"),
            "samples": partial(table.total, "samples"),
            "tokens_per_second": partial(rate, table.total, "tokens"),
            "samples_per_second": partial(rate, table.total, "samples"),
            "device_tokens_per_second": partial(rate, table.mean, "tokens"),
            "device_flops_per_second": partial(rate, table.mean, "flops"),
            "mfu": lambda: rate(table.mean, "flops") / table.mean("peak_flops"),
        }
        for name in table.names:
            if name.startswith(_RATE):
                columns[name] = partial(table.mean, name)
        return columns

    def phases(self) -> dict[str, Callable[[], Any]]:
        """Each phase's seconds since the step before, as the mean over ranks."""
        names = [name for name in self.steps.names if name.startswith(_PHASE)]
        return {name.removeprefix(_PHASE): partial(self.steps.per_rank, name) for name in names}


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
