"""megatron-core calls the autograd engine itself, and clips and skips in its own optimizers."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap, argument
from otel_train.core.versions import Versions
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.library import Library, StageInput
from otel_train.probe.reporter import Reporter

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_OPTIMIZERS = "megatron.core.optimizer.optimizer"
_GROUPS = {
    "dp": "get_data_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "tp": "get_tensor_model_parallel_group",
    "cp": "get_context_parallel_group",
    "ep": "get_expert_model_parallel_group",
}


def _before_loss(report: Reporter, args: Args, kwargs: Kwargs) -> Any:
    ours = torch.is_grad_enabled() and report.holds_model(argument(args, kwargs, 0, "model"))
    return argument(args, kwargs, 3, "config") if ours else None


def _after_loss(report: Reporter, config: Any, result: Any) -> None:
    if config is None or result is RAISED:
        return
    loss, tokens = result
    # Before the last stage this is the activations, and by the backward they have been freed.
    report.loss(loss)
    if isinstance(loss, torch.Tensor) and loss.numel() == 1 and config.calculate_per_token_loss:
        report.loss_tokens(tokens)


def _before_backward(report: Reporter, args: Args, kwargs: Kwargs) -> bool:
    return report.begin_backward()


def _before_step(report: Reporter, args: Args, kwargs: Kwargs) -> None:
    if getattr(args[0], "grad_scaler", None) is not None:
        report.loss_scale(args[0].get_loss_scale())
    report.begin_step()


def _after_step(report: Reporter, _: None, result: Any) -> None:
    updated, norm = (False, None) if result is RAISED else result[:2]
    # Without clipping, the norm is given as a plain 0.
    report.gradient_norm(norm if isinstance(norm, torch.Tensor) else norm or None)
    report.end_step(completed=result is not RAISED, skipped=not updated)


def _stage_input(model: Any) -> StageInput | None:
    """A later stage's input is set beforehand, as (length, rows, width)."""
    if vars(model).get("pre_process") is not False:
        return None
    states = getattr(getattr(model, "decoder", None), "input_tensor", None)
    if states is None or states.dim() != 3:
        return StageInput(None)
    shards = model.config.tensor_model_parallel_size if model.config.sequence_parallel else 1
    return StageInput((states.size(1), states.size(0) * shards), shards)


def _layout(evidence: Evidence, modules: list[nn.Module]) -> None:
    evidence.add_parallel_state("megatron.core.parallel_state", _GROUPS)


LIBRARY = Library(
    Patch(
        "megatron",
        "loss, gradient norm or skipped steps under Megatron",
        (
            Wrap(_SCHEDULES, "forward_step_calc_loss", _before_loss, _after_loss),
            Wrap(_SCHEDULES, "backward_step", _before_backward, Reporter.end_backward, None, True),
            *(
                Wrap(_OPTIMIZERS, f"{name}.step", _before_step, _after_step)
                for name in ("MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer")
            ),
        ),
        Reporter,
        withholds=("loss", "skipped steps"),
        only_with=_SCHEDULES,
    ),
    wrappers={"_BaseDataParallel": "module", "Float16Module": "module"},
    model_packages=("megatron",),
    layout=_layout,
    stage_input=_stage_input,
    versions=Versions("megatron-core", "0.16", "0.21"),
)
