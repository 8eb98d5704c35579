"""The panels on where a run's whole life went, across its restarts."""

from __future__ import annotations

from grafana.generator.board import RUN_LINK
from grafana.generator.panels import Column, Panel, stat, table
from grafana.generator.queries import last, of_run, of_runs, per_run
from otel_train.core.rollups import LIFETIME_GOODPUT, LIFETIME_GPU_SECONDS, LIFETIME_SECONDS

PARTS = {
    "kept": "Kept steps",
    "repeated": "Repeated steps",
    "downtime": "Downtime",
    "startup": "Start-up and compilation",
    "checkpoint": "Checkpoints",
    "eval": "Eval and generation",
    "stall": "Stalls",
}
# What failures cost. The other parts are the job's own work.
_LOST = ("repeated", "downtime", "stall")
# The sum is valid while the box is empty, and then gives no cost.
_PRICED = "* on () group_left () (vector(${price:percentencode} + 0) > 0)"
_MEANING = "The share of the wall time since the run first started that went into steps it kept."


def of_one_run() -> list[Panel]:
    seconds = f"max by (part) ({last(of_run(LIFETIME_SECONDS))})"
    hours = f"max by (part) ({last(of_run(LIFETIME_GPU_SECONDS))}) / 3600"
    parts = table(
        "Where the run's life went",
        "As rank 0 saw it. The parts add up to the wall time. Each rank counts as one GPU.",
        {"part": "Part"},
        [
            Column("Share", f"{seconds} / scalar(sum({seconds}))", "percentunit", 1),
            Column("Time", seconds, "s", 1),
            Column("GPU-hours", hours, decimals=1),
            Column("Cost", f"{hours} {_PRICED}", decimals=2),
        ],
        widths={"Part": 210},
        words={"Part": PARTS},
    )
    figures = [
        stat(
            "Lifetime goodput", _MEANING, f"max({last(of_run(LIFETIME_GOODPUT))})", "percentunit"
        ).decimals(1),
        stat("Wall time", "Since the run first started.", f"sum({seconds})", "s").decimals(1),
        stat("GPU-hours", "Downtime included.", f"sum({hours})").decimals(1),
        stat("Cost", "GPU-hours times the price typed above.", f"sum({hours}) {_PRICED}")
        .decimals(2)
        .no_value("type a price above"),
    ]
    return [*(figure.span(6) for figure in figures), parts.span(24).height(9)]


def _hours(by: str, *parts: str) -> str:
    chosen = of_runs(LIFETIME_GPU_SECONDS, f'part=~"{"|".join(parts or PARTS)}"')
    return f"sum by ({by}) ({last(chosen)}) / 3600"


def of_namespaces() -> Panel:
    hours, lost = _hours("namespace"), _hours("namespace", *_LOST)
    return table(
        "GPU-hours by namespace",
        "The whole lives of the runs seen in the time range. Lost are the GPU-hours in repeated "
        "steps, downtime and stalls. Each rank counts as one GPU.",
        {"namespace": "Namespace"},
        [
            Column("GPU-hours", hours, decimals=1),
            Column("Lost", lost, decimals=1),
            Column("Share lost", f"({lost}) / ({hours} > 0)", "percentunit", 1),
            *(Column(PARTS[part], _hours("namespace", part), decimals=1) for part in _LOST),
            Column("Runs", f"count by (namespace) ({_hours('namespace, run_id')})"),
            Column("Cost", f"{hours} {_PRICED}", decimals=2),
            Column("Cost of the lost", f"{lost} {_PRICED}", decimals=2),
        ],
        widths={"Namespace": 280},
    )


def of_all_runs() -> Panel:
    def hours(*parts: str) -> str:
        return _hours("namespace, run_id", *parts)

    return table(
        "GPU-hours across restarts",
        f"Each run's whole life. Each rank counts as one GPU. Goodput: {_MEANING.lower()}",
        {"run_id": "Run", "namespace": "Namespace"},
        [
            Column("All", hours(), decimals=1),
            Column("Goodput", per_run(last(of_runs(LIFETIME_GOODPUT))), "percentunit", 1),
            *(Column(name, hours(part), decimals=1) for part, name in PARTS.items()),
            Column("Cost", f"{hours()} {_PRICED}", decimals=2),
        ],
        widths={"Run": 220, **{name: 8 * len(name) + 24 for name in PARTS.values()}},
        links=RUN_LINK,
    )
