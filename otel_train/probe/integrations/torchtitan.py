"""torchtitan's Trainer: its progress, loader, checkpoints, metrics and chunked loss.

The rest of torchtitan is plain torch: named meshes, FSDP2 with gradients summed, and pipelining.
"""

from __future__ import annotations

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap, argument
from otel_train.core.versions import Versions
from otel_train.probe.library import Library, Trainer
from otel_train.probe.reporter import Reporter, evaluator, loader, trainer_loop

_LOSS = "torchtitan.components.loss"
_TRAINER = "torchtitan.trainer"
_CHECKPOINTS = "torchtitan.components.checkpointer.base"
# 0.4 has the first of each pair, and 0.3 the second.
_METRICS = "torchtitan.observability.metrics", "torchtitan.components.metrics"
_VALIDATORS = "torchtitan.components.validator", "torchtitan.components.validate"
_LOADERS = "Trainer.microbatch_generator", "Trainer.batch_generator"


def _steps_done(trainer: Any) -> Any:
    """0.3 has no engine, and counts a step as it begins."""
    return trainer.engine.num_completed_steps if hasattr(trainer, "engine") else trainer.step - 1


def _before_chunks(report: Reporter, *_: Any) -> None:
    """It calls backward on each chunk's loss, and the trainer then calls it on their total."""
    report.partial_losses(True)


def _after_chunks(report: Reporter, *_: Any) -> None:
    report.partial_losses(False)


def _before_save(report: Reporter, args: Args, kwargs: Kwargs) -> bool | None:
    """The trainer calls this after every step. A save first waits for the one before it."""
    step, is_last = argument(args, kwargs, 1, "curr_step"), argument(args, kwargs, 2, "last_step")
    is_due = getattr(args[0], "enable", True) and args[0]._should_save(step, bool(is_last))
    return report.begin_checkpoint() if is_due else None


def _before_staging_wait(report: Reporter, args: Args, kwargs: Kwargs) -> bool | None:
    staging = getattr(args[0], "staging_future", None)
    return None if staging is None or staging.done() else report.begin_checkpoint()


def _after_save(report: Reporter, begun: bool | None, _: Any) -> None:
    """It may yet be written in the background. torch's own saver tells when it is whole."""
    report.end_checkpoint(begun, RAISED)


def _extra_metrics(args: Args, kwargs: Kwargs, position: int) -> dict[str, Any]:
    """Such as the balancing losses, and without what we report ourselves."""
    extra: Mapping[str, Any] = argument(args, kwargs, position, "extra_metrics") or {}
    return {
        name: value
        for name, value in extra.items()
        if name not in ("n_tokens_seen", "lr") and not name.startswith("lr/")
    }


def _has_loss(processor: Any) -> bool:
    """Before the last pipeline stage, it logs a placeholder."""
    return any(getattr(part, "lm_head", True) is not None for part in processor.model_parts)


def _before_log(report: Reporter, args: Args, kwargs: Kwargs) -> None:
    values = _extra_metrics(args, kwargs, 5)
    if _has_loss(args[0]):
        values["loss_metrics/global_max_loss"] = argument(args, kwargs, 3, "global_max_loss")
    report.metrics(values)


def _before_validation_log(report: Reporter, args: Args, kwargs: Kwargs) -> None:
    if _has_loss(args[0]):
        loss = argument(args, kwargs, 1, "loss")
        report.metrics({"validation_metrics/loss": loss, **_extra_metrics(args, kwargs, 3)})


def _wraps() -> list[Wrap]:
    wraps = [
        Wrap(
            _LOSS,
            "ChunkedLossWrapper.__call__",
            _before_chunks,
            _after_chunks,
            gives="loss under torchtitan",
            withholds=("loss",),
        ),
        trainer_loop(_TRAINER, "Trainer.train"),
        *(loader(_TRAINER, path, optional=True) for path in _LOADERS),
        *(evaluator(module, "Validator.validate", optional=True) for module in _VALIDATORS),
    ]
    for method, before in (
        ("save", _before_save),
        ("maybe_wait_for_staging", _before_staging_wait),
    ):
        path, gives = (
            f"BaseCheckpointManager.{method}",
            "full count of checkpoint time under torchtitan",
        )
        wraps.append(
            Wrap(_CHECKPOINTS, path, before, _after_save, gives=gives, withholds=("checkpoint",))
        )
    for method, log in (("log", _before_log), ("log_validation", _before_validation_log)):
        path, gives = f"MetricsProcessor.{method}", f"scalar from torchtitan's {method}()"
        wraps += (Wrap(module, path, log, optional=True, gives=gives) for module in _METRICS)
    return wraps


LIBRARY = Library(
    Patch(
        "torchtitan",
        "loss, step, target, metrics, or time in data and checkpoints under torchtitan",
        tuple(_wraps()),
        Reporter,
        withholds=("loss",),
        only_with=_LOSS,
    ),
    trainers=(Trainer(_TRAINER, "train", _steps_done, attrgetter("config.training.steps")),),
    model_packages=("torchtitan",),
    versions=Versions("torchtitan", "0.3", "0.4"),
)
