"""The lines that a rank writes to stderr by itself, since a job's output is where people look."""

from __future__ import annotations

import logging
import os
import select
import shlex
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from otel_train.core import formats, messages
from otel_train.core.bad_steps import Nonfinite
from otel_train.core.facts import FactSheet
from otel_train.core.incidents import Incident
from otel_train.core.interruptions import pass_on_interruption, tolerating
from otel_train.core.rank_state import RankState
from otel_train.core.records import STEP_PHASES, Snapshot
from otel_train.core.resources import CHECKPOINT_DISK, MEMORY
from otel_train.core.threads import Errands
from otel_train.export import claims
from otel_train.export.rank_files import RankReader
from otel_train.incidents.account import account_of
from otel_train.incidents.finding import Finding, Section
from otel_train.incidents.live import runs_of
from otel_train.incidents.watch import News
from otel_train.runlog.lead import is_lead

_KINDS = ("nonfinite", "bug", "diverged", "oom")
# By then the detectors have seen the same steps as the snapshot, and the other ranks have too.
_SETTLING_SECONDS = 3.0
# After this many more steps, a NaN has either passed or reached every rank's weights.
_SPREAD_STEPS = 2
_SOON_SECONDS = 3600.0
_SHORTAGE_LOOK_SECONDS = 15.0
_EXIT_SECONDS = 1.0
_MAX_CHARACTERS = 1000

# For the last lines: a shorter run is mostly warm-up.
_JUDGED_SECONDS = 30.0
_JUDGED_STEPS = 20
_COSTLY_SHARE = 0.2
_COSTS_NAMED = 2
# The findings on speed whose advice is a setting. Any other needs a line of code to name.
_HAVE_SETTING = (
    "data",
    "gc",
    "recompiles",
    "threads",
    "cpu_throttled",
    "fp32",
    "optimizer",
    "no_sync",
    "pipeline_bubble",
)


class _Topic(NamedTuple):
    """Something that is said once."""

    kind: str  # of the finding on it
    form: str = ""  # such as the cause of a bug


class VerdictLines:
    """The background thread tells it of each publication, and the closing thread of the last.

    Its sentences are those of `why`, for the ranks of this node. Each stalled rank speaks for
    itself. What the shared weights bring to every rank is left to the job's first rank, and
    anything else is said once on each node that has it.
    """

    def __init__(self, facts: FactSheet) -> None:
        self._facts = facts
        self._news = News([], [], None)
        self._stalls: set[str] = set()
        self._said: set[_Topic] = set()
        self._due_at: dict[_Topic, float] = {}
        self._has_closed = False

    def tell(
        self, news: News | None, snapshot: Snapshot, directory: Path | None, *, final: bool
    ) -> None:
        """`directory` is where the node's ranks publish."""
        self._news = news or self._news
        stalls = [i for i in self._news.incidents if i.is_open_stall and i.id not in self._stalls]
        topics = self._due_topics(snapshot, final or snapshot.state != "running")
        is_closing = final and not self._has_closed and self._judges_speed(snapshot)
        if not (stalls or topics or is_closing) or not _stderr_has_room():
            return
        self._has_closed |= final
        for stall in stalls:
            self._stalls.add(stall.id)
            line = f"{_name(snapshot)} (pid {stall.pid}) is stalled. {stall.summary}"
            _say(line + _pointer(directory))
        if not (topics or is_closing):
            return
        read = self._findings_in_time if final else self._findings
        findings = read(snapshot, directory)
        for topic, incident in topics.items():
            self._tell_of(topic, incident, findings, snapshot, directory)
        if is_closing and (lines := _costs(findings)):
            if directory is not None:
                run_id = shlex.quote(snapshot.labels["run_id"])
                lines.append(f"`otel-train why --run {run_id}` has the budget of a step.")
            for line in lines:
                if _stderr_has_room():
                    _say(line)

    def _due_topics(self, snapshot: Snapshot, is_ending: bool) -> dict[_Topic, Incident | None]:
        now = time.monotonic()
        topics = {t: i for t, i in self._topics(snapshot, is_ending) if t not in self._said}
        self._due_at = due_at = {
            topic: self._due_at.get(topic, now if incident is None else now + _SETTLING_SECONDS)
            for topic, incident in topics.items()
        }
        return {t: incident for t, incident in topics.items() if is_ending or now >= due_at[t]}

    def _topics(
        self, snapshot: Snapshot, is_ending: bool
    ) -> Iterator[tuple[_Topic, Incident | None]]:
        """What this rank would say of its present state."""
        for incident in reversed(self._news.incidents):  # so that the first of a topic counts
            if incident.kind in _KINDS and self._is_ours_to_tell(incident, snapshot, is_ending):
                yield _topic_of(incident), incident
        if is_ending:
            return
        for resource, seconds in snapshot.resource_seconds_left.items():
            if seconds < _SOON_SECONDS:
                yield _Topic("host_memory" if resource == MEMORY else resource), None
        if snapshot.checkpoint_room == 0:
            yield _Topic(CHECKPOINT_DISK), None
        if any(seconds < _SOON_SECONDS for seconds in snapshot.memory_seconds_left.values()):
            yield _Topic("memory_growth"), None

    def _is_ours_to_tell(self, incident: Incident, snapshot: Snapshot, is_ending: bool) -> bool:
        is_first = is_lead(self._facts.current, has_loss=True)  # of its pipeline stage
        if incident.kind == "diverged":
            return is_first and incident.ended_at is None
        if incident.kind != "nonfinite" or incident.ended_at is not None:
            return True
        began = max(incident.steps, default=0)
        if (snapshot.global_step or 0) >= began + _SPREAD_STEPS:
            return is_first
        return is_ending or any(other.is_open_stall for other in self._news.incidents)

    def _tell_of(
        self,
        topic: _Topic,
        incident: Incident | None,
        findings: list[Finding],
        snapshot: Snapshot,
        directory: Path | None,
    ) -> None:
        if (finding := next((f for f in findings if _is_on(f, topic, incident)), None)) is not None:
            line = " ".join(filter(None, [finding.sentence, finding.advice]))
        elif incident is not None:
            line = f"{_name(snapshot)} has an incident. {incident.summary}"
        else:  # the run may end in time, or the growth may be a neighbour's
            self._due_at[topic] = time.monotonic() + _SHORTAGE_LOOK_SECONDS
            return
        self._said.add(topic)
        if directory is None:  # the ranks cannot agree, but all of them run the same script
            is_ours = topic.kind != "bug" or not self._facts.current.placement.local_rank
        else:
            since = snapshot.start_time or 0.0
            is_ours = claims.claim(directory, snapshot.labels["run_id"], str(topic), since)
        if is_ours:
            _say(line + _pointer(directory))

    def _judges_speed(self, snapshot: Snapshot) -> bool:
        if (profile := self._news.profile) is None or snapshot.state == "failed":
            return False
        seconds = sum(profile.phase_seconds.get(phase, 0.0) for phase in STEP_PHASES)
        is_long = seconds >= _JUDGED_SECONDS and profile.steps >= _JUDGED_STEPS
        return is_long and is_lead(self._facts.current, snapshot.loss is not None)

    def _findings_in_time(self, snapshot: Snapshot, directory: Path | None) -> list[Finding]:
        """The exit does not wait for the findings' modules to come from a slow disk."""
        errands = Errands[list[Finding]]("otel-train-verdict")

        def read() -> list[Finding] | None:
            with tolerating(Exception):  # or the thread would print a traceback
                return self._findings(snapshot, directory)
            return None

        try:
            return errands.run(read, _EXIT_SECONDS) or []
        except RuntimeError:  # Python 3.12.0 to 3.12.2 start no thread at exit
            pass_on_interruption()
            return self._findings(snapshot, directory)

    def _findings(self, snapshot: Snapshot, directory: Path | None) -> list[Finding]:
        if "rank" not in snapshot.labels:
            return []
        own = RankState(
            snapshot, self._news.incidents, self._news.profile, time.time(), os.getpid()
        )
        states = [own]
        for peer in RankReader(directory).processes() if directory else ():
            is_peer = peer.run_id == own.run_id and peer.number != own.number
            if is_peer and peer.seen_at >= own.started_at:
                # A peer that is a moment behind this rank's end has not been left waiting.
                if own.state in ("finished", "stopped") and peer.is_running:
                    peer = replace(peer, snapshot=replace(peer.snapshot, state=own.state))
                states.append(peer)
        return list(account_of(runs_of(states)[0]).findings)


def _topic_of(incident: Incident) -> _Topic:
    """A harmless NaN or OOM does not use up the line of one that ruins the run."""
    form = incident.cause if incident.kind == "bug" else ""
    if isinstance(bad := incident.evidence, Nonfinite):
        is_brief = bad.figure != "loss_scale" and (bad.bad_steps or 0) <= _SPREAD_STEPS
        form = "brief" if is_brief and incident.ended_at is not None else "lasting"
    return _Topic(incident.kind, "fatal" if incident.is_fatal else form)


def _is_on(finding: Finding, topic: _Topic, incident: Incident | None) -> bool:
    is_over = incident is not None and (
        not incident.is_fatal if incident.kind == "oom" else incident.ended_at is not None
    )
    if (finding.kind, finding.section) != (
        topic.kind,
        Section.PAST if is_over else Section.CURRENT,
    ):
        return False
    return topic.kind != "bug" or getattr(finding.incident, "cause", None) == topic.form


def _costs(findings: list[Finding]) -> list[str]:
    """Two lines for each of the costliest things that can be mended."""
    costly = [
        finding
        for finding in findings
        if finding.section == Section.SPEED
        and (finding.cost or 0.0) > _COSTLY_SHARE
        and finding.advice
        and (finding.place is not None or finding.kind in _HAVE_SETTING)
    ]
    lines = []
    for finding in sorted(costly, key=lambda finding: -(finding.cost or 0.0))[:_COSTS_NAMED]:
        lines += [finding.sentence, " ".join([*finding.details, finding.advice or ""])]
    return lines


def _name(snapshot: Snapshot) -> str:
    if snapshot.info.get("world_size") == "1":
        return "the process"
    return f"rank {snapshot.labels.get('rank', '?')} on {snapshot.labels['host']}"


def _pointer(directory: Path | None) -> str:
    return "" if directory is None else " `otel-train why` says more."


def _say(line: str) -> None:
    messages.announce(formats.printable(line[:_MAX_CHARACTERS]), logging.WARNING)


def _stderr_has_room() -> bool:
    """A pipe that nobody reads would hold up the rank's thread, and its exit, for good."""
    with tolerating(OSError, ValueError):
        return bool(select.select([], [2], [], 0)[1])
    return True
