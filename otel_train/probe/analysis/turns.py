"""Tells optimizers that take turns, as an actor's and a critic's do, from one that takes over."""

from __future__ import annotations

from collections.abc import Collection

# An optimizer that appears this early has been there from the start, and only steps less often.
_FIRST_STEPS = 8


class Turns:
    """Knows an optimizer by its groups' labels, which outlast it. The training thread uses it."""

    def __init__(self) -> None:
        # Of the optimizers that ended the last step and the one before it.
        self._leader: frozenset[str] = frozenset()
        self._earlier: frozenset[str] = frozenset()
        self._taking_turns: set[str] = set()

    def note_step(self, groups: Collection[str]) -> None:
        """The optimizer with these groups has ended a step."""
        latest = frozenset(groups)
        if latest == self._earlier and latest.isdisjoint(self._leader):
            self._taking_turns |= latest | self._leader
        self._earlier, self._leader = self._leader, latest

    def follows(self, groups: Collection[str], steps: int) -> bool:
        """Whether this optimizer's update is part of a round that another one leads.

        One that first comes later in the run may be taking over, until the leader has come back.
        """
        if not (groups and self._leader and self._leader.isdisjoint(groups)):
            return False
        if steps <= _FIRST_STEPS:
            self._taking_turns.update(groups, self._leader)
        return self._taking_turns.issuperset(groups)
