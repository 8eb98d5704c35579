"""A run's logs, merged over its ranks and restarts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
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
        for row in rows:
            kind = row["type"]
            if kind == "run":
                parts.append(Part(row, row["at"]))
            part, index = parts[-1], len(parts) - 1
            part.ended_at = max(part.ended_at, row["at"])
            if kind == "step":
                tables[self.steps].add(row["global_step"], index, _step_values(row, part))
            elif kind == "scalars":
                for key, named in (("values", self.custom), ("learning_rates", self.later_rates)):
                    for name, value in row.get(key, {}).items():
                        tables[named[name]].add(row["global_step"], index, [("value", value)])
            elif kind == "info":
                part.opening = {**part.opening, **row, "at": part.opening["at"]}
            elif kind in ("sample", "end"):
                step = int(number(row.get("global_step")) or 0)
                tables[self.samples].add(step, index, [(n, row.get(n)) for n in SAMPLED])
                part.state = row.get("state")
                _catch_up(part.phase_seconds, row)
        lives = [(part.opening["at"], part.ended_at, part.world_size) for part in parts]
        for table, own in tables.items():
            table.merge(own, lives)
        return parts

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


def _step_values(row: Row, part: Part) -> list[tuple[str, Any]]:
    if part.first_step is None:
        part.first_step = int(row["global_step"])
    part.steps += 1
    values = [(name, row[name]) for name in _STEP_VALUES if name in row]
    for group, rate in row.get("learning_rates", {}).items():
        values.append((_RATE + group, rate))
    for phase, seconds in row.get("phase_seconds", {}).items():
        values.append((_PHASE + phase, seconds))
        part.phase_seconds[phase] += seconds if type(seconds) is float else number(seconds) or 0
    return values


def _catch_up(seconds: dict[str, float], row: Row) -> None:
    """An `end` row also has the time after the last step."""
    if row["type"] == "end":
        for phase, total in row.get("total_phase_seconds", {}).items():
            seconds[phase] = max(seconds[phase], number(total) or 0)
