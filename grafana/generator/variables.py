"""The pickers at the top of every board."""

from __future__ import annotations

from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.models import dashboard as model

from deploy.generator.blame import FAILURES
from deploy.generator.promql import WITNESSES
from grafana.generator.panels import SOURCE
from grafana.generator.queries import figure, last, matches, of_run, of_runs
from otel_train.core.rollups import CURRENT, STATUS

# A board hides those that it does not use, and hands them on to the next board.
_HIDDEN = {"runs": ("run", "host", "rank"), "run": ("host", "rank"), "ranks": ("price",)}
_HIDDEN["memory"] = ("price",)


def _picker(name: str, label: str, expression: str) -> Any:
    """By a query. With Prometheus's series API, Grafana's `label_values` puts double quotes in
    place of backticks, and finds no series that lacks a label to match, such as `namespace`.
    """
    order = model.VariableSort  # Grafana 13.0 drops the natural and the case-insensitive orders
    variable = (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(SOURCE)
        .query(f"query_result(group by ({label}) ({expression}))")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(order.NUMERICAL_ASC if label == "rank" else order.ALPHABETICAL_ASC)
        .allow_custom_value(False)
        # A backtick would end the string that the value is put in.
        .regex(rf'/^\{{{label}="([^`]*)"\}} /')
    )
    everything = model.VariableOption(text="All", value="$__all")
    return (
        variable
        if name == "run"
        else variable.include_all(True).all_value(".*").current(everything)
    )


def _ranks(*more: str) -> str:
    """All of a run that reports. Of one that has ended, not so many that a long range is slow."""
    earlier = last(of_run(CURRENT, WITNESSES[1:-1], *more)), last(of_run(FAILURES, *more))
    return " or ".join([of_run(CURRENT, *more), *earlier])


def variables(board: str) -> list[Any]:
    default = model.VariableOption(text="default", value="default")
    found = {
        "datasource": dashboard.DatasourceVariable("datasource")
        .label("Data source")
        .type("prometheus")
        .current(default),
        "namespace": _picker("namespace", "namespace", last(STATUS)),
        "run": _picker("run", "run_id", last(of_runs(STATUS))),
        "host": _picker("host", "host", _ranks()),
        "rank": _picker("rank", "rank", _ranks(matches("host", "host"))),
        "price": dashboard.TextBoxVariable("price")
        .label("Price of a GPU-hour")
        .description("A number, in any currency. The board then shows what the time has cost.")
        .default_value(""),
    }
    if board == "run":
        found["scalar"] = _picker("scalar", "name", last(figure("custom", "avg"))).multi(True)
    for name in _HIDDEN[board]:
        found[name].hide(model.VariableHide.HIDE_VARIABLE)
    return list(found.values())
