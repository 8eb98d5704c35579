"""Replays merged runs to CSV, TensorBoard and W&B."""

from __future__ import annotations

import csv
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from otel_train.core.memory import PARTS
from otel_train.core.timestamps import timestamp
from otel_train.runlog.downsample import Reading
from otel_train.runlog.offline import layers
from otel_train.runlog.offline.history import Curves, History
from otel_train.runlog.offline.table import Table
from otel_train.runlog.rows import SAMPLED, safe_name
from otel_train.runlog.sinks.tensorboard import EventFile
from otel_train.runlog.sinks.wandb import OwnRun

Advance = Callable[[int], object]
_BATCH = 2000


def _columns(history: Curves) -> list[tuple[Table, bool, dict[str, Any]]]:
    """Each table, whether it holds a custom scalar, and those of its columns that have values."""
    steps = {name: make() for name, make in history.columns().items()}
    steps |= {f"{phase}_seconds": make() for phase, make in history.phases().items()}
    groups = [
        (history.steps, False, {"at": history.steps.mean("at"), **steps}),
        (history.samples, False, {name: history.samples.highest(name) for name in SAMPLED}),
        *(
            (t, False, {f"learning_rate/{g}": t.mean("value")})
            for g, t in history.later_rates.items()
        ),
        (
            history.memory.table,
            False,
            {f"memory/{p}_bytes": history.memory.table.mean(p) for p in PARTS},
        ),
        *(
            (
                history.layers,
                False,
                {
                    f"layer_{kind}/{layer}": norm
                    for layer, norm in layers.norms(history.layers, kind).items()
                },
            )
            for kind in layers.KINDS
        ),
        *((t, True, {name: t.mean("value")}) for name, t in history.custom.items()),
    ]
    return [
        (table, custom, {n: c for n, c in columns.items() if not hasattr(c, "count") or c.count()})
        for table, custom, columns in groups
    ]


def _entries(
    table: Table, custom: bool, columns: dict[str, Any]
) -> Iterator[tuple[int, bool, Any]]:
    for start in range(0, len(table.steps), _BATCH):
        chunk = slice(start, start + _BATCH)
        lists = [column[chunk].tolist() for column in columns.values()]
        for step, *values in zip(table.steps[chunk].tolist(), *lists, strict=True):
            yield (
                step,
                custom,
                {n: v for n, v in zip(columns, values, strict=True) if v is not None},
            )


def _readings(history: Curves, advance: Advance) -> Iterator[Reading]:
    entries = heapq.merge(*(_entries(*group) for group in _columns(history)), key=lambda e: e[0])
    at = history.parts[0].opening["at"]
    for step, group in itertools.groupby(entries, lambda entry: entry[0]):
        own: dict[str, float] = {}
        custom: dict[str, float] = {}
        for _, is_custom, values in group:
            (custom if is_custom else own).update(values)
        advance("at" in own)
        at = own.pop("at", at)
        if own or custom:
            yield Reading(step, at, own, custom)


def to_csv(histories: Sequence[History], file: IO[str], advance: Advance) -> None:
    passes = [(curves, curves is not history) for history in histories for curves in history.passes]
    names = {
        (f"custom/{name}" if custom else name): None
        for curves, _ in passes
        for _, custom, columns in _columns(curves)
        for name in columns
        if custom or name != "at"
    }
    if any(history.abandoned for history in histories):
        names["abandoned"] = None
    writer = csv.writer(file)
    writer.writerow(["run_id", "global_step", "time", *map(_as_text, names)])
    for curves, is_abandoned in passes:
        for step, at, own, custom in _readings(curves, advance):
            values = own | {f"custom/{name}": value for name, value in custom.items()}
            values["abandoned"] = int(is_abandoned)
            writer.writerow([_as_text(curves.run_id), step, timestamp(at), *map(values.get, names)])


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return "'" + cell if cell.lstrip()[:1] in ("=", "+", "-", "@") else cell


def _named(histories: Sequence[History]) -> Iterator[tuple[str, Curves]]:
    """For outputs that hold one value for each step, where an abandoned pass is a run apart."""
    for history in histories:
        for number, curves in enumerate(history.abandoned, 1):
            yield f"{history.run_id}-abandoned-{number}", curves
        yield history.run_id, history


def to_tensorboard(histories: Sequence[History], folder: Path, advance: Advance) -> None:
    taken: list[str] = []
    for title, history in _named(histories):
        name = safe_name(title)
        file = EventFile(folder / (f"{name}-{taken.count(name) + 1}" if name in taken else name))
        taken.append(name)
        readings = _readings(history, advance)
        while batch := list(itertools.islice(readings, _BATCH)):
            file.write(batch)


def to_wandb(histories: Sequence[History], folder: Path, advance: Advance) -> None:
    import wandb

    for title, history in _named(histories):
        opening = {**history.opening, "labels": {**history.opening["labels"], "run_id": title}}
        # No output or metrics of this machine, which did not train.
        settings = wandb.Settings(console="off", silent=True, x_disable_stats=True)
        run = OwnRun(opening, {"dir": str(folder), "settings": settings})
        run.write(_readings(history, advance))
        run.finish(history.state or "lost")
