"""DeepSpeed scales the loss, computes the norm and skips steps by itself. Tried on 0.20."""

from __future__ import annotations

from typing import Any

from otel_train.capture.parts import Parts
from otel_train.capture.patches import RAISED, Args, Kwargs

_ENGINE = "deepspeed.runtime.engine"


def watch(parts: Parts) -> None:
    _, patches, ownership, _, losses, steps, norms = parts

    def before_backward(args: Args, kwargs: Kwargs) -> None:
        engine = args[0]
        if ownership.holds_model(engine) and engine.fp16_enabled():
            optimizer = engine.optimizer
            scale = getattr(optimizer, "loss_scale", getattr(optimizer, "cur_scale", None))
            losses.scaled_by(scale)

    def before_step(args: Args, kwargs: Kwargs) -> Any:
        if not ownership.holds_model(args[0]):
            return None
        steps.hold()
        return args[0]

    def after_step(engine: Any, result: Any) -> None:
        if engine is None:
            return
        skipped = bool(getattr(engine.optimizer, "overflow", False))
        # After a skip the norm is the step before's. Without clipping it may be left at 0.
        if result is not RAISED and not skipped and engine.gradient_clipping() > 0:
            norms.note(engine.get_global_grad_norm())
        steps.release(completed=result is not RAISED, skipped=skipped)

    patches.wrap_when_imported(_ENGINE, "DeepSpeedEngine.backward", "loss", before=before_backward)
    patches.wrap_when_imported(
        _ENGINE, "DeepSpeedEngine._take_model_step", "", before=before_step, after=after_step
    )
