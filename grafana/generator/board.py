"""What the boards have in common: their frame, links and the list of firing alerts."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

from grafana.generator import queries
from grafana.generator.marks import marks
from grafana.generator.panels import STATUS_NAMES, Column, Panel, Row, stat, table
from grafana.generator.variables import variables
from otel_train.core.rollups import STATUS

TAG = "otel-train"
# A column whose label no row has is left out.
MACHINE_LABELS = {"host": "Host", "node": "Node", "pod": "Pod"}
RANK_LABELS = {"rank": "Rank", **MACHINE_LABELS}


def link(board: str, **cells: str) -> str:
    """To a board, with each variable set from the row's cell under the given heading."""
    values = {
        "datasource": "${datasource:percentencode}",
        "run": "${run:percentencode}",
        **{name: f"${{__data.fields.{cell}:percentencode}}" for name, cell in cells.items()},
    }
    settings = "&".join(f"var-{name}={value}" for name, value in values.items())
    kept = "${namespace:queryparam}&${price:queryparam}"
    return f"/d/{TAG}-{board}?{settings}&{kept}&${{__url_time_range}}"


RANK_LINK = {"Rank": ("This rank's memory and GPU", link("memory", rank="Rank"))}
RUN_LINK = {"Run": ("Open this run", link("run", run="Run"))}


def board(name: str, title: str, description: str, panels: Iterable[Panel | Row]) -> dict[str, Any]:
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
    )
    for variable in variables(name):
        builder.with_variable(variable)
    for mark in marks() if name != "runs" else ():
        builder.annotation(mark)
    for number, panel in enumerate(panels, 1):
        if isinstance(panel, Row):
            builder.with_row(panel.id(number))
        else:
            builder.with_panel(panel.id(number))
    result: dict[str, Any] = json.loads(JSONEncoder().encode(builder.build()))
    # The SDK's defaults: settings of interval variables on all, and links tucked into a menu.
    for variable in result["templating"]["list"]:
        for key in ("auto", "auto_min", "auto_count"):
            del variable[key]
    for drawn in result["panels"]:
        drawn.get("options", {}).pop("footer", None)  # which Grafana's table no longer has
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
        "The newest is first. docs/runbook.md has a section on each.",
        {"run_id": "Run", **labels} if with_run else labels,
        [Column("For", f"time() - {since} and ignoring (alertstate) {firing}", "s", 0)],
        absent="No alert is firing",
        descending=False,
        widths={"Rank": 70, "Severity": 90, "For": 90},
        links=RUN_LINK if with_run else RANK_LINK,
    )
