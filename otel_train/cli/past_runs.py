"""The runs that this node's runtime directory knows of, for `why` with no endpoint to ask."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import datetime

from otel_train.cli import CommandError, endpoints
from otel_train.core import formats
from otel_train.core.rank_state import RankState
from otel_train.core.settings import label_text
from otel_train.export.directory import ENDED_SECONDS, users_directory
from otel_train.export.node_record import NodeRecord
from otel_train.incidents.live import runs_of
from otel_train.incidents.run_state import RunState


class NodeRuns:
    """The node's record, and the ranks that have yet to go into it."""

    def __init__(self, on_problem: Callable[[str], object]) -> None:
        self._record = NodeRecord(users_directory(), on_problem)
        self._record.check_owner()
        self._record.tidy()
        self._unmoved = self._record.unmoved()

    def going(self) -> list[RunState]:
        """They may have no endpoint that can be asked, or one on another port."""
        runs = [run for run in runs_of(self._unmoved) if run.is_going]
        if runs:  # a second reading tells who works and who waits
            time.sleep(endpoints.READING_SECONDS)
            self._unmoved, ids = self._record.unmoved(), {run.run_id for run in runs}
            runs = runs_of([state for state in self._unmoved if state.run_id in ids], [runs])
        return runs

    def newest(self) -> RunState | None:
        candidates = [*self._unmoved, *itertools.islice(self._record.last_ranks(), 1)]
        last = max(candidates, key=lambda state: state.seen_at, default=None)
        return None if last is None else self.find(last.run_id)

    def find(self, run_id: str) -> RunState | None:
        states = [*self._record.states_of(run_id), *self._unmoved]
        launches = _launches(state for state in states if state.run_id == run_id)
        if not launches:
            return None
        *before, run = [runs_of(launch)[0] for launch in launches]
        earlier = [start for other in before for start in (*other.earlier, other.ranks)]
        return replace(run, earlier=[*earlier, *run.earlier])

    def named(self, run_id: str) -> RunState:
        """The error for an unknown id lists the known ones."""
        run_id = label_text(run_id)
        if any(state.run_id == run_id and state.is_running for state in self._unmoved):
            for going in self.going():
                if going.run_id == run_id:
                    return going
        if (run := self.find(run_id)) is not None:
            return run
        unknown = f"this node has no record of a run {run_id!r}"
        if lines := _listing([*self._unmoved, *self._record.last_ranks()]):
            raise CommandError("\n".join([f"{unknown}. It has these:", *lines]))
        raise CommandError(
            f"{unknown}, or of any other, in {self._record.folder}. For a run on other nodes, "
            "add --prometheus URL."
        )


def _launches(states: Iterable[RankState]) -> list[list[RankState]]:
    """Oldest first. A run that comes back to a node days later may have other ranks there."""
    launches: list[list[RankState]] = []
    ended_at = -math.inf
    for state in sorted(states, key=lambda state: state.started_at):
        if state.started_at > ended_at + ENDED_SECONDS:
            launches.append([])
        launches[-1].append(state)
        ended_at = max(ended_at, state.seen_at)
    return launches


def _listing(states: Iterable[RankState]) -> list[str]:
    """A line for each run, the newest first."""
    by_time = sorted(states, key=lambda state: (state.is_running, state.seen_at))
    last = {state.run_id: state for state in by_time}
    names = {run_id: formats.printable(run_id) for run_id in last}
    width = max(map(len, names.values()), default=0)
    lines = []
    for state in reversed(by_time):
        if last[state.run_id] is state:
            when = "running" if state.is_running else f"ended {_when(state.seen_at)}"
            lines.append(f"  {names[state.run_id]:{width}}  {when}")
    return lines


def ending_of(run: RunState) -> str:
    """The sentence that keeps a past run from being taken for one that is going."""
    return f"This is a past run. It ended {_when(run.seen_at)}."


def _when(at: float) -> str:
    ago = formats.duration(max(time.time() - at, 1.0))
    return f"{ago} ago, on {datetime.fromtimestamp(at).astimezone():%Y-%m-%d at %H:%M %Z}"
