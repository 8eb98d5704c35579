"""What the boards have in common: variables, links and the list of firing alerts."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

from grafana.generator import queries
from grafana.generator.panels import SOURCE, STATUS_NAMES, Column, Panel, stat, table
from otel_train.rollups import CURRENT, STATUS

TAG = "otel-train"
RANK_LABELS = {"rank": "Rank", "host": "Host"}


def link(board: str, **variables: str) -> str:
    """To a board, with each variable set from the row's cell under the given heading."""
    values = {
        "datasource": "${datasource:percentencode}",
        "run": "${run:percentencode}",
        **{name: f"${{__data.fields.{cell}:percentencode}}" for name, cell in variables.items()},
    }
    settings = "&".join(f"var-{name}={value}" for name, value in values.items())
    return f"/d/{TAG}-{board}?{settings}&${{namespace:queryparam}}&${{__url_time_range}}"


RANK_LINK = {"Rank": ("This rank's memory and GPU", link("memory", rank="Rank"))}


def _variable(name: str, label: str, selector: str, *, single: bool = False) -> Any:
    variable = (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({selector}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
        .allow_custom_value(False)
        # A backtick would end the string that the value is put in.
        .regex("/^[^`]*$/")
    )
    everything = model.VariableOption(text="All", value="$__all")
    return variable if single else variable.include_all(True).all_value(".*").current(everything)


def board(name: str, title: str, description: str, panels: Iterable[Panel]) -> dict[str, Any]:
    # The overview uses only the first two, and hands the others on to the next board.
    hide = model.VariableHide.HIDE_VARIABLE
    run = _variable("run", "run_id", f"{STATUS}{{{queries.NAMESPACE}}}", single=True)
    host = _variable("host", "host", queries.of_run(CURRENT))
    rank = _variable("rank", "rank", queries.of_run(CURRENT, queries.matches("host", "host")))
    for variable in {"runs": (run, host, rank), "run": (host, rank)}.get(name, ()):
        variable.hide(hide)
    others = dashboard.DashboardLink("Boards").type(model.DashboardLinkType.DASHBOARDS).tags([TAG])
    builder = (
        dashboard.Dashboard(f"Training / {title}")
        .uid(f"{TAG}-{name}")
        .description(description)
        .tags([TAG])
        .readonly()
        .refresh("1m")
        .time("now-3h", "now")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.include_vars(True).keep_time(True))
        .with_variable(
            dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
        )
    )
    for variable in (_variable("namespace", "namespace", STATUS), run, host, rank):
        builder.with_variable(variable)
    for number, panel in enumerate(panels, 1):
        builder.with_panel(panel.id(number))
    result: dict[str, Any] = json.loads(JSONEncoder().encode(builder.build()))
    # The SDK's defaults: settings of interval variables on all, and links tucked into a menu.
    for variable in result["templating"]["list"]:
        for key in ("auto", "auto_min", "auto_count"):
            del variable[key]
    for drawn in result["panels"]:
        drawn["options"].pop("footer", None)  # which Grafana's table no longer has
    del result["links"][0]["placement"]
    return result


def status() -> Panel:
    description = "Stalled, failed, vanished and missing ranks each have an alert of their own."
    expression = f"max({queries.last(queries.of_run(STATUS))})"
    return stat("Status", description, expression).mappings([STATUS_NAMES])


def alerts(selector: str, *, with_run: bool) -> tables.Panel:
    firing = f'ALERTS{{alertname=~"Train.*", alertstate="firing", {selector}}}'
    since = f'ALERTS_FOR_STATE{{alertname=~"Train.*", {selector}}}'
    labels = {"alertname": "Alert", "severity": "Severity", **RANK_LABELS}
    return table(
        "Firing alerts",
        "docs/runbook.md has a section on each.",
        {"run_id": "Run", **labels} if with_run else labels,
        [Column("For", f"time() - {since} and ignoring (alertstate) {firing}", "s", 0)],
        absent="No alert is firing",
        widths={"Rank": 70, "Severity": 90, "For": 90},
        links={"Run": ("Open this run", link("run", run="Run"))} if with_run else RANK_LINK,
    )
