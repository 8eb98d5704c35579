"""The tables of what went wrong in the time range, which outlast the ranks that it happened to."""

from __future__ import annotations

from deploy.generator.blame import FAILURES
from deploy.generator.incidents import NEW_INCIDENTS, OPEN_INCIDENTS
from deploy.generator.promql import WHO
from deploy.generator.recording import STRAGGLING
from grafana.generator.board import RANK_LABELS, RANK_LINK
from grafana.generator.panels import Column, Panel, table
from grafana.generator.queries import last, of_run, of_runs


def _first(selector: str) -> str:
    """One for each attempt. A later scrape may have shown that another rank went before it."""
    return f"bottomk by (namespace, run_id, attempt) (1, {last(selector)})"


def of_one_run() -> Panel:
    rows = f"max by (attempt, state, kind, place, {WHO}) (topk(20, {_first(of_run(FAILURES))}))"
    return table(
        "Who failed first",
        "A row for each attempt that failed. Lost is SIGKILL or a crash of the process. Silent is "
        "a host that stopped reporting, after which no step ended.",
        {"state": "How", "kind": "Kind", "place": "Place", **RANK_LABELS},
        [Column("When", f"1000 * {rows}", "dateTimeAsIso")],
        absent="No failure in this time range",
        widths={"Rank": 60, "How": 70, "Kind": 70, "Place": 320, "When": 170},
        links=RANK_LINK,
    )


def incidents() -> Panel:
    seen = " or ".join(last(of_run(name)) for name in (OPEN_INCIDENTS, NEW_INCIDENTS))
    rows = f"topk(20, topk by (kind) (6, max by (kind, place, {WHO}) ({seen})))"
    return table(
        "Incidents",
        "The latest of each kind, place and rank. Where over three ranks had it at once, none is "
        "named. otel-train why has the evidence.",
        {"kind": "Kind", "place": "Place", **RANK_LABELS},
        [Column("Seen", f"1000 * {rows}", "dateTimeAsIso")],
        absent="No incident in this time range",
        widths={"Rank": 60, "Kind": 110, "Seen": 170},
        links=RANK_LINK,
    )


def _by_node(expression: str) -> str:
    """Outside Kubernetes the host is the node."""
    named = f'label_replace({expression}, "machine", "$1", "host", "(.*)")'
    return f'label_replace({named}, "machine", "$1", "node", "(.+)")'


def _worst_nodes(title: str, description: str, events: str, total: Column, absent: str) -> Panel:
    runs = f"count by (machine) (group by (machine, namespace, run_id) ({events}))"
    columns = [total, Column("Runs", f"{runs} and {total.expression}")]
    return table(title, description, {"machine": "Node"}, columns, absent=absent).height(7)


def nodes() -> list[Panel]:
    failed = _by_node(_first(of_runs(FAILURES)))
    slow = _by_node(f"60 * count_over_time({of_runs(STRAGGLING)}[$__range:1m])")
    return [
        _worst_nodes(
            "Nodes that failed first",
            "How often an attempt's first failure was on this node, over all runs in the time "
            "range. One that fails in several runs is the one to drain.",
            failed,
            Column("Failures", f"topk(10, count by (machine) ({failed}))"),
            "No failure in this time range",
        ),
        _worst_nodes(
            "Nodes that straggled",
            "How long this node held a run's straggler, over all runs in the time range.",
            slow,
            Column("Time", f"topk(10, sum by (machine) ({slow}))", "s", 0),
            "No straggler in this time range",
        ),
    ]
