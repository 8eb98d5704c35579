"""PEFT's adapters, which wrap a model and some of its layers."""

from __future__ import annotations

from typing import Any

from otel_train.core.patches import RAISED, Args, Patch, Wrap
from otel_train.core.versions import Versions
from otel_train.probe.analysis.structure import is_a
from otel_train.probe.library import Library
from otel_train.probe.reporter import Reporter, saver

_MODULE = "peft.peft_model"


def _after_init(report: Reporter, args: Args, result: Any) -> None:
    if result is not RAISED:
        report.adapters(args[0])


def _adds_positions(model: Any) -> bool:
    return is_a(model, "PeftModel") and bool(model.active_peft_config.is_prompt_learning)


LIBRARY = Library(
    Patch(
        "peft",
        "checkpoint time from PEFT, or step of a prompt that is added after `instrument`",
        (
            saver(_MODULE, "PeftModel.save_pretrained"),
            Wrap(
                _MODULE,
                "PeftModel.__init__",
                after=_after_init,
                gives="step of a prompt that is added after `instrument`",
            ),
        ),
        Reporter,
        only_with="peft",
    ),
    base_model=lambda module: module.get_base_model() if is_a(module, "PeftModel") else None,
    adds_positions=_adds_positions,
    path_parts=("base_layer", "original_module", "modules_to_save", "default"),
    model_packages=("peft",),
    versions=Versions("peft", "0.13", "0.22"),
)
