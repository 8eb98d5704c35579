"""Pieces of PromQL that the rules share. `${name}` stands for one of the chart's thresholds."""

from __future__ import annotations

from otel_train.catalogue import BY_FIELD
from otel_train.rollups import CURRENT, STATUS, Status

RUN = "namespace, run_id${keepLabels}"
# `dp_rank` tells a process's series from those that it published before it knew its layout.
PROCESS = "run_id, rank, dp_rank, host, namespace, job, instance"
WINDOW = "${windowSeconds}s"

RUNNING = CURRENT + '{state="running"}'
NOT_RUNNING = "rank:train_run_start_time_seconds:not_running"
REPLACED = "rank:train_run_start_time_seconds:replaced"


def series(field: str) -> str:
    return BY_FIELD[field].prometheus_name


# These name the exceptions, of which there are mostly none: a join with every rank costs as much
# as reading the metric.
def current(expression: str) -> str:
    return f"{expression} unless on ({PROCESS}) {REPLACED}"


def running(expression: str) -> str:
    return f"{expression} unless on ({PROCESS}) {NOT_RUNNING}"


def rise(name: str) -> str:
    """How much a count rose in the window, where it did. `increase` misses a first sample."""
    earlier = f"{name} offset {WINDOW}"
    return f"{name} - {earlier} > 0 or {name} < {earlier} or ({name} unless {earlier})"


def status_is(first: Status, last: Status | None = None) -> str:
    if last is None:
        return f"{STATUS} == {first.value}"
    return f"{STATUS} >= {first.value} <= {last.value}"
