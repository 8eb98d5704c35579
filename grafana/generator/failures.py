"""The tables of what went wrong in the time range, which outlast the ranks that it happened to."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from deploy.generator.blame import FAILURES
from deploy.generator.ends import SILENT_HOSTS
from deploy.generator.network import SUSPECT
from deploy.generator.promql import LAST_STEP, MACHINE, WHO
from deploy.generator.recording import STRAGGLING
from grafana.generator.board import MACHINE_LABELS, RANK_LABELS, RANK_LINK, RUN_LINK
from grafana.generator.panels import Column, Links, Panel, table, verdicts
from grafana.generator.queries import last, of_run, of_runs, seen_incidents

_HOW = {
    "failed": "raised an error",
    "lost": "was killed or crashed",
    "stopped": "was stopped",
    "finished": "finished early",
    "silent": "host went silent",
    "stuck": "held the others up",
    "unknown": "not known",
}


def _first(select: Callable[..., str]) -> str:
    """For each attempt, the last name that the rules gave, since later scrapes may correct one."""
    named = select(FAILURES, 'state!="unknown"')
    every = last(select(FAILURES))
    until = f"timestamp({named}) or max_over_time(timestamp({named})[$__range:1m]) or 0 * {every}"
    return f"({every} and topk by (namespace, run_id, attempt) (1, {until}))"


def _who_failed(select: Callable[..., str], labels: Mapping[str, str], links: Links) -> Panel:
    labels = {**labels, "state": "How", **RANK_LABELS, "kind": "Kind", "place": "Place"}
    rows = f"max by (attempt, {', '.join(labels)}) (topk(20, {_first(select)}))"
    return table(
        "Who failed first",
        "A row for each attempt that failed. A rank that only lost a peer is never named. A host "
        "that went silent is named if no step ended after that.",
        labels,
        [Column("When", f"1000 * {rows}", "dateTimeAsIso")],
        absent="No failure in this time range",
        widths={"Rank": 60, "How": 170, "Kind": 70, "Place": 260, "When": 170},
        links=links,
        words={"How": _HOW},
    )


def of_one_run() -> Panel:
    """It stands at the top of a board, since most of the rest is empty once a run has failed."""
    return _who_failed(of_run, {}, RANK_LINK).span(24).height(4)


def of_all_runs() -> Panel:
    return _who_failed(of_runs, {"run_id": "Run"}, RUN_LINK)


def silent_hosts() -> Panel:
    since = f"bottomk(10, max by ({MACHINE}) ({last(of_run(SILENT_HOSTS))}))"
    blamed = last(of_run(FAILURES, 'state="silent"'))
    stepped = f"scalar(max({last(of_run(LAST_STEP))}))"
    sequel = f"0 * {since} + 2 and on ({MACHINE}) {blamed} or {since} < bool {stepped}"
    meanings = verdicts(
        ("No step has ended since", "orange"),
        ("Steps ended after that", "transparent"),
        ("The failure began here", "red"),
    )
    return table(
        "Hosts that went silent",
        "Hosts whose running ranks stopped reporting, the earliest first. A host may have died, "
        "have been stopped with the job, or only have missed its scrapes.",
        MACHINE_LABELS,
        [
            Column("Noticed", f"1000 * {since}", "dateTimeAsIso"),
            Column("Meaning", sequel, mapping=meanings),
        ],
        absent="No host went silent in this time range",
        descending=False,
        widths={"Noticed": 170},
    )


def incidents() -> Panel:
    seen = f"max by (kind, role, place, {WHO}) ({seen_incidents(last)})"
    return table(
        "Incidents",
        "The latest of each kind, place and rank. No rank is named where over three had it at "
        "once, or for what only followed from a peer's trouble. otel-train why has the evidence.",
        {"kind": "Kind", "role": "Role", "place": "Place", **RANK_LABELS},
        [Column("Seen", f"1000 * topk(20, topk by (kind, role) (6, {seen}))", "dateTimeAsIso")],
        absent="No incident in this time range",
        widths={"Rank": 60, "Kind": 110, "Role": 240, "Seen": 170},
        links=RANK_LINK,
        words={"Role": {"effect": "waited for a peer, or lost one"}},
    )


def _by_node(expression: str) -> str:
    """Outside Kubernetes the host is the node."""
    named = f'label_replace({expression}, "machine", "$1", "host", "(.*)")'
    return f'label_replace({named}, "machine", "$1", "node", "(.+)")'


def _worst_nodes(title: str, description: str, events: str, total: Column, absent: str) -> Panel:
    runs = f"count by (machine) (group by (machine, namespace, run_id) ({events}))"
    columns = [total, Column("Runs", f"{runs} and {total.expression}")]
    return table(title, description, {"machine": "Node"}, columns, absent=absent).span(8).height(7)


def nodes() -> list[Panel]:
    # An eviction, or a script that ends early, is no fault of the node's.
    faults = last(of_runs(FAILURES, 'state!~"stopped|finished|unknown"'))
    failed = _by_node(f"{_first(of_runs)} and {faults}")
    slow, lossy = (
        _by_node(f"60 * count_over_time({of_runs(name)}[$__range:1m])")
        for name in (STRAGGLING, SUSPECT)
    )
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
        _worst_nodes(
            "Nodes with network faults",
            "How long the network's counters named this node, over all runs in the time range.",
            lossy,
            Column("Time", f"topk(10, sum by (machine) ({lossy}))", "s", 0),
            "The counters name no node in this time range",
        ),
    ]
