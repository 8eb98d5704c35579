"""torch.distributed.pipelining: its losses, its phases, and the forwards that are no training."""

from __future__ import annotations

import weakref
from typing import Any

from torch import nn

from otel_train.capture import model as structure
from otel_train.capture import private
from otel_train.capture.batches import Inputs, is_integral
from otel_train.capture.entries import Entry
from otel_train.capture.layout import meshes
from otel_train.capture.layout.discovery import Discovery
from otel_train.capture.layout.evidence import Evidence
from otel_train.capture.parts import Parts
from otel_train.capture.patches import RAISED, Args, Kwargs
from otel_train.capture.pauses import Pauses

_STAGE = "torch.distributed.pipelining.stage"
_SCHEDULES = "torch.distributed.pipelining.schedules"


class Pipelines:
    def __init__(
        self, parts: Parts, pauses: Pauses, discovery: Discovery, loss_reduction: str | None
    ) -> None:
        self._parts = parts
        self._pauses = pauses
        self._discovery = discovery
        self._loss_reduction = loss_reduction
        self._schedules: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._ranks: meshes.Group | None = None
        self._running = self._evaluating = False
        wrap, losses = parts.patches.wrap_when_imported, parts.losses
        signal = "pipeline loss"
        for kind in ("PipelineScheduleSingle", "PipelineScheduleMulti"):
            wrap(_SCHEDULES, f"{kind}.step", signal, before=self._begin, after=self._end)
        base = "_PipelineSchedule"
        wrap(_SCHEDULES, f"{base}.eval", "", before=self._begin_eval, after=self._end_eval)
        wrap(_SCHEDULES, f"{base}._compute_loss", signal, before=self._unmute, after=self._loss)
        chunk: dict[str, Any] = {"before": self._unmute, "after": self._mute}
        wrap(_STAGE, "_PipelineStageBase.forward_one_chunk", "pipeline tokens", **chunk)
        # Zero-bubble schedules split the backward, and call autograd.grad for each half.
        for name in ("backward_one_chunk", "backward_weight_one_chunk"):
            wrap(_STAGE, f"_PipelineStageBase.{name}", "", before=self._backward, after=losses.end)
        discovery.witnesses.append(self._testify)
        parts.forwards.stage_shapes.append(_stage_shape)

    def _begin(self, args: Args, kwargs: Kwargs) -> bool:
        schedule = args[0]
        if schedule not in self._schedules:
            self._schedules[schedule] = self._meet(schedule)
        if not self._schedules[schedule]:
            return False
        # Outside its chunks a schedule runs the model only to learn shapes.
        self._running = self._parts.forwards.muted = True
        self._parts.losses.declare(None, 0)
        return True

    def _end(self, ours: bool, _: Any) -> None:
        if ours:
            self._running = self._parts.forwards.muted = False

    def _meet(self, schedule: Any) -> bool:
        """Whether the schedule runs our model. If so, all its stages on this rank are followed."""
        ownership, entries = self._parts.ownership, self._parts.forwards.entries
        stages = getattr(schedule, "_stages", None) or [schedule._stage]
        modules: list[nn.Module] = [stage.submod for stage in stages]
        firsts = (next(module.parameters(), None) for module in modules)
        if not any(map(ownership.holds_model, modules)) and not any(
            ownership.owns(parameter) for parameter in firsts if parameter is not None
        ):
            return False
        models = [structure.unwrap(module) for module in modules]
        for model in models:
            if model not in ownership.models():
                entries.add(model, first=False)
        ownership.adopt(modules)
        for entry in entries.all:
            entry.counts_batch = entry.model() is models[0]
            entry.is_stage = entry.whole
            entry.routines.clear()
        self._ranks = meshes.ranks_of(stages[0].group)
        self._discovery.settle_early()
        return True

    def _testify(self, evidence: Evidence) -> None:
        if self._ranks is not None:
            evidence.roles["pp"].append(self._ranks)
            evidence.add_source("pipeline")

    def _unmute(self, args: Args, kwargs: Kwargs) -> Any:
        if self._running:
            self._parts.forwards.muted = self._evaluating
        return args[0]

    def _mute(self, *_: Any) -> None:
        if self._running:
            self._parts.forwards.muted = True

    def _loss(self, schedule: Any, loss: Any) -> None:
        self._mute()
        if self._running and not self._evaluating and loss is not RAISED:
            averages = getattr(schedule, "scale_grads", True)
            if self._loss_reduction is not None:
                averages = self._loss_reduction == "mean"
            if getattr(loss, "numel", lambda: 0)() == 1:
                weight = 1 / schedule._n_microbatches if averages else 1
                # A gradient scaler can only have been applied inside the loss function.
                self._parts.losses.declare(loss, weight, unscaled=False)

    def _backward(self, args: Args, kwargs: Kwargs) -> Any:
        return self._parts.losses.begin((), {}) if self._running and not self._evaluating else None

    def _begin_eval(self, args: Args, kwargs: Kwargs) -> Any:
        """A schedule's eval leaves gradients on, and the stages in whatever mode they were in."""
        self._evaluating = True
        return self._pauses.begin_phase("eval")

    def _end_eval(self, previous: Any, _: Any) -> None:
        self._evaluating = False
        self._pauses.end_phase("eval", previous, True)


def _stage_shape(entry: Entry, inputs: Inputs) -> tuple[int, ...] | None:
    """A later stage is given (rows, length, width), or (tokens, width) beside their positions."""
    states = inputs.tensors[0] if entry.is_stage and inputs.tensors else None
    if states is None:
        return None
    if is_integral(states):  # a first stage, perhaps traced into operators with no embedding
        return None if entry.has_embedding or len(states.shape) != 2 else tuple(states.shape)
    indexed = (t for t in inputs.tensors if is_integral(t) and len(t.shape) == 1)
    if len(states.shape) == 2 and (positions := next(indexed, None)) is not None:
        return tuple(positions.shape)
    if len(states.shape) != 3:
        return None
    if entry.sequence_shards is None:
        module = entry.module()
        entry.sequence_shards = (
            1
            if module is None or hasattr(states, "placements")
            else private.sequence_shards(module)
        )
    return states.shape[0], states.shape[1] * entry.sequence_shards
