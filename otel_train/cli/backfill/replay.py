"""Plays a rank's rows back as the snapshots that it would have served at regular times."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from otel_train.aggregate.steps import StepTotals
from otel_train.core.records import STATES, Snapshot, StepRecord
from otel_train.runlog.offline.parser import number
from otel_train.runlog.rows import SAMPLED, STEP_NUMBERS, Row

_COUNTS = ("parameters", "trainable_parameters", "target_steps", "restarts")


def _finite(values: dict[str, Any]) -> dict[str, float]:
    numbers = {name: number(value) for name, value in values.items()}
    return {name: n for name, n in numbers.items() if n is not None and math.isfinite(n)}


class _Process:
    """One process of a rank, whose state is rebuilt from the rows of its log."""

    def __init__(self, opening: Row) -> None:
        self.seen_at = self._started_at = opening["at"]
        self.state = "running"
        self._described = opening
        self._steps = StepTotals()
        self._phases: Counter[str] = Counter()
        self._busy: dict[str, Any] = {}
        self._sampled: dict[str, Any] = {}
        self._named: dict[str, dict[str, Any]] = {"values": {}, "learning_rates": {}}

    def add(self, row: Row) -> None:
        kind, self.seen_at = row["type"], max(self.seen_at, row["at"])
        for key, latest in self._named.items():
            latest.update(row.get(key, {}))
        if kind == "info":
            self._described = row
        elif kind == "step":
            numbers: dict[str, Any] = {name: number(row.get(name)) for name in STEP_NUMBERS}
            step = int(row["global_step"])
            self._steps.add(StepRecord(0, step, row["at"], skipped="skipped" in row, **numbers))
            self._phases.update(_finite(row.get("phase_seconds", {})))
            for name in ("busy_seconds", "busy_outside_graphs_seconds"):
                if numbers[name] is not None:  # a rank has one of the two at a time
                    self._busy = {name: sum(self._busy.values()) + numbers[name]}
        elif kind in ("sample", "end"):
            ratios = {"resource_used_ratios": _finite(row.get("resource_used_ratios", {}))}
            self._sampled = {**_finite({name: row.get(name) for name in SAMPLED}), **ratios}
            if (age := number(row.get("checkpoint_age"))) is not None:
                self._sampled["last_checkpoint_time"] = row["at"] - age
            self.state = row["state"] if row.get("state") in STATES else self.state

    def snapshot(self, at: float) -> Snapshot:
        row, last = self._described, self._steps.last
        counts: dict[str, Any] = _finite({name: row.get(name) for name in _COUNTS})
        return Snapshot(
            labels={name: str(text) for name, text in row["labels"].items()},
            info={name: str(text) for name, text in row.get("info", {}).items()},
            layout_settled=True,
            state=self.state,
            start_time=self._started_at,
            global_step=last.global_step if last else None,
            last_step_time=last.ended_at if last else None,
            phase_seconds=dict(self._phases),
            **self._busy,
            learning_rates=_finite(self._named["learning_rates"]),
            custom=_finite(self._named["values"]),
            **counts,
            **self._sampled,
            **self._steps.values(at, 0.0),
        )


def snapshots(rows: Iterable[Row], interval: int) -> Iterator[tuple[int, Snapshot]]:
    """At each multiple of `interval` in a process's life, and at the one after its last row."""
    process, due = None, 0
    for row in rows:
        if row["type"] == "run":
            if process is not None:
                yield due, process.snapshot(due)
                due += interval
            process = _Process(row)
            due = max(due, math.ceil(row["at"] / interval) * interval)
        elif process is not None:
            # A process writes a row every few seconds. A longer gap is a jump of its clock.
            if row["at"] - process.seen_at > 3600:
                due = max(due, math.ceil(row["at"] / interval) * interval)
            while due < row["at"]:
                yield due, process.snapshot(due)
                due += interval
            process.add(row)
    if process is not None:
        yield due, process.snapshot(due)
