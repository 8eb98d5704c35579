"""A run's mean step on its mean rank, in parts that add up to it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from otel_train.core import formats
from otel_train.core.budget import ALL_OR_NONE, PARTS, WAIT_PARTS
from otel_train.core.rank_state import RankState
from otel_train.incidents.speed.imbalance import Imbalance, imbalance_of
from otel_train.incidents.speed.pace import Pace, paces_of

# Smaller parts get no line beside the picture.
_SHOWN_SHARE = 0.005


@dataclass(frozen=True)
class Budget:
    paces: Sequence[Pace]
    parts: Mapping[str, float]  # in seconds, and in the order in which they are stacked
    imbalance: Imbalance | None

    @property
    def step_seconds(self) -> float:
        return sum(self.parts.values())

    def share(self, *parts: str) -> float:
        return sum(self.parts.get(part, 0.0) for part in parts) / self.step_seconds

    @property
    def costliest(self) -> list[str]:
        """The parts that are large enough to list."""
        shown = (part for part in self.parts if self.share(part) >= _SHOWN_SHARE)
        return sorted(shown, key=self.parts.__getitem__, reverse=True)

    @property
    def sentence(self) -> str:
        step = f"A step takes {formats.duration(self.step_seconds)}"
        if (ideal := self.parts.get("ideal")) is None:
            return f"{step}."
        mfu = formats.percent(self.share("ideal"))
        return f"{step}, and the model's FLOPs need {formats.duration(ideal)} (MFU {mfu})."


def budget_of(ranks: Sequence[RankState]) -> Budget | None:
    if not (paces := paces_of(ranks)):
        return None
    names = {part for pace in paces for part in pace.parts}
    parts = {part: fmean(pace.parts.get(part, 0.0) for pace in paces) for part in names}
    waits = [part for part in WAIT_PARTS.values() if part in parts]
    unknown = [p for p in ALL_OR_NONE if p in parts and not all(p in one.parts for one in paces)]
    if any(pace.busy is None for pace in paces):
        unknown, waits = unknown + waits, []
    for part in unknown:
        parts["compute"] = parts.get("compute", 0.0) + parts.pop(part)
    imbalance = imbalance_of(paces, {part: parts[part] for part in waits}) if waits else None
    if imbalance is not None:
        parts |= {"imbalance": imbalance.seconds, **imbalance.other_waits}
    ordered = {part: parts[part] for part in PARTS if part in parts}
    return Budget(paces, ordered, imbalance) if 0 < sum(ordered.values()) < math.inf else None
