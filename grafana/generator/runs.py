"""The board of all runs."""

from __future__ import annotations

from typing import Any

from deploy.generator.recording import NOT_FINITE
from grafana.generator import failures, lifetime
from grafana.generator.board import RUN_LINK, alerts, board
from grafana.generator.panels import STATUS_NAMES, Column, Panel, graph, stat, table
from grafana.generator.queries import NAMESPACE, last, of_runs, per_run
from otel_train.core.rollups import ETA, GOODPUT, RANKS, STATUS, Status, rollup


def build() -> dict[str, Any]:
    status, running = of_runs(STATUS), of_runs(RANKS, 'state="running"')
    step = last(of_runs(rollup("global_step", "max")))
    tokens, mfu = of_runs(rollup("tokens_per_second", "sum")), of_runs(rollup("mfu", "avg"))
    loss = f"{last(of_runs(rollup('loss_mean', 'avg')))} unless {last(of_runs(NOT_FINITE))} == 1"
    live = f"({status} >= bool {Status.STARTING.value}) * ({status} < bool {Status.STALLED.value})"
    runs = table(
        "Runs",
        "Every run seen in the time range, those in trouble first. Rates are for running runs. "
        "The loss is the last one seen, and unknown if that was not finite. "
        "Goodput is the share of wall time spent in steps since the run's processes started.",
        {"run_id": "Run", "namespace": "Namespace"},
        [
            Column("Status", per_run(last(status)), mapping=STATUS_NAMES),
            Column("Ranks running", f"{per_run(running)} or 0 * {per_run(status)}"),
            Column("Step", per_run(step), "locale"),
            Column(
                "Progress",
                per_run(f"{step} / {last(of_runs(rollup('target_steps', 'max')))}"),
                "percentunit",
                1,
            ),
            Column("ETA", per_run(of_runs(ETA)), "s", 1),
            Column("Loss", per_run(loss), decimals=3),
            Column("Tokens/s", per_run(tokens), "sishort", 1),
            Column("MFU", per_run(mfu), "percentunit", 1),
            Column("Goodput", per_run(last(of_runs(GOODPUT))), "percentunit", 1),
        ],
        absent="No run in this time range. Are the recording rules loaded?",
        widths={"Run": 280},
        links=RUN_LINK,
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
        failures.of_all_runs().span(24).height(6),
        *failures.nodes(),
        lifetime.of_namespaces().span(24).height(5),
        lifetime.of_all_runs().span(24).height(7),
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
