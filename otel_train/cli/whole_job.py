"""Reads a run by its id: from the endpoints that Prometheus names, and else from its series."""

from __future__ import annotations

import argparse
import difflib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from rich.console import Console
from rich.progress import Progress

from otel_train.cli import CommandError, endpoints
from otel_train.cli.prometheus import Labels, Prometheus, equals, one_of
from otel_train.cli.stored_series import COUNTERS, STARTED, TARGET_LABELS, Moments, StoredSeries
from otel_train.core import formats, network
from otel_train.core.profile import Profile
from otel_train.core.rank_state import Lacks, RankState
from otel_train.core.records import Snapshot
from otel_train.incidents import clocks
from otel_train.incidents.clocks import Sighting
from otel_train.incidents.live import runs_of
from otel_train.incidents.run_state import RunState

_DAY = 86_400.0
_HISTORY_SECONDS = 30 * _DAY
# A start's end is told for this long after the next start, if that followed within this time too.
_RESTART_SECONDS = _DAY
# How far back the counters are compared, and how long before the last step a rank is looked for.
_BASELINE_SECONDS = 300.0
# How long the ranks of one start may take to follow its first.
_STARTING_SECONDS = 300.0
_RUNS_LISTED = 20
_ADDRESS = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\]):\d{1,5}", re.ASCII)
# The chart and the example of a Prometheus give this to the targets that are to have ranks.
_EXPECTED = 'endpoint="otel-train"'


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("asking a whole job")
    group.add_argument("--prometheus", metavar="URL", help="the Prometheus that scrapes the job")
    group.add_argument(
        "--run", metavar="ID", help="the run's id; `why` also finds it in this node's record"
    )
    group.add_argument("--namespace", metavar="NS", help="its namespace, if several have that id")


def named_in(arguments: argparse.Namespace, places: Sequence[str]) -> WholeJob | None:
    if arguments.prometheus is None:
        if arguments.namespace is not None:
            raise CommandError("--namespace needs --prometheus URL")
        if arguments.run is not None and places:
            raise CommandError(f"--run finds the run itself, so leave out {places[0]!r}")
        if arguments.run is not None:
            raise CommandError("--run needs --prometheus URL")
        return None
    if places:
        raise CommandError(f"--prometheus finds the endpoints itself, so leave out {places[0]!r}")
    return WholeJob(Prometheus(arguments.prometheus), arguments.run, arguments.namespace)


class WholeJob:
    """One run in one namespace of a Prometheus."""

    def __init__(self, prometheus: Prometheus, run_id: str | None, namespace: str | None) -> None:
        self.prometheus, self.run_id = prometheus, (run_id or "").encode(errors="replace").decode()
        self._since = prometheus.clock()[0] - _HISTORY_SECONDS
        if not run_id:
            raise CommandError(f"--prometheus needs --run ID. {self._known_runs(namespace)}")
        self.matchers = equals("run_id", self.run_id)
        selector = f"{STARTED}{{{self.matchers}}}"
        self._namespaces = prometheus.label_values("namespace", selector, self._since)
        if namespace is None and len(self._namespaces) > 1:
            raise CommandError(f"{self._whereabouts()} Choose one with --namespace.")
        self.namespace = next(iter(self._namespaces), None) if namespace is None else namespace
        if self.namespace is not None:
            self.matchers += "," + equals("namespace", self.namespace)

    def read(self, *, with_progress: bool = False) -> RunState:
        series = StoredSeries(self.prometheus, self.matchers)
        if (end := series.last_seen(series.now, self._since)) is None:
            raise CommandError(self._unknown())
        console = Console(stderr=True)
        is_shown = with_progress and console.is_terminal
        with Progress(console=console, transient=True, disable=not is_shown) as bar:
            if (run := _Reading(self, series, end, bar).run()) is None:
                raise CommandError(self._unknown())
        return run

    def _unknown(self) -> str:
        where = f" in the namespace {self.namespace!r}" if self.namespace else ""
        unknown = f"Prometheus at {self.prometheus.url} knows no run {self.run_id!r}{where}."
        if set(self._namespaces) - {self.namespace}:
            return f"{unknown} {self._whereabouts()}"
        return f"{unknown} {self._known_runs(self.namespace)}"

    def _whereabouts(self) -> str:
        spaces = "namespaces" if len(self._namespaces) > 1 else "namespace"
        named = formats.listed(map(repr, self._namespaces))
        return f"There is a run {self.run_id!r} in the {spaces} {named}."

    def _known_runs(self, namespace: str | None) -> str:
        selector = f"{STARTED}{{{equals('namespace', namespace) if namespace else ''}}}"
        if not (known := self.prometheus.label_values("run_id", selector, self._since)):
            if namespace:
                return f"That namespace has no runs. {self._known_runs(None)}"
            return f"It has no `{STARTED}` from the last 30 days, so check that it scrapes the job."
        named = list(map(repr, difflib.get_close_matches(self.run_id, known, _RUNS_LISTED, 0)))
        return f"It knows {formats.listed(named, len(known) - len(named))}."


class _Reading:
    """One look at the job. `end` is the last moment at which Prometheus showed any of its ranks."""

    def __init__(self, job: WholeJob, series: StoredSeries, end: float, bar: Progress) -> None:
        self._job, self._series, self._end, self._bar = job, series, end, bar
        self._prometheus = job.prometheus
        self._targets = series.targets(end)
        self._asked: set[str] = set()
        # An endpoint's own answer comes before what is stored of the same process.
        self._live: list[Sighting] = []
        self._stored: list[Sighting] = []

    def run(self) -> RunState | None:
        self._ask(self._targets)
        answered = {one.state.snapshot.labels["instance"] for one in self._live}
        self._read_stored({self._end: self._targets.keys() - answered})
        if not (self._live or self._stored):
            return None
        run = self._state()
        if run.missing:
            self._find_missing(run, self._end)
            self._ask(self._unscraped(self._state()))
            run = self._state()
        run = self._with_earlier_start(run)
        idle = self._idle_targets(run) if run.missing else []
        ranks = self._with_network_errors(run)
        return replace(run, ranks=ranks, readings=self._readings(run), idle_targets=idle)

    def _state(self) -> RunState:
        self._stored.sort(key=lambda one: -clocks.read_at(one.state.snapshot))
        sightings = [*self._live, *self._stored]
        states = clocks.on_one_clock(sightings)
        self._lead = sightings[0].ahead + states[0].clock_offset - self._series.ahead
        return runs_of(states)[0]

    def _stored_time(self, at: float) -> float:
        """A time of the run's state, on Prometheus's clock."""
        return at - self._lead

    def _ask(self, targets: dict[str, Labels]) -> None:
        """If none of a first few answers and some time out, the pods are out of our reach."""
        due = sorted(
            filter(_ADDRESS.fullmatch, targets.keys() - self._asked - self._taken(targets))
        )
        self._asked.update(due)
        task = self._bar.add_task("Asking endpoints", total=len(due), visible=bool(due))
        first = due[:: len(due) // endpoints.AT_ONCE + 1] if len(due) > endpoints.AT_ONCE else due
        for instances in (first, sorted(set(due) - set(first))):
            urls = [f"http://{instance}/metrics" for instance in instances]
            timeouts, answers = 0, endpoints.ask(urls, given_by_user=False)
            for instance, answer in zip(instances, answers, strict=True):
                self._bar.advance(task)
                timeouts += answer.has_timed_out
                self._live += self._of_this_run(answer.sightings, targets[instance])
            if timeouts and not self._live:
                break
        self._bar.update(task, completed=len(due))

    def _taken(self, instances: Collection[str]) -> set[str]:
        """The addresses that have passed to another namespace, where a run may have the same id."""
        if not (instances and self._job.namespace):
            return set()
        up, own = f"up{{{one_of('instance', instances)},", equals("namespace", self._job.namespace)
        query = f'{up}namespace!=""}} unless on (instance) {up}{own}}}'
        return {labels["instance"] for labels, _ in self._prometheus.at(self._series.now, query)}

    def _of_this_run(self, sightings: Iterable[Sighting], target: Labels) -> Iterator[Sighting]:
        """Without its incidents, an answer says less than the stored series do."""
        added = {name: target[name] for name in ("instance", *TARGET_LABELS) if name in target}
        for one in sightings:
            state, labels = one.state, one.state.snapshot.labels
            if state.run_id == self._job.run_id and Lacks.INCIDENTS not in state.lacks:
                snapshot = replace(state.snapshot, labels={**labels, **added})
                yield one._replace(state=replace(state, snapshot=snapshot))

    def _read_stored(self, moments: Moments) -> None:
        if total := sum(map(len, moments.values())):
            task = self._bar.add_task("Reading stored series", total=total)
            self._stored += self._series.processes(moments, partial(self._bar.advance, task))

    def _find_missing(self, start: RunState, until: float) -> None:
        """Ranks that went before the others did. Those that went mid-training stay unknown."""
        since = self._stored_time(start.moved_at) - _BASELINE_SECONDS
        self._read_stored(_latest(self._series.ends(min(since, until), until)))

    def _unscraped(self, run: RunState) -> dict[str, Labels]:
        """The start's targets that Prometheus has lost, and that this machine may yet reach."""
        since = self._stored_time(min(rank.started_at for rank in run.ranks))
        known = self._prometheus.label_values("instance", self._series.started, since)
        if not (lost := set(known) - self._targets.keys()):
            return {}
        selector = f"{STARTED}{{{self._job.matchers},{one_of('instance', lost)}}}"
        seconds = max(round(self._series.now - since), 1)
        query = f"topk by (instance) (1, last_over_time({selector}[{seconds}s]))"
        return {row["instance"]: row for row, _ in self._prometheus.at(self._series.now, query)}

    def _with_earlier_start(self, run: RunState) -> RunState:
        series = self._series
        began = self._stored_time(min(rank.started_at for rank in run.ranks))
        if self._end - began > _RESTART_SECONDS:
            return run
        # A scrape that began just before the start may already show it.
        if (before := series.last_seen(began - 1, began - _RESTART_SECONDS)) is None:
            return run
        until = min(began + _STARTING_SECONDS, self._end)
        self._read_stored(_latest(series.ends(before - series.interval, until)))
        run = self._state()
        if run.earlier and (start := RunState(run.run_id, run.earlier[-1])).missing:
            self._find_missing(start, before)
            run = self._state()
        return run

    def _readings(self, run: RunState) -> list[list[RankState]]:
        """The counters from some minutes ago while the run steps, and a scrape ago in a hang."""
        if not run.running or all(rank.is_stalled for rank in run.running):
            return []
        interval = self._series.interval
        moment = self._end - interval
        if not run.is_overdue:
            began = self._stored_time(max(rank.started_at for rank in run.ranks))
            moment = min(max(self._end - _BASELINE_SECONDS, began + 2 * interval), moment)
        found = self._earlier(run.running, moment, COUNTERS)
        return [[RankState(snapshot, lacks=Lacks.INCIDENTS) for snapshot in found]]

    def _with_network_errors(self, run: RunState) -> list[RankState]:
        """Where the steps have ceased, a stored rank gets the recent errors that a profile has."""
        bare = [
            rank
            for rank in run.ranks
            if Lacks.EVIDENCE in rank.lacks
            and rank.snapshot.network_errors
            and rank.missed_at is None
            and (rank.incidents or run.is_overdue)
        ]
        since = run.moved_at - network.RECENT_SECONDS
        found = self._earlier(bare, self._stored_time(since), ("start_time", "network_errors"))
        before = {(s.labels["rank"], s.start_time): s.network_errors for s in found}
        profiled = {}
        for rank in bare:
            now = rank.snapshot
            then = {} if rank.started_at > since else before.get((str(rank.number), now.start_time))
            if then is not None:
                recent = {kind: n - then.get(kind, 0) for kind, n in now.network_errors.items()}
                profile = Profile(steps=0, phase_seconds={}, network_errors=recent)
                profiled[rank] = replace(rank, profile=profile)
        return [profiled.get(rank, rank) for rank in run.ranks]

    def _earlier(
        self, ranks: Sequence[RankState], moment: float, fields: Collection[str]
    ) -> list[Snapshot]:
        instances = set(map(_instance, ranks))
        task = self._bar.add_task(
            "Reading earlier counters", total=len(instances), visible=bool(ranks)
        )
        return self._series.counters({moment: instances}, fields, partial(self._bar.advance, task))

    def _idle_targets(self, run: RunState) -> list[str]:
        """The targets without ranks that have all the labels that the run's own share."""
        query = f"up{{{one_of('instance', self._targets)},{_EXPECTED}}}"
        if not (own := [set(row.items()) for row, _ in self._prometheus.at(self._end, query)]):
            return []
        apart = ("__name__", "instance", *TARGET_LABELS)
        shared = (equals(name, text) for name, text in set.intersection(*own) if name not in apart)
        query = f"up{{{','.join(shared)}}} unless on (instance) {STARTED}"
        had_ranks = set(map(_instance, run.ranks))
        rows = (row for row, _ in self._prometheus.at(self._end, query))
        return sorted(_target_name(row) for row in rows if row["instance"] not in had_ranks)


def _instance(rank: RankState) -> str:
    return rank.snapshot.labels.get("instance", "")


def _target_name(labels: Labels) -> str:
    name = f"pod {labels['pod']}" if "pod" in labels else labels["instance"]
    return f"{name} on {labels['node']}" if "node" in labels else name


def _latest(moments: Moments, most: int = 4) -> Moments:
    """The last few of each instance, since a job that restarts in a loop has any number."""
    kept, counts = defaultdict(list), defaultdict[str, int](int)
    for moment in sorted(moments, reverse=True):
        for instance in moments[moment]:
            counts[instance] += 1
            if counts[instance] <= most:
                kept[moment].append(instance)
    return kept
