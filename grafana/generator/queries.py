"""Selectors that follow the boards' variables."""

from __future__ import annotations

from collections.abc import Callable

from deploy.generator import promql
from deploy.generator.incidents import NEW_INCIDENTS, OPEN_INCIDENTS
from otel_train.core.catalogue import BY_FIELD
from otel_train.core.rollups import rollup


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


def of_runs(name: str, *more: str) -> str:
    """For every run of the chosen namespaces."""
    return f"{name}{{{', '.join([NAMESPACE, *more])}}}"


def per_run(expression: str) -> str:
    return f"max by (namespace, run_id) ({expression})"


def each_rank(field: str, test: str = "", *more: str) -> str:
    """A metric of the newest process of each chosen rank, where its value passes `test`."""
    chosen, same = of_ranks(promql.series(field), *more), promql.same_process(BY_FIELD[field].by)
    return f"({chosen}{test} unless {same}{of_ranks(promql.REPLACED)})"


def if_chosen(label: str) -> str:
    """Matches nothing while the label's variable says All."""
    return f"{label}=`${{{label}:text}}`"


def one_rank(name: str) -> str:
    """There is never a line for each rank."""
    return f"max({highest(of_run(name, if_chosen('rank')))})"


def _extreme(operation: str, selector: str) -> str:
    # At a short range there may be no sample between two points. `without` drops the metric's
    # name, by which the two halves would be two lines.
    return f"{operation} without () ({operation}_over_time({selector}[$__interval]) or {selector})"


def highest(selector: str) -> str:
    """At a long range a graph's points are far apart, and a spike between them must still show."""
    return _extreme("max", selector)


def lowest(selector: str) -> str:
    return _extreme("min", selector)


def last(selector: str) -> str:
    """The last value in the board's time range, which a run that has ended still has."""
    return f"last_over_time({selector}[$__range])"


def seen_incidents(over_time: Callable[[str], str]) -> str:
    """The ranks that only waited for a peer, or lost one, are not named."""
    own = (over_time(of_run(name, 'role!="effect"')) for name in (OPEN_INCIDENTS, NEW_INCIDENTS))
    effects = over_time(of_run(OPEN_INCIDENTS, 'role="effect"'))
    return " or ".join([*own, f"max without ({promql.WHO}) ({effects})"])
