"""Brings the times of hosts whose clocks differ onto one clock: the one that most of them keep."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from otel_train.core.rank_state import RankState
from otel_train.core.records import Snapshot

# Clocks that seem this close are taken to agree, since NTP does better than our measurement.
_CLOSE_SECONDS = 0.1


class Sighting(NamedTuple):
    """A process with its times on its host's clock, and how that clock compares with ours."""

    state: RankState
    ahead: float  # in seconds
    doubt: float  # by how much that may be wrong, either way


def published_at(snapshot: Snapshot) -> float:
    """On its host's clock."""
    return (snapshot.start_time or 0.0) + sum(snapshot.phase_seconds.values())


def read_at(snapshot: Snapshot) -> float:
    """What its host's clock showed as the endpoint read the snapshot."""
    return published_at(snapshot) + (snapshot.age_seconds or 0.0)


def seen_at(snapshot: Snapshot) -> float:
    """On its host's clock. A rank that has ended was last seen as it published."""
    return read_at(snapshot) if snapshot.state == "running" else published_at(snapshot)


def compare(their_time: float, asked_at: float, answered_at: float) -> tuple[float, float]:
    """How far ahead a clock is that was read between these times of ours, and the doubt of that."""
    doubt = (answered_at - asked_at) / 2
    return their_time - asked_at - doubt, doubt


def on_one_clock(sightings: Sequence[Sighting]) -> list[RankState]:
    if not sightings:
        return []
    ordered, half = sorted(sightings, key=lambda one: one.ahead), len(sightings) // 2
    usual = min(ordered[half], ordered[-half - 1], key=lambda one: abs(one.ahead))
    return [
        one.state
        if abs(one.ahead - usual.ahead) <= one.doubt + usual.doubt + _CLOSE_SECONDS
        else _shifted(one.state, usual.ahead - one.ahead)
        for one in sightings
    ]


def _shifted(state: RankState, seconds: float) -> RankState:
    return replace(
        state,
        incidents=[incident.shifted(seconds) for incident in state.incidents],
        seen_at=state.seen_at + seconds,
        missed_at=state.missed_at and state.missed_at + seconds,
        clock_offset=seconds,
    )
