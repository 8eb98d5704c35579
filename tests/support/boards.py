"""Asks a Prometheus what Grafana would ask it for a board."""

import json
import re
import time

from tests.support.processes import ROOT

BOARDS = {
    path.stem: json.loads(path.read_text()) for path in sorted((ROOT / "grafana").glob("*.json"))
}
TARGETS = [
    (board, panel, target)
    for board in BOARDS
    for panel in BOARDS[board]["panels"]
    for target in panel["targets"]
]


def interpolate(expression, run, rank=None, seconds=3600, scrape_seconds=60):
    """Fill in the variables as Grafana does. No `rank` is All."""
    values = {
        "${run:regex}": re.sub(r"[]/{}()*+?.\\^$|[]", r"\\\g<0>", run),
        "${namespace:regex}": ".*",
        "${host:regex}": ".*",
        "${rank:regex}": ".*" if rank is None else str(rank),
        "${rank:text}": "All" if rank is None else str(rank),
        "$__range": f"{seconds}s",
        "$__interval": f"{max(seconds // 500, scrape_seconds)}s",
    }
    return re.sub(r"\$\{.*?\}|\$__\w+", lambda match: values[match[0]], expression)


def expression_of(board, title, kind, column=0):
    (panel,) = [p for p in BOARDS[board]["panels"] if (p["title"], p["type"]) == (title, kind)]
    return panel["targets"][column]["expr"]


def ask(prometheus, target, run, rank=None, seconds=3600, scrape_seconds=60, end=None):
    query, end = interpolate(target["expr"], run, rank, seconds, scrape_seconds), end or time.time()
    if target.get("instant"):
        return prometheus.api("query", query=query, time=end)["result"]
    step = max(seconds // 500, scrape_seconds)
    return prometheus.api("query_range", query=query, start=end - seconds, end=end, step=step)[
        "result"
    ]
