"""Keeps the run's placement and layout up to date as the script sets itself up."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from torch import nn

from otel_train import launch
from otel_train.capture.layout import evidence as gather
from otel_train.capture.layout import libraries, meshes
from otel_train.capture.layout.evidence import Evidence
from otel_train.capture.layout.given import misfit
from otel_train.capture.layout.solve import solve
from otel_train.capture.recorder import Recorder
from otel_train.records import Layout


class Discovery:
    def __init__(
        self,
        recorder: Recorder,
        modules: Callable[[], list[nn.Module]],
        given: Layout | None,
        loss_reduction: str | None,
    ) -> None:
        self._recorder = recorder
        self._modules = modules
        self._given = given
        self._loss_reduction = loss_reduction
        # Further evidence, from the pipeline or the trainer that is found to be running.
        self.witnesses: list[Callable[[Evidence], object]] = []
        self.found_ddp = False
        self.pipeline_groups: set[frozenset[int]] = set()
        if loss_reduction is not None:
            recorder.learn(loss_reduction=loss_reduction)
        self.locate()
        placement = recorder.facts.placement
        if placement.world_size is not None and (given or placement.world_size == 1):
            recorder.learn(layout=given or Layout("single"), layout_settled=True)

    def locate(self, *, training: bool = False) -> None:
        """The script may join its process group after `instrument`."""
        known = self._recorder.facts.placement
        world = meshes.world()
        if world is None and known.rank is not None:
            return
        found = launch.placement(world, training=training)
        restarts = known.restarts if known.restarts is not None else found.restarts
        found = replace(found, restarts=restarts)
        if found != known:
            stale = {"layout": None, "layout_settled": False} if known.rank is not None else {}
            self._recorder.learn(placement=found, **stale)

    def settle_early(self) -> None:
        """Before the first backward, accept only a layout that wrapping cannot change any more.

        Ranks that hang in the first step can then be told apart by their collectives.
        """
        facts, world = self._recorder.facts, meshes.world()
        if facts.layout_settled or world is None:
            return
        self.locate()
        layout, evidence = self._find(*world)
        is_firm = self._given or evidence.reducing or evidence.holds_parameters
        if isinstance(layout, Layout) and (is_firm or layout.dp.size == 1 == layout.tp.size):
            self._recorder.learn(layout=layout, layout_settled=True)

    def settle(self) -> None:
        """After a backward, when wrapping is done and FSDP2's parameters are DTensors again."""
        self.locate(training=True)
        recorder = self._recorder
        rank, world_size = recorder.facts.placement.rank, recorder.facts.placement.world_size
        assert rank is not None and world_size is not None
        try:
            layout, _ = self._find(rank, world_size)
        except Exception:
            recorder.learn(layout_settled=True)
            raise
        if isinstance(layout, str):
            recorder.faults.unknown(
                "layout",
                f"No axis ranks, tokens or FLOPs: {layout}. "
                'Pass parallel=, such as {"dp": (rank, world_size)}.',
            )
            recorder.learn(layout=None, layout_settled=True)
        else:
            recorder.faults.unknowns.pop("layout", None)
            recorder.learn(layout=layout, layout_settled=True)

    def _find(self, rank: int, world_size: int) -> tuple[Layout | str, Evidence]:
        evidence = Evidence()
        if meshes.world() is not None:
            for witness in self.witnesses:
                witness(evidence)
            libraries.from_parallel_state(evidence, self._modules())
            gather.from_modules(evidence, self._modules())
            gather.from_group_names(evidence)
        self.found_ddp = "ddp" in evidence.sources
        self.pipeline_groups = {frozenset(group) for group in evidence.roles["pp"]}
        for group in self.pipeline_groups:
            self._recorder.learn(pipeline_span=max(group) - min(group))
        if self._loss_reduction is None:
            self._recorder.learn(loss_reduction="sum" if evidence.summed else "mean")
        if self._given is not None:
            return misfit(self._given, world_size) or self._given, evidence
        return solve(evidence, rank, world_size), evidence
