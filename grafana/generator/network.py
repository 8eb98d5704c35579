"""The panels of the hosts' network errors."""

from __future__ import annotations

from deploy.generator.network import HIGHEST, STANDING_OUT, SUSPECT
from deploy.generator.promql import MACHINE
from grafana.generator.board import MACHINE_LABELS
from grafana.generator.panels import Column, Panel, graph, table, verdicts
from grafana.generator.queries import highest, last, of_run
from otel_train.core.network import LINK_DROP, OUT_OF_ORDER, PORT_ERROR, RETRANSMISSION

_KINDS = {
    LINK_DROP: "InfiniBand link drops",
    PORT_ERROR: "InfiniBand errors",
    RETRANSMISSION: "TCP retransmissions",
    OUT_OF_ORDER: "TCP out of order",
}


def panels() -> list[Panel]:
    counts = f"max_over_time({of_run(STANDING_OUT)}[$__range])"
    rows = f"round(topk by (kind) (5, max by (kind, {MACHINE}) ({counts})))"
    named = f"0 * {rows} + 1 and on ({MACHINE}) {last(of_run(SUSPECT))} or 0 * {rows}"
    lines = {
        text: f"round(max({highest(of_run(HIGHEST, f'kind={kind!r}'))}))"
        for kind, text in _KINDS.items()
    }
    return [
        graph(
            "Network errors",
            "On the host that has the most, within the rules' window. A few TCP retransmissions "
            "are usual.",
            lines,
            "short",
            absent="unknown: no host reports its counters",
        )
        .min(0)
        .span(10),
        table(
            "Hosts with network errors",
            "Those that had far more than the rest, with their highest count in one window. A "
            "healthy host counts TCP errors too if its peer's link is bad.",
            {**MACHINE_LABELS, "kind": "Kind"},
            [
                Column(
                    "At fault",
                    named,
                    mapping=verdicts(("not shown", "transparent"), ("this node", "red")),
                ),
                Column("Count", rows, "locale"),
            ],
            absent="No host stands out in this time range",
            words={"Kind": _KINDS},
        )
        .span(14)
        .height(7),
    ]
