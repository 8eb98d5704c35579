"""Plays made-up ranks to the shipped rules in `promtool test rules`, scraped every 60 s."""

import copy
import functools
import json
import os
import subprocess
import zlib
from collections import defaultdict

import yaml

from otel_train.core.catalogue import METRICS
from otel_train.export.instruments import points
from tests.support import fleet, garbage
from tests.support.processes import ROOT, program

RULES = ROOT / "deploy" / "prometheus" / "rules.yaml"
SCRAPE_SECONDS = 60
STATUS_FIELDS = ("info", "state", "start_time", "last_step_time", "age_seconds", "phase")
_TICK_SECONDS = 10


@functools.cache
def _shipped():
    return yaml.safe_load(RULES.read_text())


def rules_without_lifetime():
    """The shipped rules, less those that take the longest and that no alert reads."""
    content = copy.deepcopy(_shipped())
    for group in content["groups"]:
        group["rules"] = [r for r in group["rules"] if "lifetime" not in r.get("record", "")]
    return content


class Story:
    """Four ranks, DP2 x PP2, on two hosts. `ranks` holds those that an endpoint still serves."""

    def __init__(self, only=None, **fields):
        """`only` names the fields to serve, where the rest would cost time and show nothing."""
        self.now = 0
        self.ranks = fleet.job(4, 0.0, **fields)
        self.namespaces = {}
        self.unreachable = set()
        self.clocks = {}  # by how much each host's is ahead
        self._metrics = [m for m in METRICS if only is None or m.field in only]
        self._series = defaultdict(dict)
        self._served = defaultdict(set)

    @classmethod
    def together(cls, stories):
        """Runs with ids of their own, for one start of promtool."""
        whole = cls()
        for story in stories:
            whole._series |= story._series
            whole.now = max(whole.now, story.now)
        return whole

    def in_namespace(self, name):
        """What has been scraped so far, as it would be in another namespace than "ml"."""
        moved = Story()
        moved.now = self.now
        for series, samples in self._series.items():
            moved._series[series.replace('namespace="ml"', f'namespace="{name}"')] = samples
        return moved

    def set(self, *ranks, **fields):
        for rank in self.ranks:
            if not ranks or rank.rank in ranks:
                vars(rank).update(fields)
        return self

    def remove(self, *ranks):
        self.ranks = [rank for rank in self.ranks if ranks and rank.rank not in ranks]
        return self

    def start(self, size=4, **fields):
        self.ranks += fleet.job(size, float(self.now), **fields)
        return self

    def wait(self, minutes):
        for _ in range(round(minutes * 60 / _TICK_SECONDS)):
            self.now += _TICK_SECONDS
            for rank in self.ranks:
                rank.advance(self.now)
            for host in {rank.host for rank in self.ranks} | set(self._served):
                # As in Prometheus, each target has its own moment in the interval.
                offset = zlib.crc32(host.encode()) * _TICK_SECONDS
                if (self.now + offset) % SCRAPE_SECONDS == 0:
                    self._scrape(host)
        return self

    def also(self, series, minutes, value=1):
        """Another exporter's series, from now on."""
        first, ticks = self.now // _TICK_SECONDS, round(minutes * 60 / _TICK_SECONDS)
        self._series[series] |= dict.fromkeys(range(first, first + ticks), str(value))
        self._series[series][first + ticks] = "stale"
        return self

    def metrics_page(self):
        """What the ranks' endpoints would answer now."""
        return page_of(map(self._snapshot, self.ranks))

    def with_clock(self, host, ahead):
        self.clocks[host] = ahead
        return self

    def _snapshot(self, rank):
        return fleet.on_clock(rank.snapshot(self.now), self.clocks.get(rank.host, 0))

    def _scrape(self, host):
        served, tick = set(), self.now // _TICK_SECONDS
        for rank in (rank for rank in self.ranks if rank.host == host):
            if host in self.unreachable:
                break
            snapshot = self._snapshot(rank)
            target = {
                "instance": host,
                "job": "train",
                "namespace": self.namespaces.get(host, "ml"),
                **rank.target,
            }
            for metric in self._metrics:
                for labels, value in points(metric, snapshot):
                    name = metric.prometheus_name + _braces(snapshot.labels | labels | target)
                    self._series[name][tick] = repr(float(value))
                    served.add(name)
        for name in self._served[host] - served:
            self._series[name][tick] = "stale"
        self._served[host] = served

    def check(self, folder, values=(), alerts=(), rules=RULES):
        """`values` pairs each query with its result: a number, or (labels, number) pairs.

        A third item is the time to ask at, if that is not now.
        """
        at = f"{self.now}s"
        test = {
            "external_url": "http://prometheus:9090",
            "interval": f"{_TICK_SECONDS}s",
            "input_series": [
                {"series": name, "values": _values(samples)}
                for name, samples in self._series.items()
            ],
            "promql_expr_test": [
                {"expr": query, "eval_time": f"{[*when, self.now][0]}s", "exp_samples": _samples(r)}
                for query, r, *when in values
            ],
            "alert_rule_test": [{"eval_time": at, **alert} for alert in alerts],
        }
        path = folder / "test.json"
        order = {"group_eval_order": ["otel-train", "otel-train-trends"]}
        files = {"rule_files": [str(rules)], "evaluation_interval": "30s"}
        path.write_text(json.dumps({**files, **order, "tests": [test]}))
        command = [program("promtool"), "test", "rules", path]
        result = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | garbage.GO
        )
        assert result.returncode == 0, result.stdout + result.stderr


def _values(samples):
    ticks = sorted(samples)
    gaps = (tick - before - 1 for before, tick in zip([-1, *ticks], ticks, strict=False))
    return " ".join(
        f"_x{gap} " * bool(gap) + samples[t] for gap, t in zip(gaps, ticks, strict=True)
    )


def page_of(snapshots):
    """What an endpoint with these ranks would answer."""
    return "".join(
        f"{metric.prometheus_name}{_braces(snapshot.labels | labels)} {float(value)}\n"
        for snapshot in snapshots
        for metric in METRICS
        for labels, value in points(metric, snapshot)
    )


def _braces(labels):
    return "{" + ",".join(f"{name}={json.dumps(text)}" for name, text in labels.items()) + "}"


def _samples(result):
    pairs = result if isinstance(result, list) else [({}, result)]
    return [{"labels": _braces(labels), "value": value} for labels, value in pairs]
