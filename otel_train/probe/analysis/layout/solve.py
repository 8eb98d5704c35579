"""Turns evidence into a layout, or into the reason that there is none. It guesses nothing."""

from __future__ import annotations

import math
from typing import Any

from otel_train.core.records import Axis, Layout
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.analysis.layout.meshes import Group, span, strides


def solve(evidence: Evidence, rank: int, world_size: int) -> Layout | str:
    if world_size == 1:
        return Layout("single")
    reducing = widest_reduction(evidence)
    reduced = span(reducing, rank)
    groups = model_groups(evidence, rank)
    pp, tp, cp, ep = groups.values()
    dp_size, remainder = divmod(world_size, len(pp) * len(tp) * len(cp))
    named = [g for g in evidence.roles["dp"] if len({*pp, *tp, *cp}.intersection(g)) == 1]
    # Beside the other axes of a mesh, the ranks that hold other experts hold other batches too.
    experts = [ep] if len({*pp, *tp, *cp}.intersection(ep)) == 1 else []
    shown = {1, len(reduced), len(reduced) // len(cp), len(span(named, rank))}
    shown |= {len(span([*named, *experts], rank)), len(span([*reducing, *named], rank))}
    if remainder or dp_size not in shown:
        names = [name for group, name in evidence.unknown.items() if group not in (pp, tp, cp)]
        if names:
            return f"the role of the mesh axis {names[0]!r} is not known"
        return f"no DDP, FSDP or named mesh accounts for all {world_size} ranks"
    whole = next((g for g in (*reducing, *named) if len(g) == dp_size and len(cp) == 1), None)
    dp_rank = whole.index(rank) if whole else _without(rank, [pp, tp, cp])
    if dp_rank is None or dp_rank >= dp_size:
        return "the ranks form no regular grid"
    places: dict[str, Any] = {name: Axis(g.index(rank), len(g)) for name, g in groups.items()}
    return Layout("+".join(evidence.sources), Axis(dp_rank, dp_size), **places)


def widest_reduction(evidence: Evidence) -> list[Group]:
    """Experts are reduced over fewer ranks than the rest of the model."""
    return max(evidence.reducing, key=_size, default=[])


def model_groups(evidence: Evidence, rank: int) -> dict[str, Group]:
    """The ranks along pp, tp, cp and ep, in that order."""
    reduced = span(widest_reduction(evidence), rank)

    def crosses_reduction(group: Group) -> bool:
        return len(reduced.intersection(group)) <= 1

    # Whatever its name, an axis along which gradients are reduced does not split the model.
    pp = _first([group for group in evidence.roles["pp"] if crosses_reduction(group)], rank)
    tp = _first([g for g in evidence.roles["tp"] if crosses_reduction(g) and g != pp], rank)
    sequence = [
        group
        for group, name in evidence.unknown.items()
        if name.lower() in ("sp", "seq", "sequence") and len(group) < len(reduced)
    ]
    cp = _first([*evidence.roles["cp"], *(g for g in sequence if reduced.issuperset(g))], rank)
    return {"pp": pp, "tp": tp, "cp": cp, "ep": _first(evidence.roles["ep"], rank)}


def _size(groups: list[Group]) -> int:
    return math.prod(map(len, groups))


def _first(groups: list[Group], rank: int) -> Group:
    return next((group for group in groups if len(group) > 1), (rank,))


def _without(rank: int, groups: list[Group]) -> int | None:
    """The rank's number once the digits that these axes make up are struck out of it."""
    if (spacings := strides(groups)) is None:
        return None
    for stride, size in sorted(spacings, reverse=True):
        rank = rank // (stride * size) * stride + rank % stride
    return rank
