"""nanotron calls backward on stand-in scalars before the last stage, and has its own clipping."""

from __future__ import annotations

from typing import Any

import torch

from otel_train.capture.batches import Inputs
from otel_train.capture.entries import Entry
from otel_train.capture.parts import Parts
from otel_train.capture.patches import RAISED, Args, Kwargs, argument


def watch(parts: Parts) -> None:
    _, patches, ownership, forwards, losses, _, norms = parts
    micro_batch: list[tuple[int, int]] = []

    def before_step(args: Args, kwargs: Kwargs) -> None:
        micro_batch[:] = [(args[0].micro_batch_size, args[0].sequence_length)]

    def stage_shape(entry: Entry, inputs: Inputs) -> tuple[int, ...] | None:
        """Past the first stage, the model is given pointers to tensors on other ranks."""
        if not micro_batch or not entry.whole or "input_ids" in inputs.named:
            return None
        entry.is_stage = True
        return micro_batch[0]

    def before_forward(args: Args, kwargs: Kwargs) -> bool:
        return torch.is_grad_enabled() and ownership.holds_model(argument(args, kwargs, 4, "model"))

    def after_forward(ours: bool, output: Any) -> None:
        if ours and output is not RAISED:
            loss = output["loss"]  # divided by the number of micro-batches already
            losses.declare(loss if isinstance(loss, torch.Tensor) else None, 1.0)

    wrap = patches.wrap_when_imported
    engine = "nanotron.parallel.pipeline_parallel.engine"
    wrap(engine, "PipelineEngine.forward", "loss", before=before_forward, after=after_forward)
    wrap("nanotron.trainer", "DistributedTrainer.training_step", "", before=before_step)
    for module in ("nanotron.optim.clip_grads", "nanotron.trainer"):
        wrap(module, "clip_grad_norm", "gradient norm", after=norms.returned_for_model)
    forwards.stage_shapes.append(stage_shape)
