"""`why --prometheus` on a large run that hangs: python -m benchmarks.whole_job [RANKS...]

A real Prometheus is given the run's last minutes by remote write. Each host has a port of its own,
which first answers as an endpoint does, then takes no connection, and then is closed.
"""

from __future__ import annotations

import functools
import gzip
import json
import os
import random
import re
import resource
import selectors
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from benchmarks.hosts import RANKS_PER_HOST
from otel_train.core import rank_state
from otel_train.core.budget import WORK_PARTS
from otel_train.core.catalogue import METRICS, points
from otel_train.core.evidence import Collective, Stall
from otel_train.core.incidents import Incident
from otel_train.core.profile import Profile
from otel_train.core.rank_state import RankState
from otel_train.core.records import StepRecord
from otel_train.core.stacks import Frame
from otel_train.incidents.profiling.sums import StepSums
from otel_train.incidents.profiling.trend import Trend
from tests.support import fleet
from tests.support.processes import fresh_node, get
from tests.support.promtool import page_of
from tests.support.remote_write import Receiver

SCRAPE_SECONDS = 30
SCRAPES = 6
HANG_SECONDS = 120
TARGETS = {1024: "5 s and 150 MB", 16384: "30 s"}
_STACK = [Frame("torch/nn/modules/module.py", line, "_call_impl", "torch") for line in range(20)]


@functools.cache
def _profile() -> Profile:
    """As large as that of a long run, with uneven batches and waits on three axes."""
    sums, trend, chance = StepSums(), Trend(), random.Random(0)
    names = (*WORK_PARTS, "starved", "wait_dp", "wait_tp", "wait_pp")
    for number in range(2, 2000):
        parts = {name: chance.uniform(0.1, 0.2) for name in names}
        seconds, tokens = sum(parts.values()), float(chance.randrange(16000, 17000))
        busy = sum(s for name, s in parts.items() if not name.startswith("wait"))
        step = StepRecord(number, number, 0.0, seconds, {"forward": seconds}, busy, parts=parts)
        step = step._replace(tokens=tokens, flops=tokens * 5e10, batch_shape=(2, 8192))
        sums.add(step)
        trend.add(step)
    return sums.profile(has_peers=True).revised(course=trend.course())


class Host:
    """Its ranks as they are at the end of the hang."""

    def __init__(self, ranks: list[fleet.Rank], culprit: int, now: float) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=0)
        name, port = ranks[0].host, self.listener.getsockname()[1]
        self.labels = {"instance": f"127.0.0.1:{port}", "job": "train", "namespace": "ml"}
        self.labels |= {"pod": name, "node": f"gpu-{name}", "endpoint": "otel-train"}
        self.now = now
        self.states = [self._hung(rank, rank.rank == culprit) for rank in ranks]
        page = page_of(state.snapshot for state in self.states)
        document = json.dumps(rank_state.to_document(self.states) | {"sent_at": None})
        self.bodies = [gzip.compress(text.encode(), 1) for text in (page, document)]

    def _hung(self, rank: fleet.Rank, is_culprit: bool) -> RankState:
        rank.advance(began_at := self.now - HANG_SECONDS)
        place = Frame("data.py", 88, "read_shard") if is_culprit else Frame("train.py", 40, "main")
        waits = [] if is_culprit else [Collective(operation="all_reduce", group="0", sequence=9)]
        stall = Stall(stack=[place, *_STACK], waits_for_ranks=not is_culprit, collectives=waits)
        incident = Incident("stall", int(rank.steps), "Stalled.", began_at, stall, place, id="1")
        rank.held_in, rank.incident, rank.incidents = "data", incident.labels, {"stall": 1}
        rank.advance(self.now)
        profile = _profile()
        snapshot = rank.snapshot(self.now)
        if rank.rank % RANKS_PER_HOST == 0:
            snapshot = replace(snapshot, network_errors={"tcp_retransmission": 3})
        return RankState(snapshot, [incident], profile, self.now)

    def _samples(self) -> Iterator[tuple[dict[str, str], float]]:
        for snapshot in (state.snapshot for state in self.states):
            for metric in METRICS:
                for own, value in points(metric, snapshot):
                    yield (
                        {"__name__": metric.prometheus_name, **snapshot.labels, **own},
                        float(value),
                    )

    def series(self) -> Iterator[tuple[dict[str, str], list[tuple[float, float | None]]]]:
        """The scrapes end with a marker of staleness, as when the pods have been deleted."""
        times = [self.now - SCRAPE_SECONDS * back for back in reversed(range(SCRAPES))]
        for labels, value in self._samples():
            yield labels | self.labels, [*((at, value) for at in times), (self.now + 1, None)]


def _answer(hosts: list[Host], stop: threading.Event) -> None:
    with selectors.DefaultSelector() as selector:
        for host in hosts:
            selector.register(host.listener, selectors.EVENT_READ, host)
        while not stop.is_set():
            for key, _ in selector.select(0.1):
                if key.fd == key.data.listener.fileno():
                    selector.register(key.data.listener.accept()[0], selectors.EVENT_READ, key.data)
                    continue
                connection: Any = selector.unregister(key.fileobj).fileobj
                with connection:
                    body = key.data.bodies[b"/incidents" in connection.recv(4096)]
                    connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Encoding: gzip\r\n\r\n" + body)


def _server_seconds(url: str) -> float:
    return float(re.findall(r"(?m)^process_cpu_seconds_total (\S+)", get(f"{url}/metrics"))[0])


def _measure(case: str, url: str, culprit: int) -> None:
    """Through a small parent, since a child's peak memory starts from its parent's."""
    parent = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(*resource.getrusage(resource.RUSAGE_CHILDREN)[:3], file=sys.stderr)"
    )
    why = [sys.executable, "-m", "otel_train", "why", "--json", "--prometheus", url, "--run=llama"]
    server, began = _server_seconds(url), time.perf_counter()
    done = subprocess.run([sys.executable, "-c", parent, *why], capture_output=True, text=True)
    seconds, server = time.perf_counter() - began, _server_seconds(url) - server
    if done.returncode:
        raise SystemExit(done.stderr)
    [run], (user, system, peak) = json.loads(done.stdout)["runs"], map(float, done.stderr.split())
    is_live = all(finding["kind"] != "missing_evidence" for finding in run["findings"])
    if (run["ranks"], run["missing_ranks"], is_live) != ([culprit], [], case == "answer"):
        raise SystemExit(f"wrong answer: {run['verdict']} {run['findings'][-1]['sentence']}")
    peak *= 1 if sys.platform == "darwin" else 1024
    cpu = f"CPU {user + system:.1f} s, and {server:.1f} s in Prometheus"
    print(f"  endpoints {case:16}{seconds:5.1f} s {peak / 1e6:5.0f} MB   {cpu}", flush=True)


def measure(size: int) -> None:
    now, culprit = time.time() - 2, size * 2 // 3
    ranks = fleet.job(size, now - 3600, RANKS_PER_HOST, pp=8, tp=8)
    groups = (ranks[n : n + RANKS_PER_HOST] for n in range(0, size, RANKS_PER_HOST))
    hosts = [Host(group, culprit, now) for group in groups]
    with fresh_node() as node:
        prometheus = Receiver(node)
        for host in hosts:
            prometheus.write(host.series())
        print(f"{size:,} ranks on {len(hosts):,} endpoints (target {TARGETS.get(size, 'none')})")
        stop = threading.Event()
        (server := threading.Thread(target=_answer, args=(hosts, stop), daemon=True)).start()
        _measure("answer", prometheus.url, culprit)
        stop.set()
        server.join()
        # With its queue full, a port drops further packets as a firewall does.
        fillers = [socket.create_connection(host.listener.getsockname()) for host in hosts]
        _measure("are firewalled", prometheus.url, culprit)
        for each in (*fillers, *(host.listener for host in hosts)):
            each.close()
        _measure("have gone", prometheus.url, culprit)


def main(*sizes: int) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    for size in sizes or TARGETS:
        measure(size)
    print(f"load {os.getloadavg()[0]:.1f} over a minute, on {os.cpu_count()} cores")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
