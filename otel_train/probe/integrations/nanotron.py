"""nanotron calls backward on stand-in scalars before the last stage, and has its own clipping."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch
from torch import nn

from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap, argument
from otel_train.core.versions import Versions
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.library import Library, Trainer
from otel_train.probe.reporter import Reporter, trainer_loop

_ENGINE = "nanotron.parallel.pipeline_parallel.engine"
_TRAINER = "nanotron.trainer"


def _before_step(report: Reporter, args: Args, kwargs: Kwargs) -> None:
    """Past the first stage, the model is given pointers to tensors on other ranks."""
    report.micro_batch(args[0].micro_batch_size, args[0].sequence_length)


def _before_forward(report: Reporter, args: Args, kwargs: Kwargs) -> bool:
    return torch.is_grad_enabled() and report.holds_model(argument(args, kwargs, 4, "model"))


def _after_forward(report: Reporter, ours: bool, output: Any) -> None:
    if ours and output is not RAISED:
        report.loss(output["loss"])  # divided by the number of micro-batches already


def _after_clip(report: Reporter, _: Any, norm: Any) -> None:
    report.gradient_norm(norm)


def _layout(evidence: Evidence, modules: list[nn.Module]) -> None:
    for module in modules:
        if hasattr(context := vars(module).get("parallel_context"), "dp_pg"):
            groups = {r: getattr(context, f"{r}_pg", None) for r in ("dp", "pp", "tp", "cp")}
            evidence.add_groups("nanotron", groups)


LIBRARY = Library(
    Patch(
        "nanotron",
        "loss or gradient norm under nanotron",
        (
            Wrap(
                _ENGINE,
                "PipelineEngine.forward",
                _before_forward,
                _after_forward,
                gives="loss under nanotron",
                withholds=("loss",),
            ),
            Wrap(
                _TRAINER,
                "DistributedTrainer.training_step",
                _before_step,
                gives="tokens past the first stage of nanotron's pipeline",
            ),
            Wrap(
                "nanotron.optim.clip_grads",
                "clip_grad_norm",
                after=_after_clip,
                gives="gradient norm under nanotron",
            ),
            trainer_loop(_TRAINER, "DistributedTrainer.train"),
        ),
        Reporter,
        withholds=("loss",),
        only_with=_ENGINE,
    ),
    trainers=(
        Trainer(
            _TRAINER,
            "train",
            lambda trainer: trainer.iteration_step - 1,
            attrgetter("config.tokens.train_steps"),
        ),
    ),
    model_packages=("nanotron",),
    layout=_layout,
    versions=Versions("nanotron", "0.4", "0.4"),
)
