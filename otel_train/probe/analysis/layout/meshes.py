"""Device meshes and process groups as lists of ranks, and the roles that their names imply."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

Group = tuple[int, ...]

_SPELLINGS = {
    "dp": "dp ddp fsdp hsdp data batch replicate replica shard zero dpshard dpreplicate",
    "tp": "tp tensor model mp tensormodel",
    "pp": "pp pipe pipeline stage stages pipelinemodel",
    "cp": "cp context ring ulysses",
    "ep": "ep expert experts expertmodel",
}
_ROLES = {word: role for role, words in _SPELLINGS.items() for word in words.split()}


def role_of(name: str) -> str | None:
    """None also for "sp", which is tensor parallelism to some and context parallelism to others."""
    return _ROLES.get(re.sub(r"parallel(ism)?|[^a-z]", "", name.lower()))


def world() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def ranks_of(group: Any) -> Group:
    return tuple(dist.get_process_group_ranks(group or dist.group.WORLD))


def axes_of(mesh: Any) -> list[tuple[str, Group]]:
    """Each axis's name, and the ranks along it through this one."""
    place = mesh.get_coordinate()
    if place is None:
        return []
    names = mesh.mesh_dim_names or [""] * mesh.ndim
    return [
        (name, tuple(mesh.mesh[(*place[:dim], slice(None), *place[dim + 1 :])].tolist()))
        for dim, name in enumerate(names)
    ]


def span(groups: Iterable[Group], rank: int) -> set[int]:
    """The ranks in the grid that these groups, all through `rank`, are the edges of."""
    ranks = {rank}
    for group in sorted(set(groups), key=len, reverse=True):
        if len(ranks.intersection(group)) == 1:
            ranks = {other + member - rank for other in ranks for member in group}
    return ranks


def strides(groups: Iterable[Group]) -> list[tuple[int, int]] | None:
    """The stride and size of each group of several ranks, or None if one is not evenly spaced."""
    found = []
    for group in (sorted(group) for group in groups if len(group) > 1):
        stride = group[1] - group[0]
        if group != list(range(group[0], group[-1] + 1, stride)):
            return None
        found.append((stride, len(group)))
    return found
