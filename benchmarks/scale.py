"""One large run in a real Prometheus: python -m benchmarks.scale RANKS

The export code renders each host at two moments. Later scrapes carry each value on in a straight
line, since rendering 2,048 hosts anew would take more cores than Prometheus is left with.
"""

from __future__ import annotations

import functools
import multiprocessing
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks import hosts
from deploy.generator import rules
from tests.support import boards, fleet
from tests.support.processes import Prometheus, fresh_node, get

SCRAPE_SECONDS = 30
SCRAPES = 11  # which fill the rules' window
_SAMPLE = re.compile(rb"(?m)^([^#].*) (\S+)$")

# A body with a %r for each value; the values, and which are times; and their rise per scrape.
Line = tuple[bytes, Any, Any]


@functools.cache
def _renderer(scratch: str) -> hosts.Renderer:
    return hosts.Renderer(Path(tempfile.mkdtemp(dir=scratch)))


def _line(scratch: str, ranks: list[fleet.Rank]) -> Line:
    values = []
    for seconds in (3600, 3600 + SCRAPE_SECONDS):
        for rank in ranks:
            rank.advance(now := rank.started + seconds)
        body = _renderer(scratch).body([rank.snapshot(now) for rank in ranks])
        samples = sorted(_SAMPLE.findall(body))
        values.append(np.array([float(value) for _, value in samples]))
    is_time = [b"_timestamp_" in name or b"_start_time_" in name for name, _ in samples]
    template = b"".join(name + b" %r\n" for name, _ in samples)
    return template, (values[0], np.array(is_time)), values[1] - values[0]


def _serve(size: int, straggler: int, scratch: str) -> dict[str, Any]:
    ranks = fleet.job(size, 0.0, hosts.RANKS_PER_HOST, pp=8, tp=8, noise=0.2, saved_at=3000.0)
    ranks[straggler].busy_share = 0.85
    groups = [ranks[n : n + hosts.RANKS_PER_HOST] for n in range(0, size, hosts.RANKS_PER_HOST)]
    with multiprocessing.Pool() as pool:
        rendered = pool.map(functools.partial(_line, scratch), groups)
    lines = {group[0].host: line for group, line in zip(groups, rendered, strict=True)}
    scrapes: Counter[str] = Counter()
    started = time.time() - 3600

    def body_of(host: str) -> bytes:
        template, (first, is_time), rise = lines[host]
        values = first + is_time * started + rise * scrapes[host]
        scrapes[host] += 1
        return template % tuple(values.tolist())

    return hosts.serve(lines, body_of)


def _slowest_queries(prometheus: Any) -> dict[str, tuple[float, str]]:
    slowest: dict[str, tuple[float, str]] = {}
    for board, panel, target in boards.TARGETS:
        times = []
        for _ in range(3):
            began = time.perf_counter()
            boards.ask(prometheus, target, "llama", None, 3 * 3600, SCRAPE_SECONDS)
            times.append(time.perf_counter() - began)
        slowest[board] = max(slowest.get(board, (0, "")), (median(times), panel["title"]))
    return slowest


def main(size: int) -> None:
    straggler = size * 2 // 3
    with fresh_node() as node:
        job = _serve(size, straggler, str(node.directory))
        shipped = rules.filled({"persistSeconds": 60})
        prometheus = Prometheus(node, job, shipped, SCRAPE_SECONDS)
        print(f"Scraping for {SCRAPES * SCRAPE_SECONDS} s at {prometheus.url}", flush=True)
        groups = []
        for _ in range(SCRAPES):
            time.sleep(SCRAPE_SECONDS)
            groups += prometheus.api("rules")["groups"]
        own = dict(re.findall(r"(?m)^(\w+) (\S+)$", get(f"{prometheus.url}/metrics")))
        series, memory = own["prometheus_tsdb_head_series"], own["process_resident_memory_bytes"]
        seconds = sorted(group["evaluationTime"] for group in groups[-3:])
        fired = prometheus.alerts_ever_fired()
        print(f"{size:,} ranks, of which {prometheus('sum(run:train_ranks:count)')[None]:,.0f} run")
        print(f"series      {float(series):,.0f}")
        print(f"memory      {float(memory) / 1e9:.2f} GB")
        low, middle, high = seconds
        print(f"rules       {middle:.2f} s of 30 ({low:.2f} to {high:.2f}; target 7.5)")
        for rule in sorted(groups[-1]["rules"], key=lambda rule: -rule["evaluationTime"])[:8]:
            print(f"            {rule['evaluationTime']:.2f} s {rule['name']}")
        print(f"alerts      {fired}; the straggler is rank {straggler}", flush=True)
        for board, (taken, title) in _slowest_queries(prometheus).items():
            print(
                f"{board:12}{taken:.3f} s, {title} (target {1 if board.startswith('run') else 3})"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]))
