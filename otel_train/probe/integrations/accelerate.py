"""Hugging Face's accelerate. Apart from its checkpoints and LOMO, it runs on plain torch."""

from __future__ import annotations

from typing import Any

from otel_train.core.patches import Args, Kwargs, Patch, Wrap
from otel_train.core.versions import Versions
from otel_train.probe.library import Library
from otel_train.probe.reporter import Reporter, saver

_MODULE = "accelerate.accelerator"


def _before_lomo(report: Reporter, args: Args, kwargs: Kwargs) -> bool:
    """LOMO updates in each micro-batch. Trainers still count, log and save by the whole batch."""
    if goes_on := not args[0].sync_gradients:
        report.begin_step()
    return goes_on


def _after_lomo(report: Reporter, goes_on: bool, _: Any) -> None:
    if goes_on:
        report.end_step(completed=False, skipped=False)


LIBRARY = Library(
    Patch(
        "accelerate",
        "checkpoint time from accelerate",
        (
            saver(_MODULE, "Accelerator.save_state"),
            saver(_MODULE, "Accelerator.save_model"),
            Wrap(
                _MODULE,
                "Accelerator.lomo_backward",
                _before_lomo,
                _after_lomo,
                gives="step for each whole batch with LOMO, so each micro-batch counts as one",
            ),
        ),
        Reporter,
        only_with=_MODULE,
    ),
    live_attributes=("_old_forward", "_hf_hook"),
    versions=Versions("accelerate", "1.0", "1.16"),
)
