"""What the findings on speed share: the bar that each must clear, and its price."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from otel_train.core import formats
from otel_train.core.stacks import SampledLine
from otel_train.incidents import words
from otel_train.incidents.finding import Finding, Section, numbers, on_ranks, subject, verb
from otel_train.incidents.run_state import RunState
from otel_train.incidents.speed.pace import Pace

# A cause is named once mending it may save this share of the step time.
WORTH_NAMING = 0.1
_NEARLY_ALL = 0.95


def priced(
    kind: str, saving: float, sentence: str, advice: str | None = None, **more: Any
) -> Finding:
    """`advice` is given only where there is a line, a setting or a change to name."""
    saving = min(saving, 1.0)
    price = f"up to {saving:.0%}" if saving < _NEARLY_ALL else "up to nearly the whole step"
    sentence += f" Mending it would save {price}."
    return Finding(kind, Section.SPEED, sentence, advice=advice, cost=saving, **more)


class Worst(NamedTuple):
    """The rank that loses most to something, with those that lose nearly as much."""

    pace: Pace
    share: float  # of its step time
    ranks: tuple[int, ...]
    who: str  # to begin a sentence
    where: str  # to end a clause

    @property
    def amount(self) -> str:
        seconds = formats.duration(self.share * self.pace.seconds)
        return f"{'up to ' if len(self.ranks) > 1 else ''}{seconds} of a step"

    def verb(self, singular: str, plural: str) -> str:
        return verb(self.ranks, singular, plural)

    def finding(self, kind: str, sentence: str, advice: str | None, saving: float = 0.0) -> Finding:
        """The other ranks wait for this one, so by default its own share is the saving."""
        where = {"ranks": self.ranks, "origin": self.pace.rank}
        return priced(kind, saving or self.share, sentence, advice, **where)


def worst_by(share: Callable[[Pace], float], paces: Sequence[Pace], run: RunState) -> Worst:
    shares = list(map(share, paces))
    most = max(shares)
    alike = [pace.rank for pace, own in zip(paces, shares, strict=True) if own >= 0.6 * most]
    who, where = subject(alike, run), on_ranks(alike, run)
    return Worst(paces[shares.index(most)], most, numbers(alike), who, where)


def with_lines(finding: Finding, lines: Sequence[SampledLine] | None) -> Finding:
    if not lines:
        return finding
    details = (*finding.details, words.lines(lines))
    return replace(finding, details=details, place=finding.place or lines[0].frame)
