"""Remembers the axis of each process group, for as long as both it and the layout last."""

from __future__ import annotations

import weakref
from functools import cached_property, partial
from typing import Any, NamedTuple

from otel_train.core.interruptions import tolerating
from otel_train.core.records import Layout
from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.analysis.layout.members import Members
from otel_train.probe.compat import private

# In place of an axis, for a group of one rank. Nobody is waited for there.
ALONE = "alone"


class Known(NamedTuple):
    axis: str | None = None
    all_to_all_axis: str | None = None
    reference: Any = None  # a weak one to the group, which takes this entry with it


UNKNOWN = Known()
_ALONE = Known(ALONE, ALONE)


class GroupAxes:
    """The wrappers look in `known` themselves, which costs no call, and only then call `learn`."""

    def __init__(self, layout: Layout | None = None, evidence: Evidence | None = None) -> None:
        # By a group's id or name, or by its id and the peer of a send or a receive.
        self.known: dict[int | str | tuple[int, int], Known] = {}
        self._layout, self._evidence = layout, evidence or Evidence()

    @cached_property
    def _members(self) -> Members:
        return Members(self._layout, self._evidence, (meshes.world() or (0, 1))[0])

    def of(self, group: Any) -> Known:
        """For a process group, its name or one of its backends."""
        return self.known.get(group if isinstance(group, str) else id(group)) or self.learn(group)

    def learn(self, group: Any, peer: int | None = None) -> Known:
        key: Any = id(group) if peer is None else (id(group), peer)
        if isinstance(group, str):
            key, groups = group, private.process_groups()
            if (group := next((each for each in groups if each.group_name == key), None)) is None:
                return UNKNOWN
        found = _ALONE if group.size() == 1 else UNKNOWN
        if found is UNKNOWN:
            with tolerating(KeyError, ValueError, RuntimeError):  # torch has no record of the group
                found = self._classify(private.group_of(group), peer)
        # The callback is given the dead reference, which `pop` takes for its default.
        reference = weakref.ref(group, partial(self.known.pop, key))
        self.known[key] = found = found._replace(reference=reference)
        return found

    def _classify(self, group: Any, peer: int | None) -> Known:
        ranks, description = meshes.ranks_of(group), getattr(group, "group_desc", "") or ""
        axis_of = self._members.axis_of
        axis = axis_of(ranks, description)
        # A pipeline or a ring may send through a wider group, such as the default one.
        if axis in (None, "dp") and peer is not None and 0 <= peer < len(ranks):
            pair = ranks[group.rank()], ranks[peer]
            axis = axis if pair[0] == pair[1] else axis_of(pair, description)
        return Known(axis, axis_of(ranks, description, is_all_to_all=True))
