"""DeepSpeed scales the loss, computes the norm and skips steps by itself."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from torch import nn

from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap
from otel_train.core.versions import Versions
from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.analysis.structure import is_a
from otel_train.probe.library import Library, Trainer
from otel_train.probe.reporter import Reporter, saver, trainer_resume

_ENGINE = "deepspeed.runtime.engine"


def _before_backward(report: Reporter, args: Args, kwargs: Kwargs) -> None:
    engine = args[0]
    if report.holds_model(engine) and engine.fp16_enabled():
        optimizer = engine.optimizer
        report.loss_scale(getattr(optimizer, "loss_scale", getattr(optimizer, "cur_scale", None)))


def _before_step(report: Reporter, args: Args, kwargs: Kwargs) -> Any:
    if not report.holds_model(args[0]):
        return None
    report.begin_step()
    return args[0]


def _after_step(report: Reporter, engine: Any, result: Any) -> None:
    if engine is None:
        return
    skipped = bool(getattr(engine.optimizer, "overflow", False))
    # After a skip the norm is the step before's. Without clipping it may be left at 0.
    if result is not RAISED and not skipped and engine.gradient_clipping() > 0:
        # Under torch's autocast ZeRO leaves unscaling to a GradScaler, after it took the norm.
        scaled = getattr(engine.optimizer, "torch_autocast_gradscaler", None) is not None
        report.gradient_norm(engine.get_global_grad_norm(), scaled=scaled)
    report.end_step(completed=result is not RAISED, skipped=skipped)


def _layout(evidence: Evidence, modules: list[nn.Module]) -> None:
    parts: Any = (part for outer in modules for part in outer.modules())
    for engine in (part for part in parts if is_a(part, "DeepSpeedEngine")):
        group = getattr(engine, "seq_data_parallel_group", None) or engine.data_parallel_group
        evidence.add_reducing("deepspeed", [meshes.ranks_of(group)])
        if (sequence := getattr(engine, "seq_parallel_group", None)) is not None:
            evidence.roles["cp"].append(meshes.ranks_of(sequence))


LIBRARY = Library(
    Patch(
        "deepspeed",
        "loss, gradient norm, skipped steps or checkpoint time under DeepSpeed",
        (
            Wrap(
                _ENGINE,
                "DeepSpeedEngine.backward",
                _before_backward,
                gives="loss or loss scale under DeepSpeed",
                withholds=("loss",),
            ),
            Wrap(
                _ENGINE,
                "DeepSpeedEngine._take_model_step",
                _before_step,
                _after_step,
                gives="gradient norm or skipped steps under DeepSpeed",
                withholds=("skipped steps",),
            ),
            saver(_ENGINE, "DeepSpeedEngine.save_checkpoint"),
            trainer_resume(_ENGINE, "DeepSpeedEngine.load_checkpoint"),
        ),
        Reporter,
        withholds=("loss", "skipped steps"),
        only_with=_ENGINE,
    ),
    trainers=(Trainer(_ENGINE, "forward", attrgetter("global_steps"), lambda _: None),),
    wrappers={"DeepSpeedEngine": "module"},
    # ZeRO-3 empties a parameter.
    weight_shape=lambda parameter: getattr(parameter, "ds_shape", None),
    layout=_layout,
    versions=Versions("deepspeed", "0.20", "0.20"),
)
