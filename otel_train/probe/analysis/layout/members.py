"""Which ranks lie along each axis through this one, and so which axis a group of ranks is on."""

from __future__ import annotations

import re
from collections.abc import Iterable

from otel_train.core.records import Axis, Layout
from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.analysis.layout.meshes import Group
from otel_train.probe.analysis.layout.solve import model_groups, widest_reduction

_GRID = ("pp", "tp", "cp", "dp")


class Members:
    """The ranks over which gradients are reduced, dp x cp, all count as `dp`."""

    def __init__(self, layout: Layout | None, evidence: Evidence, rank: int) -> None:
        self._layout, self._rank, self._declared = layout, rank, evidence.group_axes
        self._known = known = {} if layout is None else _along_axes(layout, evidence, rank)
        reducing = [group for groups in evidence.reducing for group in groups]
        if layout is not None and "pp" in known and "tp" in known:
            reducing.append(_across([known["pp"], known["tp"]], rank, layout.world_size))
        if "dp" in known and "cp" in known:
            reducing.append(tuple(meshes.span([known["dp"], known["cp"]], rank)))
        # Where two axes have the same ranks and nothing tells them apart, the earlier one wins.
        ordered = [(name, known.get(name, ())) for name in _GRID]
        ordered += [*(("dp", group) for group in reducing), ("ep", known.get("ep", ()))]
        self._axes = [(name, frozenset(group)) for name, group in ordered]

    def axis_of(self, group: Group, description: str, *, is_all_to_all: bool = False) -> str | None:
        """None if it lies along several axes, or if that cannot be told."""
        for start, axis in self._declared.items():
            if description.startswith(start):
                return axis
        ranks = frozenset(group)
        holding = [name for name, members in self._axes if ranks <= members]
        equal = [name for name, members in self._axes if ranks == members]
        named = _named_axis(description)
        if named not in holding:
            named = None
        if is_all_to_all and named in (None, "dp") and ("ep" in equal or self._fits(group, "ep")):
            return "ep"
        return named or next(iter(equal or holding), None) or self._by_size(group)

    def _fits(self, group: Group, name: str) -> bool:
        """Whether an axis whose ranks are not known could be this group."""
        if self._layout is None or name in self._known:
            return False
        return _place(group, self._rank) == self._layout.axes[name]

    def _by_size(self, group: Group) -> str | None:
        """The axis of that size, if the other axes together have no room for such a group."""
        if self._layout is None or self._layout.world_size // len(group) % len(group) == 0:
            return None
        return next((name for name in _GRID if self._fits(group, name)), None)


def _named_axis(description: str) -> str | None:
    """As in `mesh_dp_shard_cp` and `CONTEXT_PARALLEL_GROUP`, the first word tells."""
    return meshes.role_of(re.split(r"[\W_]", description.removeprefix("mesh_"))[0])


def _place(group: Group, rank: int) -> Axis | None:
    return Axis(group.index(rank), len(group)) if rank in group else None


def _along_axes(layout: Layout, evidence: Evidence, rank: int) -> dict[str, Group]:
    """It lacks the axes that were given as numbers, and that nothing else shows."""
    seen = model_groups(evidence, rank)
    seen["dp"] = tuple(sorted(meshes.span(widest_reduction(evidence), rank)))
    known = dict(layout.members)
    for name, axis in layout.axes.items():
        if axis.size == 1:
            known[name] = (rank,)
        elif _place(seen[name], rank) == axis:
            known.setdefault(name, seen[name])
    if len(unknown := [name for name in _GRID if name not in known]) == 1:
        rest = _across([known[name] for name in _GRID if name in known], rank, layout.world_size)
        if len(rest) == layout.axes[unknown[0]].size:
            known[unknown[0]] = rest
    return known


def _across(groups: Iterable[Group], rank: int, world_size: int) -> Group:
    """The ranks that have this one's place on each of these axes. None in an irregular grid."""
    if (strides := meshes.strides(groups)) is None:
        return ()
    ranks: Iterable[int] = range(world_size)
    for stride, size in strides:
        ranks = [other for other in ranks if other // stride % size == rank // stride % size]
    return tuple(ranks)
