"""torch.distributed.pipelining: its losses, its phases, and the forwards that are no training."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap
from otel_train.core.weak import WeakIdentityMap
from otel_train.probe.analysis import structure
from otel_train.probe.analysis.batches import is_integral
from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.probe import Probe
from otel_train.probe.reporter import Reporter

_STAGE = "torch.distributed.pipelining.stage"
_SCHEDULES = "torch.distributed.pipelining.schedules"


class PipelineHooks:
    """One run's callbacks around schedules and stages, on the training thread."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._report = Reporter(probe)
        self._schedules: WeakIdentityMap[Any, bool] = WeakIdentityMap()
        self._ranks: meshes.Group | None = None
        self._running = self._evaluating = False
        probe.surroundings.discovery.evidence_providers.add(self._add_evidence)

    def _mute(self, muted: bool) -> None:
        if self._running:
            self._report.mute_forwards(muted)

    def before_step(self, args: Args, kwargs: Kwargs) -> bool:
        schedule = args[0]
        if schedule not in self._schedules:
            self._schedules[schedule] = self._meet(schedule)
        if not self._schedules[schedule]:
            return False
        self._probe.recorder.flush_pending()
        self._running = True
        # Outside its chunks a schedule runs the model only to learn shapes.
        self._mute(True)
        self._report.loss(None)
        return True

    def after_step(self, ours: bool, _: Any) -> None:
        if ours:
            self._mute(False)
            self._running = False

    def _meet(self, schedule: Any) -> bool:
        """Whether the schedule runs our model. If so, all its stages on this rank are followed."""
        ownership, forwards = self._probe.ownership, self._probe.forwards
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
                forwards.modules.add(model, counts_batch=False)
        ownership.adopt(modules)
        forwards.follow_models()
        is_vision = _was_traced_on_images(stages[0]) or all(map(structure.is_for_patches, models))
        for hooked in forwards.modules.all:
            hooked.counts_batch = hooked.model() is models[0]
            hooked.is_stage, hooked.is_vision_stage = hooked.whole, is_vision
        self._ranks = meshes.ranks_of(stages[0].group)
        self._probe.surroundings.discovery.settle_early()
        return True

    def _add_evidence(self, evidence: Evidence) -> None:
        if self._ranks is not None:
            evidence.roles["pp"].append(self._ranks)
            evidence.add_source("pipeline")

    def before_chunk(self, args: Args, kwargs: Kwargs) -> Any:
        self._mute(self._evaluating)
        return args[0]

    def after_chunk(self, *_: Any) -> None:
        if self._running:
            self._probe.recorder.flush_pending()
        self._mute(True)

    def after_loss(self, schedule: Any, loss: Any) -> None:
        self.after_chunk()
        if self._running and not self._evaluating and loss is not RAISED:
            averages = getattr(schedule, "scale_grads", True)
            if (given := self._probe.settings.loss_reduction) is not None:
                averages = given == "mean"
            # A gradient scaler can only have been applied inside the loss function.
            self._report.loss(loss, 1 / schedule._n_microbatches if averages else 1, unscaled=False)

    def before_backward(self, args: Args, kwargs: Kwargs) -> bool:
        return self._running and not self._evaluating and self._report.begin_backward()

    def after_backward(self, begun: bool, result: Any) -> None:
        self._report.end_backward(begun, result)

    def before_eval(self, args: Args, kwargs: Kwargs) -> bool:
        """A schedule's eval leaves gradients on, and the stages in whatever mode they were in."""
        self._evaluating = True
        return self._report.begin_eval()

    def after_eval(self, begun: bool, result: Any) -> None:
        self._evaluating = False
        self._report.end_eval(begun, result)


def _was_traced_on_images(stage: Any) -> bool:
    """The tracer leaves every stage the whole model's graph, with the shapes of its inputs."""
    if (traced := getattr(stage, "pipe_info", None)) is None:
        return False
    given = (node.meta.get("val") for node in traced.graph.nodes if node.op == "placeholder")
    inputs = [value for value in given if isinstance(value, Tensor)]
    has_ids = any(is_integral(value) and value.dim() == 2 for value in inputs)
    return bool(inputs) and inputs[0].dim() > 3 and not has_ids


_Hooks = PipelineHooks
_STEP = _Hooks.before_step, _Hooks.after_step
_BACKWARD = _Hooks.before_backward, _Hooks.after_backward

PATCH = Patch(
    "pipelining",
    "loss, or tokens past a pipeline's first stage",
    (
        Wrap(_SCHEDULES, "PipelineScheduleSingle.step", *_STEP),
        Wrap(_SCHEDULES, "PipelineScheduleMulti.step", *_STEP),
        Wrap(
            _SCHEDULES, "_PipelineSchedule.eval", _Hooks.before_eval, _Hooks.after_eval, None, True
        ),
        Wrap(_SCHEDULES, "_PipelineSchedule._compute_loss", _Hooks.before_chunk, _Hooks.after_loss),
        Wrap(
            _STAGE, "_PipelineStageBase.forward_one_chunk", _Hooks.before_chunk, _Hooks.after_chunk
        ),
        # Zero-bubble schedules split the backward, and call autograd.grad for each half.
        Wrap(_STAGE, "_PipelineStageBase.backward_one_chunk", *_BACKWARD, optional=True),
        Wrap(_STAGE, "_PipelineStageBase.backward_weight_one_chunk", *_BACKWARD, optional=True),
    ),
    PipelineHooks,
    withholds=("loss",),
    only_with=_SCHEDULES,
)
