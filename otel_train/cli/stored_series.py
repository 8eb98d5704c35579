"""Reads one run's processes back from the scrapes that Prometheus has stored.

A query at a past moment gives what each endpoint had last answered by then. So the work is to find
the moments at which processes were last seen, and to ask at those.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from typing import Any

from otel_train.cli import ranks
from otel_train.cli.prometheus import Labels, Prometheus, one_of, span
from otel_train.core.catalogue import BY_FIELD, HOST_LIMITS, METRICS, RANK_LABELS
from otel_train.core.records import AXES, Snapshot
from otel_train.incidents import clocks, labelled
from otel_train.incidents.clocks import Sighting

STARTED = BY_FIELD["start_time"].prometheus_name
_INCIDENT = BY_FIELD["incident"].prometheus_name
_INFO = BY_FIELD["info"].prometheus_name
_STATE = BY_FIELD["state"].prometheus_name
TARGET_LABELS = ("node", "pod")
_RANK_LABELS = (*RANK_LABELS, *TARGET_LABELS)
_INFO_LABELS = ("world_size", *(f"{a}_size" for a in AXES), "pid", "model", "device", "version")
# The fields of a snapshot that the diagnosis compares between two readings.
COUNTERS = frozenset(
    {"start_time", "steps", "phase_seconds", "collectives"}
    | {"busy_seconds", "busy_outside_graphs_seconds"}
)
# All that the diagnosis and the table of ranks read. A rank has several times as many series.
_FIELDS = COUNTERS | {
    *("state", "phase", "age_seconds", "incidents", "global_step", "target_steps"),
    *("last_step_time", "last_idle_time", "step_seconds", "max_step_seconds"),
    *("loss", "nonfinite_steps", "tokens_per_second", "mfu", "layers_step", "weight_checksum"),
    *("peak_allocated_bytes", "capacity_bytes", "resident_bytes"),
    *("memory_growth", "memory_seconds_left", "network_errors"),
    *(metric.field for metric in HOST_LIMITS),
}
# Most of their series are 0, which says no more than their absence.
_SPARSE = frozenset({"state", "phase", "phase_seconds", "incidents"})

_INSTANCES_IN_A_QUERY = 32
_QUERIES_AT_ONCE = 4
_SEARCH_STEPS = 60
_FIRST_SEARCH_SECONDS = 900.0
_EXACT_SECONDS = 0.25
_USUAL_INTERVAL_SECONDS = 60.0
# A sample bears the time at which its scrape began, and the endpoint reads its ranks after that.
_SCRAPE_DOUBT_SECONDS = 0.2
# Without a marker of staleness, a query shows the last scrape for five minutes more.
_SCRAPES_MISSED = 3
_DELIVERY_SECONDS = 10.0

Moments = Mapping[float, Collection[str]]  # the instances to read at each


class StoredSeries:
    """Its arguments are times on Prometheus's clock."""

    def __init__(self, prometheus: Prometheus, matchers: str) -> None:
        self._prometheus, self._matchers = prometheus, matchers
        self.started = f"{STARTED}{{{matchers}}}"
        self.now, self.ahead, self._doubt = prometheus.clock()
        self.interval = _USUAL_INTERVAL_SECONDS

    def last_seen(self, until: float, since: float) -> float | None:
        """The latest moment in that time at which a query shows some rank."""
        if self._prometheus.at(until, f"count({self.started})"):
            return until
        end, seconds = until, _FIRST_SEARCH_SECONDS
        while (found := self._last_step_with_samples(end, seconds)) is None:
            end, seconds = end - seconds, min(seconds * 3, end - seconds - since)
            if seconds < 1:
                return None
        while (seconds := seconds / _SEARCH_STEPS) > _EXACT_SECONDS:
            found = self._last_step_with_samples(found, seconds) or found
        return found

    def _last_step_with_samples(self, end: float, seconds: float) -> float | None:
        step = math.ceil(seconds / _SEARCH_STEPS * 1000) / 1000
        query = f"count(count_over_time({self.started}[{span(step)}]))"
        found = self._prometheus.over(
            end - (_SEARCH_STEPS - 1) * step, _SEARCH_STEPS - 1, step, query
        )
        return max((at for _, points in found for at, _ in points), default=None)

    def targets(self, moment: float) -> dict[str, Labels]:
        """The instances that showed ranks then. It also learns how often they are scraped."""
        query = f"topk by (instance) (1, {self.started})"
        found = {row.get("instance", ""): row for row, _ in self._prometheus.at(moment, query)}
        few = list(found)[:3]
        own = one_of("rank", [found[instance]["rank"] for instance in few])
        series = self._prometheus.samples(moment, f"{STARTED}{{{self._of(few)},{own}}}", 600)
        if gaps := [b[0] - a[0] for _, points in series for a, b in pairwise(points)]:
            self.interval = median(gaps)
        return found

    def ends(self, since: float, until: float) -> Moments:
        """When, in that time, each instance last showed a process that it then no longer did."""
        step = round(0.9 * self.interval, 3)  # so that no scrape falls between two steps
        steps = math.ceil((until - since) / step)
        query = f"sum by (instance) ({self.started})"
        start, sums = until - steps * step, defaultdict[str, dict[int, float]](dict)
        for labels, points in self._prometheus.over(start, steps, step, query):
            own = sums[labels.get("instance", "")]
            own.update((round((at - start) / step), total) for at, total in points)
        moments = defaultdict(list)
        for instance, own in sums.items():
            for index, total in own.items():
                # A process that joins adds a whole Unix time to the sum.
                change = own.get(index + 1, 0.0) - total
                if index < steps and abs(change) > 0.001 and change < 1e8:
                    moments[start + index * step].append(instance)
        return moments

    def processes(self, moments: Moments, advance: Callable[[int], object]) -> list[Sighting]:
        """The latest sighting of a process comes first. `advance` counts the instances."""
        return list(self._in_batches(moments, self._processes, advance))

    def counters(
        self, moments: Moments, wanted: Collection[str], advance: Callable[[int], object]
    ) -> list[Snapshot]:
        """Snapshots that have only these fields."""

        def read(moment: float, instances: list[str]) -> list[Snapshot]:
            return [
                Snapshot({"rank": rank, "instance": instance}, **fields)
                for (instance, rank), fields in self._fields(moment, instances, wanted).items()
            ]

        return list(self._in_batches(moments, read, advance))

    def _in_batches(
        self,
        moments: Moments,
        read: Callable[[float, list[str]], list[Any]],
        advance: Callable[[int], object],
    ) -> Iterator[Any]:
        batches = [
            (moment, sorted(moments[moment])[first : first + _INSTANCES_IN_A_QUERY])
            for moment in sorted(moments, reverse=True)
            for first in range(0, len(moments[moment]), _INSTANCES_IN_A_QUERY)
        ]
        with ThreadPoolExecutor(_QUERIES_AT_ONCE) as pool:
            for batch, found in zip(batches, pool.map(lambda b: read(*b), batches), strict=True):
                advance(len(batch[1]))
                yield from found

    def _of(self, instances: Collection[str]) -> str:
        return f"{self._matchers},{one_of('instance', instances)}"

    def _fields(
        self, moment: float, instances: list[str], wanted: Collection[str], only: str = ""
    ) -> dict[tuple[str, str], dict[str, Any]]:
        """By instance and rank. Prometheus leaves out the labels that all of a rank's share."""
        found: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
        for is_sparse in (False, True):
            own = [m for m in METRICS if m.field in wanted and (m.field in _SPARSE) == is_sparse]
            if not own:
                continue
            names = one_of("__name__", [metric.prometheus_name for metric in own])
            by = ",".join(sorted({"__name__", "instance", "rank", *(m.by for m in own if m.by)}))
            nonzero = " > 0" if is_sparse else ""
            query = f"max by ({by}) ({{{names},{self._of(instances)}}}{nonzero}{only})"
            for labels, value in self._prometheus.at(moment, query):
                ranks.add(found[_key(labels)], ranks.BY_NAME[labels["__name__"]], labels, value)
        return found

    def _processes(self, moment: float, instances: list[str]) -> list[Sighting]:
        own = self._of(instances)

        def newest_first(name: str, labels: Collection[str]) -> list[tuple[Labels, float]]:
            """With the times of their scrapes."""
            query = f"max by (instance, rank, {','.join(labels)}) (timestamp({name}{{{own}}}))"
            return sorted(self._prometheus.at(moment, query), key=lambda row: -row[1])

        rows = newest_first(STARTED, _RANK_LABELS)
        scrapes = {_key(row[0]): row for row in reversed(rows)}
        # A store that has no markers of staleness, as with OTLP, goes on showing series that ended.
        newest = f"topk by (instance, rank) (1, timestamp({STARTED}{{{own}}}))"
        only = f" and on (instance, {','.join(_RANK_LABELS)}) {newest}"
        fields = self._fields(moment, instances, _FIELDS, only * (len(rows) > len(scrapes)))
        for field, name, names in (
            ("info", _INFO, _INFO_LABELS),
            ("incident", _INCIDENT, ("kind", "place", "role")),
        ):
            for labels, at in newest_first(name, names):
                if (key := _key(labels)) in scrapes and at >= scrapes[key][1]:
                    fields[key][field] = labels
        found = [
            (Snapshot(labels, **fields[key]), scraped_at)
            for key, (labels, scraped_at) in scrapes.items()
            if key[1].isdecimal() and "start_time" in fields[key]
        ]
        # The series of a stall goes as its rank ends.
        ended = [at - (s.age_seconds or 0.0) for s, at in found if s.state != "running"]
        stalls = self._last_stalls(moment, own, min(ended)) if ended else {}
        # Under `abort_after` it stays, and would then make a stopped rank seem silent.
        kept = [(s, at) for s, at in found if s.state == "stopped" and s.incident]
        running = self._last_running(moment, own, min(ended)) if kept else {}
        for snapshot, at in kept:
            key = _key(snapshot.labels)
            stopped_at = at - (snapshot.age_seconds or 0.0)
            stalls[key] = max(running.get(key, 0.0), stopped_at), dict(snapshot.incident or {})
        return [
            self._sighting(snapshot, scraped_at, moment, stalls.get(_key(snapshot.labels)))
            for snapshot, scraped_at in found
        ]

    def _last_stalls(
        self, moment: float, matchers: str, since: float
    ) -> dict[tuple[str, str], tuple[float, Labels]]:
        selector = f'{_INCIDENT}{{{matchers},kind="stall"}}'
        series = self._prometheus.samples(moment, selector, moment - since + 2 * self.interval)
        series.sort(key=lambda one: one[1][-1][0])
        return {_key(labels): (points[-1][0], labels) for labels, points in series}

    def _last_running(
        self, moment: float, matchers: str, since: float
    ) -> dict[tuple[str, str], float]:
        selector = f'{_STATE}{{{matchers},state="running"}}'
        series = self._prometheus.samples(moment, selector, moment - since + self.interval)
        times = ((at, _key(labels)) for labels, points in series for at, value in points if value)
        return {key: at for at, key in sorted(times)}

    def _sighting(
        self,
        snapshot: Snapshot,
        scraped_at: float,
        moment: float,
        stall: tuple[float, Labels] | None,
    ) -> Sighting:
        read_at = clocks.read_at(snapshot)
        ahead = read_at - scraped_at
        is_old = self.now - scraped_at > _SCRAPES_MISSED * self.interval + _DELIVERY_SECONDS
        missed_at = read_at + self.interval if is_old or moment < self.now else None
        state = labelled.state_of(snapshot, stall and (stall[0] + ahead, stall[1]), missed_at)
        doubt = _SCRAPE_DOUBT_SECONDS
        return Sighting(state, ahead + self.ahead - doubt, self._doubt + doubt)


def _key(labels: Mapping[str, str]) -> tuple[str, str]:
    return labels.get("instance", ""), labels.get("rank", "")
