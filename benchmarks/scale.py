"""One large run in a real Prometheus: python -m benchmarks.scale RANKS

Each host's series are worked out at two moments. Later scrapes carry each value on in a straight
line, since rendering 2,048 hosts anew would take more cores than Prometheus is left with.
"""

from __future__ import annotations

import os
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

import numpy as np

from benchmarks import hosts
from deploy.generator import rules
from otel_train.core import network
from otel_train.core.catalogue import METRICS, points
from otel_train.core.records import Snapshot
from tests.support import boards, fleet
from tests.support.processes import Prometheus, fresh_node, get

SCRAPE_SECONDS = 30
SCRAPES = 17  # which fill the rules' window, and leave time for three sweeps of all the ranks
QUERY_ROUNDS = 5

# A body with a %r for each value that moves; those, and which are times; and their rise per scrape.
Line = tuple[bytes, Any, Any]


def _samples(snapshot: Snapshot) -> Iterator[tuple[bytes, float]]:
    for metric in METRICS:
        for own, value in points(metric, snapshot):
            labels = ",".join(
                f'{name}="{text}"' for name, text in {**snapshot.labels, **own}.items()
            )
            yield f"{metric.prometheus_name}{{{labels}}}".encode(), value


def _line(ranks: list[fleet.Rank]) -> Line:
    values = []
    for seconds in (3600, 3600 + SCRAPE_SECONDS):
        for rank in ranks:
            rank.advance(now := rank.started + seconds)
        samples = [sample for rank in ranks for sample in _samples(rank.snapshot(now))]
        values.append(np.array([float(value) for _, value in samples]))
    is_time = np.array([b"_timestamp_" in name or b"_start_time_" in name for name, _ in samples])
    moves = is_time | (values[0] != values[1])
    template = b"".join(
        name + (b" %r\n" if is_moving else b" %r\n" % float(value))
        for (name, value), is_moving in zip(samples, moves, strict=True)
    )
    return template, (values[0][moves], is_time[moves]), (values[1] - values[0])[moves]


def _serve(size: int, straggler: int) -> dict[str, Any]:
    ranks = fleet.job(size, 0.0, hosts.RANKS_PER_HOST, pp=8, tp=8, noise=0.2, saved_at=3000.0)
    ranks[straggler].busy_share = 0.85
    for rank in ranks:  # as in any long run
        rank.incidents = {"slow_step": 1}
    kinds = network.RETRANSMISSION, network.OUT_OF_ORDER, network.PORT_ERROR, network.LINK_DROP
    for rank in ranks[:: hosts.RANKS_PER_HOST]:
        rank.network_errors = dict.fromkeys(kinds, 0)
    groups = [ranks[n : n + hosts.RANKS_PER_HOST] for n in range(0, size, hosts.RANKS_PER_HOST)]
    lines = {group[0].host: _line(group) for group in groups}
    scrapes: Counter[str] = Counter()
    started = time.time() - 3600

    def body_of(host: str) -> bytes:
        template, (first, is_time), rise = lines[host]
        values = first + is_time * started + rise * scrapes[host]
        scrapes[host] += 1
        return template % tuple(values.tolist())

    return hosts.serve(lines, body_of)


def _queries() -> Iterator[tuple[str, str, dict[str, Any]]]:
    yield from ((board, panel["title"], target) for board, panel, target in boards.TARGETS)
    yield from (("marks", name, {"expr": query}) for name, query in boards.MARKS.items())
    for variable in boards.BOARDS["run"]["templating"]["list"]:
        if query := re.fullmatch(r"query_result\((.*)\)", variable["query"]):
            yield "pickers", variable["name"], {"expr": query[1], "instant": True}


def _slowest_queries(prometheus: Any) -> dict[str, tuple[float, str]]:
    """A query's rounds are spread out, so that they meet the server both busy and at rest."""
    times = defaultdict(list)
    for _ in range(QUERY_ROUNDS):
        for index, (board, title, target) in enumerate(_queries()):
            began = time.perf_counter()
            boards.ask(prometheus, target, "llama", None, 3 * 3600, SCRAPE_SECONDS)
            times[board, title, index].append(time.perf_counter() - began)
    slowest: dict[str, tuple[float, str]] = {}
    for (board, title, _), taken in times.items():
        slowest[board] = max(slowest.get(board, (0, "")), (median(taken), title))
    return slowest


def _report(evaluations: list[Any]) -> float:
    """Prints a group's times, and gives the share of its interval that it takes."""
    group, seconds = evaluations[-1], sorted(each["evaluationTime"] for each in evaluations)
    middle: float = median(seconds)
    spread = f"{seconds[0]:.2f} to {seconds[-1]:.2f}"
    print(f"{group['name']}: {middle:.2f} s of {group['interval']} ({spread})")
    for rule in sorted(group["rules"], key=lambda rule: -rule["evaluationTime"])[:8]:
        print(f"            {rule['evaluationTime']:.2f} s {rule['name']}")
    return middle / float(group["interval"])


def main(size: int) -> None:
    straggler = size * 2 // 3
    with fresh_node() as node:
        job = _serve(size, straggler)
        shipped = rules.filled({"persistSeconds": 60})
        prometheus = Prometheus(node, job, shipped, SCRAPE_SECONDS)
        print(f"Scraping for {SCRAPES * SCRAPE_SECONDS} s at {prometheus.url}", flush=True)
        evaluations: dict[str, dict[str, Any]] = defaultdict(dict)
        for _ in range(SCRAPES):
            time.sleep(SCRAPE_SECONDS)
            for group in prometheus.api("rules")["groups"]:
                evaluations[group["name"]][group["lastEvaluation"]] = group
        own = dict(re.findall(r"(?m)^(\w+) (\S+)$", get(f"{prometheus.url}/metrics")))
        series, memory = own["prometheus_tsdb_head_series"], own["process_resident_memory_bytes"]
        fired = prometheus.alerts_ever_fired()
        print(f"{size:,} ranks, of which {prometheus('sum(run:train_ranks:count)')[None]:,.0f} run")
        print(f"series      {float(series):,.0f}")
        print(f"memory      {float(memory) / 1e9:.2f} GB")
        share = sum(_report([*group.values()][-3:]) for group in evaluations.values())
        print(f"rules       {share:.0%} of the time (target 25%)")
        print(f"alerts      {fired}; the straggler is rank {straggler}", flush=True)
        for board, (taken, title) in _slowest_queries(prometheus).items():
            print(f"{board:12}{taken:.3f} s, {title} (target 1)")
        print(f"load        {os.getloadavg()[1]:.1f} over five minutes, on {os.cpu_count()} cores")


if __name__ == "__main__":
    main(int(sys.argv[1]))
