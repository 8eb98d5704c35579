"""Asks a Prometheus what Grafana would ask it for a board."""

import json
import re
import time

from tests.support.processes import ROOT

BOARDS = {
    path.stem: json.loads(path.read_text()) for path in sorted((ROOT / "grafana").glob("*.json"))
}
PANELS = [(name, p) for name in BOARDS for p in BOARDS[name]["panels"] if p["type"] != "row"]
TARGETS = [(board, panel, target) for board, panel in PANELS for target in panel["targets"]]
MARKS = {mark["name"]: mark["expr"] for mark in BOARDS["run"]["annotations"]["list"]}
# These have rows only where a host has died, or its network has failed.
OF_HOSTS_FAULTS = (
    "Hosts that went silent",
    "Hosts with network errors",
    "Nodes with network faults",
)


def interpolate(expression, run, rank=None, seconds=3600, scrape_seconds=60, price="2"):
    """Fill in the variables as Grafana does. No `rank` is All."""
    values = {
        "${run:regex}": re.sub(r"[]/{}()*+?.\\^$|[]", r"\\\g<0>", run),
        "${namespace:regex}": ".*",
        "${host:regex}": ".*",
        "${host:text}": "All",
        "${scalar:regex}": ".*",
        "${rank:regex}": ".*" if rank is None else str(rank),
        "${rank:text}": "All" if rank is None else str(rank),
        "${price:percentencode}": price,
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
