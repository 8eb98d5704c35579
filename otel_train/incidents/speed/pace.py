"""One rank's mean step, from its profile."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

from otel_train.core.budget import PARTS, WAIT_PARTS
from otel_train.core.criteria import STEPS_TO_JUDGE
from otel_train.core.profile import Profile
from otel_train.core.rank_state import RankState
from otel_train.core.records import OUTSIDE_STEPS, STEP_PHASES


class Pace:
    """All of its times are seconds of a mean step."""

    def __init__(self, rank: RankState, profile: Profile) -> None:
        self.rank = rank
        self.profile = profile
        self.steps = steps = profile.steps
        self.stage = rank.stage or "0"
        self.phases: Mapping[str, float] = defaultdict(
            float, {phase: seconds / steps for phase, seconds in profile.phase_seconds.items()}
        )
        self.seconds = sum(self.phases[phase] for phase in STEP_PHASES)
        self.paused = sum(self.phases[phase] for phase in OUTSIDE_STEPS)  # on top of that
        self.with_pauses = self.seconds + self.paused
        self.busy = None if profile.busy_seconds is None else profile.busy_seconds / steps
        self.waited = 0.0 if self.busy is None else max(self.seconds - self.busy, 0.0)
        known = {p: seconds / steps for p, seconds in profile.part_seconds.items() if p in PARTS}
        self.parts = known or self._parts_by_phase()

    def share(self, *parts: str) -> float:
        return sum(self.parts.get(part, 0.0) for part in parts) / self.seconds

    def _parts_by_phase(self) -> dict[str, float]:
        """A log with no parts does not place the waits, so each phase gets the least it can."""
        waited = self.waited
        if (outside := self.profile.busy_outside_graphs_seconds) is not None:
            waited = max(self.seconds - self.phases["backward"] - outside / self.steps, 0.0)
        parts = {phase: max(self.phases[phase] - waited, 0.0) for phase in ("optimizer", "other")}
        parts["data"] = min(self.phases["data"], self.seconds - self.waited)
        if self.waited:
            parts[WAIT_PARTS["other"]] = self.waited
        return parts | {"compute": max(self.seconds - sum(parts.values()), 0.0)}


def paces_of(ranks: Iterable[RankState]) -> list[Pace]:
    """Of those that have taken enough steps to be judged."""
    judged = (rank for rank in ranks if rank.profile and rank.profile.steps >= STEPS_TO_JUDGE)
    paces = (Pace(rank, rank.profile) for rank in judged if rank.profile)
    return [pace for pace in paces if pace.seconds > 0]
