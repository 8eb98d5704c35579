"""The figures that the findings on speed work out from each rank's profile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from otel_train.core.profile import Profile
from otel_train.core.rank_state import RankState
from otel_train.core.records import STEP_PHASES


class Pace:
    """How one rank has spent its time."""

    def __init__(self, rank: RankState, profile: Profile) -> None:
        self.rank = rank
        self.profile = profile
        self.steps = profile.steps
        self.phases: Mapping[str, float] = defaultdict(float, profile.phase_seconds)
        self.seconds = sum(self.phases[phase] for phase in STEP_PHASES)  # in steps
        self.all_seconds = sum(self.phases.values())  # with the time between the steps
        self.busy = profile.busy_seconds
        self.waited = 0.0 if self.busy is None else max(self.seconds - self.busy, 0.0)
        self.stage = rank.stage or "0"
