"""megatron-core calls the autograd engine itself, and clips and skips in its own optimizers."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch

from otel_train.capture.batches import Inputs
from otel_train.capture.entries import Entry
from otel_train.capture.parts import Parts
from otel_train.capture.patches import RAISED, Args, Kwargs, argument

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"


def watch(parts: Parts) -> None:
    recorder, patches, ownership, forwards, losses, steps, norms = parts

    def before_loss(args: Args, kwargs: Kwargs) -> Any:
        ours = torch.is_grad_enabled() and ownership.holds_model(argument(args, kwargs, 0, "model"))
        return argument(args, kwargs, 3, "config") if ours else None

    def after_loss(config: Any, result: Any) -> None:
        if config is None or result is RAISED:
            return
        loss, tokens = result
        # Before the last stage this is the activations, and by the backward they have been freed.
        is_loss = isinstance(loss, torch.Tensor) and loss.numel() == 1
        losses.declare(loss if is_loss else None, 1.0)
        if is_loss and config.calculate_per_token_loss:
            losses.loss.token_counts += (recorder.stage(tokens),)

    def before_step(args: Args, kwargs: Kwargs) -> bool:
        if not recorder.worked:
            return False
        if getattr(args[0], "grad_scaler", None) is not None:
            losses.scaled_by(args[0].get_loss_scale())
        steps.hold()
        return True

    def after_step(held: bool, result: Any) -> None:
        if held:
            updated, norm = (False, None) if result is RAISED else result[:2]
            # Without clipping, the norm is given as a plain 0.
            norms.note(norm if isinstance(norm, torch.Tensor) else norm or None)
            steps.release(completed=result is not RAISED, skipped=not updated)

    def wrap_optimizers(module: ModuleType) -> None:
        for name in ("MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer"):
            owner = getattr(module, name, None)
            patches.wrap(owner, "step", "gradient norm", before=before_step, after=after_step)

    wrap = patches.wrap_when_imported
    wrap(_SCHEDULES, "forward_step_calc_loss", "loss", before=before_loss, after=after_loss)
    wrap(_SCHEDULES, "backward_step", "", before=lambda *_: losses.begin((), {}), after=losses.end)
    patches.when_imported("megatron.core.optimizer.optimizer", wrap_optimizers)
    forwards.stage_shapes.append(_stage_shape)


def _stage_shape(entry: Entry, inputs: Inputs) -> tuple[int, ...] | None:
    """A later stage's input is set beforehand, as (length, rows, width)."""
    model: Any = entry.module()
    if vars(model).get("pre_process") is not False:
        return None
    entry.is_stage = True
    states = getattr(getattr(model, "decoder", None), "input_tensor", None)
    if states is None or states.dim() != 3:
        return None
    config = model.config
    entry.sequence_shards = config.tensor_model_parallel_size if config.sequence_parallel else 1
    return states.size(1), states.size(0) * entry.sequence_shards
