"""Pieces of PromQL that the rules share. `${name}` stands for one of the chart's thresholds."""

from __future__ import annotations

from otel_train.catalogue import BY_FIELD
from otel_train.rollups import CURRENT, STATUS, Status

RUN = "namespace, run_id${keepLabels}"
# `dp_rank` tells a process's series from those that it published before it knew its layout.
PROCESS = "run_id, rank, dp_rank, host, namespace, job, instance"
WINDOW = "${windowSeconds}s"

RUNNING = CURRENT + '{state="running"}'


def series(field: str) -> str:
    return BY_FIELD[field].prometheus_name


def current(expression: str) -> str:
    return f"{expression} and on ({PROCESS}) {CURRENT}"


def running(expression: str) -> str:
    return f"{expression} and on ({PROCESS}) {RUNNING}"


def rise(field: str) -> str:
    """How much a counter rose in the window, where it did. `increase` misses a first sample."""
    name = series(field)
    return (
        f"increase({name}[{WINDOW}]) > 0\nor (max_over_time({name}[{WINDOW}]) > 0"
        f" unless last_over_time({name}[{WINDOW}] offset {WINDOW}))"
    )


def status_is(first: Status, last: Status | None = None) -> str:
    if last is None:
        return f"{STATUS} == {first.value}"
    return f"{STATUS} >= {first.value} <= {last.value}"
