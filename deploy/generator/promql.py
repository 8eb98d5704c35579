"""Pieces of PromQL that the rules share. `${name}` stands for one of the chart's thresholds."""

from __future__ import annotations

from collections.abc import Iterator

from otel_train.core.catalogue import BY_FIELD
from otel_train.core.rollups import CURRENT, STATUS, Status, rollup

# Each recorded series' name and expression, in the order in which they depend on each other.
Rules = Iterator[tuple[str, str]]

RUN = "namespace, run_id${keepLabels}"
# `node` and `pod` are Kubernetes' labels, and absent elsewhere.
MACHINE = "host, node, pod"
WHO = f"rank, {MACHINE}"
# Joins `train_run_info`, whose own labels vary by release, to a process's other series.
PROCESS = f"run_id, {WHO}, dp_rank, namespace, job, instance"
WINDOW = "${windowSeconds}s"
# A rank may be scraped in its last state only once, between two evaluations of the rules.
ENDING = "2m"
# How long a run that is gone keeps its status, and with it its alert.
MEMORY = "1h"
# For a figure that all ranks share: the first thousand ranks, and every hundredth after them.
WITNESS_RANKS = ".{1,3}|.*00"
WITNESSES = f'{{rank=~"{WITNESS_RANKS}"}}'

RUNNING = CURRENT + '{state="running"}'
NOT_RUNNING = "rank:train_run_start_time_seconds:not_running"
REPLACED = "rank:train_run_start_time_seconds:replaced"
START = rollup("start_time", "max")
LAST_STEP = rollup("last_step_time", "max")


def series(field: str) -> str:
    return BY_FIELD[field].prometheus_name


def same_process(*own_labels: str | None) -> str:
    """Matches on every label but a metric's own, since any other may tell two processes apart."""
    return f"ignoring ({labels}) " if (labels := ", ".join(filter(None, own_labels))) else ""


# These name the exceptions, of which there are mostly none: a join with every rank costs as much
# as reading the metric.
def current(expression: str, by: str | None = None) -> str:
    return f"{expression} unless {same_process(by)}{REPLACED}"


def running(expression: str, by: str | None = None) -> str:
    return f"{expression} unless {same_process(by)}{NOT_RUNNING}"


def remembered(name: str) -> str:
    return f"last_over_time({name}[{MEMORY}])"


def if_only_one(rows: str) -> str:
    """A clause that keeps the runs which have exactly one of these."""
    return f"and on ({RUN}) count by ({RUN}) ({rows}) == 1"


def labelled(expression: str, label: str, text: str) -> str:
    return f'label_replace({expression}, "{label}", "{text}", "", "")'


def with_labels(expression: str, labels: str, source: str, on: str) -> str:
    """Copies `labels` from the highest series of `source` that matches, where there is one."""
    found = f"group by ({on}, {labels}) (topk by ({on}) (1, {source}))"
    return (
        f"(({expression}) * on ({on}) group_left ({labels}) {found}\nor on ({on}) ({expression}))"
    )


def rise(name: str) -> str:
    """How much a count rose in the window, where it did. `increase` misses a first sample."""
    earlier = f"{name} offset {WINDOW}"
    return f"{name} - {earlier} > 0 or {name} < {earlier} or ({name} unless {earlier})"


def status_is(first: Status, last: Status | None = None) -> str:
    if last is None:
        return f"{STATUS} == {first.value}"
    return f"{STATUS} >= {first.value} <= {last.value}"
