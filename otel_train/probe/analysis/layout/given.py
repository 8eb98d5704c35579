"""The layout from `parallel=`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from otel_train.core.interruptions import tolerating
from otel_train.core.records import AXES, Axis, Layout
from otel_train.core.settings import whole_number
from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.structure import is_a
from otel_train.probe.compat import private

# This rank's place on an axis, and the ranks along it if they are known.
_Given = tuple[Axis, meshes.Group]


def read_parallel(parallel: Any, world_size: int | None) -> Layout:
    if is_a(parallel, "DeviceMesh"):
        given = _from_mesh(parallel, world_size)
    elif isinstance(parallel, Mapping):
        given = {_axis_name(name): _axis(name, value) for name, value in parallel.items()}
    else:
        kind = type(parallel).__name__
        raise TypeError(f"parallel must be a DeviceMesh or a mapping of axes, not {kind}")
    members = {name: ranks for name, (_, ranks) in given.items() if ranks}
    layout = Layout("argument", **{n: axis for n, (axis, _) in given.items()}, members=members)
    if (problem := misfit(layout, world_size)) is not None:
        raise ValueError(problem)
    return layout


def misfit(layout: Layout, world_size: int | None) -> str | None:
    sizes = " x ".join(f"{name} {axis.size}" for name, axis in list(layout.axes.items())[:4])
    if world_size is not None and layout.world_size != world_size:
        return f"parallel: {sizes} is {layout.world_size}, but the world size is {world_size}"
    if layout.world_size % layout.ep.size:
        return f"parallel: ep {layout.ep.size} does not divide {sizes}"
    return None


def _axis_name(name: Any) -> str:
    if name not in AXES:
        raise ValueError(f"parallel: {name!r} is no axis; use {', '.join(AXES)}")
    return str(name)


def _axis(name: str, value: Any) -> _Given:
    if is_a(value, "DeviceMesh"):
        return _combined([group for _, group in meshes.axes_of(value)])
    if is_a(value, "ProcessGroup"):
        ranks: meshes.Group = ()
        with tolerating(KeyError, ValueError):  # torch has no record of the group
            ranks = meshes.ranks_of(value)
        return Axis(value.rank(), value.size()), ranks
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(
            f"parallel[{name!r}] must be a process group or (rank, size), not {value!r}"
        )
    size = whole_number(1)(f"parallel[{name!r}]'s size", value[1])
    return Axis(whole_number(0, size - 1)(f"parallel[{name!r}]'s rank", value[0]), size), ()


def _combined(groups: list[meshes.Group]) -> _Given:
    """Several mesh axes as one, the first varying slowest."""
    me, rank, size = (meshes.world() or (0, 1))[0], 0, 1
    for group in groups:
        rank, size = rank * len(group) + group.index(me), size * len(group)
    return Axis(rank, size), tuple(sorted(meshes.span(groups, me)))


def _from_mesh(mesh: Any, world_size: int | None) -> dict[str, _Given]:
    if world_size is not None and mesh.size() < world_size:
        mesh = private.root_mesh(mesh)
    roles: dict[str, list[meshes.Group]] = {}
    for name, group in meshes.axes_of(mesh):
        role = meshes.role_of(name)
        if role is None and len(group) > 1:
            raise ValueError(
                f"parallel: the role of the mesh axis {name or 'with no name'!r} is not known. "
                f"Name it one of {', '.join(AXES)}, or pass a mapping."
            )
        # An axis of the mesh that holds experts also holds batches of its own.
        for each in ("dp", "ep") if role == "ep" else filter(None, [role]):
            roles.setdefault(each, []).append(group)
    return {role: _combined(groups) for role, groups in roles.items()}
