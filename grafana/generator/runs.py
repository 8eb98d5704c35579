"""The board of all runs."""

from __future__ import annotations

from typing import Any

from grafana.generator.board import alerts, board, link
from grafana.generator.panels import STATUS_NAMES, Column, Panel, graph, stat, table
from grafana.generator.queries import NAMESPACE, last
from otel_train.rollups import ETA, GOODPUT, RANKS, STATUS, Status, rollup


def _all(name: str, *more: str) -> str:
    return f"{name}{{{', '.join([NAMESPACE, *more])}}}"


def _row(expression: str) -> str:
    return f"max by (namespace, run_id) ({expression})"


def build() -> dict[str, Any]:
    status, running = _all(STATUS), _all(RANKS, 'state="running"')
    step = last(_all(rollup("global_step", "max")))
    tokens, mfu = _all(rollup("tokens_per_second", "sum")), _all(rollup("mfu", "avg"))
    live = f"({status} >= bool {Status.STARTING.value}) * ({status} < bool {Status.STALLED.value})"
    runs = table(
        "Runs",
        "Every run seen in the time range, those in trouble first. Rates are for running runs. "
        "Goodput is the share of wall time spent in steps since the run's processes started.",
        {"run_id": "Run", "namespace": "Namespace"},
        [
            Column("Status", _row(last(status)), mapping=STATUS_NAMES),
            Column("Ranks running", f"{_row(running)} or 0 * {_row(status)}"),
            Column("Step", _row(step), "locale"),
            Column(
                "Progress",
                _row(f"{step} / {last(_all(rollup('target_steps', 'max')))}"),
                "percentunit",
                1,
            ),
            Column("ETA", _row(_all(ETA)), "s", 1),
            Column("Loss", _row(last(_all(rollup("loss_mean", "avg")))), decimals=3),
            Column("Tokens/s", _row(tokens), "sishort", 1),
            Column("MFU", _row(mfu), "percentunit", 1),
            Column("Goodput", _row(last(_all(GOODPUT))), "percentunit", 1),
        ],
        absent="No run in this time range. Are the recording rules loaded?",
        widths={"Run": 280},
        links={"Run": ("Open this run", link("run", run="Run"))},
    )
    panels: list[Panel] = [
        stat("Runs training", "Starting, stepping, in eval or saving.", f"sum({live})").span(6),
        stat(
            "Runs in trouble",
            "Stalled, failed, vanished or short of ranks, in the last hour.",
            f"sum({status} >= bool {Status.STALLED.value})",
            steps=((None, "green"), (1, "red")),
        ).span(6),
        stat("Ranks running", "Over all runs.", f"sum({running})", "locale").span(6),
        stat("Tokens/s", "Over all runs that count tokens.", f"sum({tokens})", "sishort").span(6),
        runs.span(24).height(9),
        alerts(NAMESPACE, with_run=True).span(24).height(6),
        graph(
            "Tokens/s",
            "The ten fastest runs.",
            {"{{run_id}}": f"topk(10, {tokens})"},
            "sishort",
        )
        .min(0)
        .span(12),
        graph(
            "MFU",
            "The ten least efficient runs.",
            {"{{run_id}}": f"bottomk(10, {mfu})"},
            "percentunit",
        )
        .min(0)
        .span(12),
    ]
    return board("runs", "Runs", "The state and progress of every run.", panels)
