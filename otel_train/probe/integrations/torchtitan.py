"""torchtitan's Trainer: its progress, loader, checkpoints, metrics and chunked loss.

The rest of torchtitan is plain torch: named meshes, FSDP2 with gradients summed, and pipelining.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

from otel_train.core.patches import Args, Kwargs, Patch, Wrap, argument
from otel_train.core.versions import Versions
from otel_train.probe.library import Library, Trainer
from otel_train.probe.reporter import Reporter, evaluator, loader, saver, trainer_loop

_LOSS = "torchtitan.components.loss"
_TRAINER = "torchtitan.trainer"
_CHECKPOINTS = "torchtitan.components.checkpointer.base"
# 0.4 has the first of each pair, and 0.3 the second.
_METRICS = "torchtitan.observability.metrics", "torchtitan.components.metrics"
_VALIDATORS = "torchtitan.components.validator", "torchtitan.components.validate"
_OPTIMIZERS = "torchtitan.components.optim.utils", "torchtitan.components.optimizer.utils"
_LOADERS = "Trainer.microbatch_generator", "Trainer.batch_generator"


def _steps_done(trainer: Any) -> Any:
    """0.3 has no engine, and counts a step as it begins."""
    return trainer.engine.num_completed_steps if hasattr(trainer, "engine") else trainer.step - 1


def _context_mesh(trainer: Any) -> Any:
    """FSDP's mesh joins that axis to the data-parallel one."""
    engine = getattr(trainer, "engine", None)
    axes = trainer.parallel_dims if engine is None else engine.parallelism_context
    return axes.get_optional_mesh("cp")


def _settings(trainer: Any) -> dict[str, Any]:
    """Of the model's own config, which spells out every layer, only the top level is kept."""
    settings = _fields(trainer.config)
    for name in ("model", "model_spec"):  # of 0.4 and of 0.3
        if is_dataclass(model := settings.get(name)):
            plain = {k: v for k, v in _fields(model).items() if isinstance(v, int | float | str)}
            settings[name] = {"class": type(model).__qualname__, **plain}
    return settings


def _fields(config: Any) -> dict[str, Any]:
    return {field.name: getattr(config, field.name, None) for field in fields(config)}


def _before_chunks(report: Reporter, *_: Any) -> None:
    """It calls backward on each chunk's loss, and the trainer then calls it on their total."""
    report.partial_losses(True)


def _after_chunks(report: Reporter, *_: Any) -> None:
    report.partial_losses(False)


def _before_save(report: Reporter, args: Args, kwargs: Kwargs) -> tuple[bool, Any] | None:
    """The trainer calls this after every step."""
    step, is_last = argument(args, kwargs, 1, "curr_step"), argument(args, kwargs, 2, "last_step")
    is_due = getattr(args[0], "enable", True) and args[0]._should_save(step, bool(is_last))
    return (report.begin_checkpoint(), args[0]) if is_due else None


def _after_save(report: Reporter, saving: tuple[bool, Any] | None, result: Any) -> None:
    """If it is still being written in the background, torch's own saver tells when it is whole."""
    if saving is not None:
        begun, manager = saving
        is_written = (future := getattr(manager, "save_future", None)) is None or future.done()
        report.end_checkpoint(begun, result, is_written=is_written)


def _before_wait(future: str, report: Reporter, args: Args, kwargs: Kwargs) -> bool | None:
    awaited = getattr(args[0], future, None)
    return None if awaited is None or awaited.done() else report.begin_checkpoint()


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


def _wraps() -> Iterator[Wrap]:
    chunks = "ChunkedLossWrapper.__call__", _before_chunks, _after_chunks
    yield Wrap(_LOSS, *chunks, gives="loss under torchtitan", withholds=("loss",))
    yield trainer_loop(_TRAINER, "Trainer.train")
    yield from (loader(_TRAINER, path, optional=True) for path in _LOADERS)
    yield from (evaluator(module, "Validator.validate", optional=True) for module in _VALIDATORS)
    save = saver(_CHECKPOINTS, "BaseCheckpointManager.save")
    yield replace(save, before=_before_save, after=_after_save)
    for work, future in (("staging", "staging_future"), ("saving", "save_future")):
        path, before = f"BaseCheckpointManager.maybe_wait_for_{work}", partial(_before_wait, future)
        yield replace(save, path=path, before=before, after=Reporter.end_unwritten)
    for method, log in (("log", _before_log), ("log_validation", _before_validation_log)):
        path, gives = f"MetricsProcessor.{method}", f"scalar from torchtitan's {method}()"
        yield from (Wrap(module, path, log, optional=True, gives=gives) for module in _METRICS)


LIBRARY = Library(
    Patch(
        "torchtitan",
        "loss, step, target, metrics, or time in data and checkpoints under torchtitan",
        tuple(_wraps()),
        Reporter,
        withholds=("loss",),
        only_with=_LOSS,
    ),
    trainers=(
        Trainer(
            _TRAINER,
            "train",
            _steps_done,
            attrgetter("config.training.steps"),
            attrgetter("metrics_processor.num_flops_per_token"),
            _context_mesh,
            _settings,
        ),
    ),
    primers=tuple((module, "init_optim_state") for module in _OPTIMIZERS),
    model_packages=("torchtitan",),
    versions=Versions("torchtitan", "0.3", "0.4"),
)
