"""Reads, in a rank that has resumed, what its own run log says of the starts before it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from otel_train.core.config import config_digest
from otel_train.core.resumes import JUDGED_STEPS, Past, Point, Trail, setup_of
from otel_train.runlog.offline.parser import LogError, count, number, parse
from otel_train.runlog.rows import Row

# Every rank reads its log at the same moment, so only the two ends of a long one are read.
_HEAD_BYTES = 1 << 18
_TAIL_BYTES = 1 << 22


def earlier_steps(path: Path, step: int, started_at: float) -> tuple[Past, list[Point]] | None:
    """The run up to that step, and the steps just after it. `started_at` is this start's time."""
    points: list[Point] = []
    described: list[Row] = []  # the last start to have stepped
    latest: list[Row] = []
    try:
        for row in _rows(path):
            if row["type"] == "run":
                if count(row["info"].get("pid")) == os.getpid() and row["at"] >= started_at - 0.002:
                    break
                latest = [row]
            elif row["type"] in ("info", "end"):
                latest.append(row)
            elif row["type"] == "step":
                while points and points[-1].step >= row["global_step"]:
                    points.pop()
                rates = {name: number(rate) for name, rate in row.get("learning_rates", {}).items()}
                points.append(Point.of(row["global_step"], rates, number(row.get("loss"))))
                described = latest
        states = [row.get("state") for row in described if row["type"] == "end"]
        described = [row for row in described if row["type"] != "end"]
        setup = setup_of(config_digest(described[0]["config"]), described[-1]["info"]["world_size"])
    except (AttributeError, LogError, LookupError, OSError, TypeError):
        return None
    trail = Trail()
    for point in points:
        if point.step <= step:
            trail.add(point)
    target = max(count(row.get("target_steps")) or 0 for row in described)
    repeated = [point for point in points if step < point.step <= step + JUDGED_STEPS]
    past = trail.past(target or None, setup)
    return past.revised(was_cut_short=states[-1:] != ["finished"]), repeated


def _rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        text = file.read(_HEAD_BYTES)
        if (tail := os.fstat(file.fileno()).st_size - _TAIL_BYTES) > _HEAD_BYTES:
            text += b"\n"
            file.seek(tail)
        text += file.read(_TAIL_BYTES)
    rows = (parse(line.decode(errors="replace"), path) for line in text.splitlines())
    yield from filter(None, rows)
