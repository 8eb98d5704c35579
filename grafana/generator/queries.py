"""Selectors that follow the boards' variables."""

from __future__ import annotations

from deploy.generator import promql
from otel_train.rollups import rollup


def matches(label: str, variable: str) -> str:
    # A raw string, since Grafana's own escaping lets a double quote in a value end the string.
    return f"{label}=~`${{{variable}:regex}}`"


NAMESPACE = matches("namespace", "namespace")
RUN = f"{NAMESPACE}, {matches('run_id', 'run')}"
RANKS = f"{RUN}, {matches('host', 'host')}, {matches('rank', 'rank')}"


def of_run(name: str, *more: str) -> str:
    return f"{name}{{{', '.join([RUN, *more])}}}"


def figure(field: str, operation: str) -> str:
    return of_run(rollup(field, operation))


def of_ranks(name: str, *more: str) -> str:
    """For the chosen hosts and ranks."""
    return f"{name}{{{', '.join([RANKS, *more])}}}"


def each_rank(field: str, *more: str) -> str:
    """A metric of the newest process of each chosen rank."""
    chosen = of_ranks(promql.series(field), *more)
    return f"({chosen} unless on ({promql.PROCESS}) {of_ranks(promql.REPLACED)})"


def one_rank(name: str) -> str:
    """Matches nothing while the rank variable says All, so there is never a line per rank."""
    return f"max({of_run(name, 'rank=`${rank:text}`')})"


def last(selector: str) -> str:
    """The last value in the board's time range, which a run that has ended still has."""
    return f"last_over_time({selector}[$__range])"
