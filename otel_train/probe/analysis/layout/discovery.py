"""Keeps the run's placement and layout up to date as the script sets itself up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from otel_train.core import launch
from otel_train.core.facts import FactSheet
from otel_train.core.faults import Faults
from otel_train.core.records import Layout
from otel_train.core.subscribers import Subscribers
from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.analysis.layout.given import misfit
from otel_train.probe.analysis.layout.group_axes import GroupAxes
from otel_train.probe.analysis.layout.solve import solve
from otel_train.probe.analysis.structure import is_a
from otel_train.probe.compat import private
from otel_train.probe.library import declared


class Discovery:
    """The training thread uses it. So does the background thread, until the first backward."""

    def __init__(
        self,
        facts: FactSheet,
        faults: Faults,
        modules: Callable[[], list[nn.Module]],
        given: Layout | None,
        loss_reduction: str | None,
    ) -> None:
        self._facts = facts
        self._faults = faults
        self._modules = modules
        self._given = given
        self._loss_reduction = loss_reduction
        # Further evidence, from the pipeline or the trainer that is found to be running.
        self.evidence_providers: Subscribers[[Evidence]] = Subscribers()
        self.pipeline_groups: set[frozenset[int]] = set()
        self.group_axes = GroupAxes(given)  # replaced whenever the layout is
        if loss_reduction is not None:
            self._facts.learn(loss_reduction=loss_reduction)
        self.locate()
        placement = facts.current.placement
        if placement.world_size is not None and (given or placement.world_size == 1):
            self._facts.learn(layout=given or Layout("single"), layout_settled=True)

    def locate(self, *, training: bool = False) -> None:
        """The script may join its process group after `instrument`."""
        known = self._facts.current.placement
        world = meshes.world()
        if world is None and known.rank is not None:
            return
        found = launch.placement(world, training=training)
        restarts = known.restarts if known.restarts is not None else found.restarts
        found = replace(found, restarts=restarts)
        if found != known:
            stale = {"layout": None, "layout_settled": False} if known.rank is not None else {}
            self._facts.learn(placement=found, **stale)
            self.group_axes = GroupAxes(self._given)

    def settle_early(self) -> None:
        """Before the first backward, accept only a layout that wrapping cannot change any more.

        Ranks that hang in the first step can then be told apart by their collectives.
        """
        facts, world = self._facts.current, meshes.world()
        if facts.layout_settled or world is None:
            return
        self.locate()
        layout, evidence = self._find(*world)
        is_firm = self._given or evidence.reducing or evidence.holds_parameters
        if isinstance(layout, Layout) and (is_firm or layout.dp.size == 1 == layout.tp.size):
            self._accept(layout, evidence)

    def settle(self) -> None:
        """After a backward, when wrapping is done and FSDP2's parameters are DTensors again."""
        self.locate(training=True)
        placement = self._facts.current.placement
        rank, world_size = placement.rank, placement.world_size
        assert rank is not None and world_size is not None
        try:
            layout, evidence = self._find(rank, world_size)
        except Exception:
            self._facts.learn(layout_settled=True)
            raise
        if isinstance(layout, str):
            self._faults.unknown(
                "layout",
                f"No axis ranks, tokens or FLOPs: {layout}. "
                'Pass parallel=, such as {"dp": (rank, world_size)}.',
            )
            self._accept(None, evidence)
        else:
            self._faults.unknowns.pop("layout", None)
            self._accept(layout, evidence)

    def _accept(self, layout: Layout | None, evidence: Evidence) -> None:
        self.group_axes = GroupAxes(layout, evidence)
        self._facts.learn(layout=layout, layout_settled=True)

    def _find(self, rank: int, world_size: int) -> tuple[Layout | str, Evidence]:
        evidence = Evidence()
        if meshes.world() is not None:
            self.evidence_providers.notify(evidence)
            for from_library in declared("layout"):
                from_library(evidence, self._modules())
            _from_modules(evidence, self._modules())
            _from_group_names(evidence)
        self.pipeline_groups = {frozenset(group) for group in evidence.roles["pp"]}
        for group in self.pipeline_groups:
            self._facts.learn(pipeline_span=max(group) - min(group))
        if self._loss_reduction is None:
            self._facts.learn(loss_reduction="sum" if evidence.summed else "mean")
        if self._given is not None:
            return misfit(self._given, world_size) or self._given, evidence
        return solve(evidence, rank, world_size), evidence


def _from_modules(evidence: Evidence, modules: list[nn.Module]) -> None:
    """`modules` are the model and whatever wraps it."""
    found: dict[int, Any] = {}
    sharded: dict[int, Any] = {}
    for module in (part for outer in modules for part in outer.modules()):
        _from_wrapper(evidence, module, found)
        for parameter in private.parameter_table(module).values():
            if (mesh := getattr(parameter, "device_mesh", None)) is not None:
                found[id(mesh)] = sharded[id(mesh)] = mesh
    roots = {id(root): root for root in map(private.root_mesh, found.values())}
    for mesh in {**found, **roots}.values():
        for name, group in meshes.axes_of(mesh):
            evidence.add_named(name, group)
            evidence.add_source("mesh")
    # Whatever its name, an axis that holds parameters and reduces no gradient is tensor parallel.
    evidence.holds_parameters |= bool(sharded)
    for mesh in sharded.values():
        for name, group in meshes.axes_of(mesh):
            if meshes.role_of(name) is None and not name.startswith("e"):
                evidence.roles["tp"].append(group)


def _from_wrapper(evidence: Evidence, module: Any, found: dict[int, Any]) -> None:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        evidence.add_reducing("ddp", [meshes.ranks_of(module.process_group)])
    elif is_a(module, "FullyShardedDataParallel"):
        groups = [private.inter_node_group(module), module.process_group]
        evidence.add_reducing("fsdp", [meshes.ranks_of(group) for group in groups if group])
    elif (state := private.ddp_beside(module)) is not None:
        _from_wrapper(evidence, state, found)
    for name in private.MESH_ATTRIBUTES:
        if is_a(mesh := vars(module).get(name), "DeviceMesh"):
            found[id(mesh)] = mesh
    for group in private.fsdp2_groups(module):
        mesh = group.mesh_info.mesh
        found[id(mesh)] = mesh
        evidence.add_reducing("fsdp2", [ranks for _, ranks in meshes.axes_of(mesh)])
        factor = getattr(group, "gradient_divide_factor", None)
        evidence.summed |= factor == 1 and mesh.size() > 1


def _from_group_names(evidence: Evidence) -> None:
    """A mesh names its groups, which shows axes that no parameter lies on."""
    for group in reversed(private.process_groups()):
        description = getattr(group, "group_desc", "") or ""
        if description.startswith("mesh_") and description != "mesh_default":
            evidence.add_named(description.removeprefix("mesh_"), meshes.ranks_of(group))
            evidence.add_source("mesh")
