"""Plays made-up ranks to the shipped rules in `promtool test rules`, scraped every 60 s."""

import json
import subprocess
import zlib
from collections import defaultdict

from otel_train.catalogue import METRICS
from otel_train.export.instruments import points
from tests.support import fleet
from tests.support.processes import ROOT, program

SCRAPE_SECONDS = 60
_TICK_SECONDS = 10


class Story:
    """Four ranks, DP2 x PP2, on two hosts. `ranks` holds those that an endpoint still serves."""

    def __init__(self, **fields):
        self.now = 0
        self.ranks = fleet.job(4, 0.0, **fields)
        self.namespaces = {}
        self._series = defaultdict(dict)
        self._served = defaultdict(set)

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

    def _scrape(self, host):
        served, tick = set(), self.now // _TICK_SECONDS
        for rank in (rank for rank in self.ranks if rank.host == host):
            snapshot = rank.snapshot(self.now)
            target = {
                "instance": host,
                "job": "train",
                "namespace": self.namespaces.get(host, "ml"),
            }
            for metric in METRICS:
                for labels, value in points(metric, snapshot):
                    name = metric.prometheus_name + _braces(snapshot.labels | labels | target)
                    self._series[name][tick] = repr(float(value))
                    served.add(name)
        for name in self._served[host] - served:
            self._series[name][tick] = "stale"
        self._served[host] = served

    def check(self, folder, values=(), alerts=()):
        """`values` pairs each query with its result now: a number, or (labels, number) pairs."""
        ticks, at = range(self.now // _TICK_SECONDS + 1), f"{self.now}s"
        test = {
            "interval": f"{_TICK_SECONDS}s",
            "input_series": [
                {"series": name, "values": " ".join(samples.get(tick, "_") for tick in ticks)}
                for name, samples in self._series.items()
            ],
            "promql_expr_test": [
                {"expr": query, "eval_time": at, "exp_samples": _samples(result)}
                for query, result in values
            ],
            "alert_rule_test": [{"eval_time": at, **alert} for alert in alerts],
        }
        rules = str(ROOT / "deploy" / "prometheus" / "rules.yaml")
        path = folder / "test.json"
        path.write_text(
            json.dumps({"rule_files": [rules], "evaluation_interval": "30s", "tests": [test]})
        )
        command = [program("promtool"), "test", "rules", path]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def _braces(labels):
    return "{" + ",".join(f"{name}={json.dumps(text)}" for name, text in labels.items()) + "}"


def _samples(result):
    pairs = result if isinstance(result, list) else [({}, result)]
    return [{"labels": _braces(labels), "value": value} for labels, value in pairs]
