"""Hugging Face's transformers: its models, and its Trainer's progress, metrics and checkpoints."""

from __future__ import annotations

from dataclasses import fields
from operator import attrgetter
from typing import Any

from otel_train.core.patches import Args, Kwargs, Patch, Wrap, argument
from otel_train.core.versions import Versions
from otel_train.probe.library import Library, Trainer
from otel_train.probe.reporter import Reporter, saver, trainer_loop

_TRAINER = "transformers.trainer"
# We report these ourselves, or what they are worked out from.
_OURS = frozenset(
    {
        "loss",
        "grad_norm",
        "learning_rate",
        "num_input_tokens_seen",
        "total_flos",
        "train_loss",
        "train_runtime",
        "train_samples_per_second",
        "train_steps_per_second",
        "train_tokens_per_second",
    }
)


def _settings(trainer: Any) -> dict[str, Any]:
    """Its TrainingArguments. Their properties are left alone, since some set up the devices."""
    names = (field.name for field in fields(trainer.args) if field.init)
    return {name: getattr(trainer.args, name, None) for name in names}


def _before_log(report: Reporter, args: Args, kwargs: Kwargs) -> tuple[Any, Any]:
    return args[0].model, argument(args, kwargs, 4, "logs")


def _after_log(report: Reporter, logged: tuple[Any, Any] | None, _: Any) -> None:
    """By now the callbacks have added their own entries."""
    if logged is not None and logged[1]:
        model, logs = logged
        report.metrics({name: value for name, value in logs.items() if name not in _OURS}, model)


LIBRARY = Library(
    Patch(
        "transformers",
        "checkpoint time from transformers, or step, target and metrics from its Trainer",
        (
            saver("transformers.modeling_utils", "PreTrainedModel.save_pretrained"),
            saver(_TRAINER, "Trainer._save_checkpoint"),
            trainer_loop(_TRAINER, "Trainer.train"),
            Wrap(
                "transformers.trainer_callback",
                "CallbackHandler.on_log",
                _before_log,
                _after_log,
                gives="metrics from transformers' Trainer",
            ),
        ),
        Reporter,
        only_with="transformers",
    ),
    trainers=(
        Trainer(
            _TRAINER,
            "train",
            attrgetter("state.global_step"),
            attrgetter("state.max_steps"),
            settings=_settings,
        ),
    ),
    model_packages=("transformers", "transformers_modules"),
    hook_packages=("transformers",),
    versions=Versions("transformers", "4.46", "5.27"),
)
