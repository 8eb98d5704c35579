"""torchtitan's chunked loss calls backward on each chunk, and then once more on their total.

The rest of torchtitan is plain torch: named meshes, FSDP2 with gradients summed, and pipelining.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from otel_train.core.patches import Patch, Wrap
from otel_train.core.versions import Versions
from otel_train.probe.library import Library, Trainer
from otel_train.probe.reporter import Reporter, trainer_loop

_LOSS = "torchtitan.components.loss"
_TRAINER = "torchtitan.trainer"


def _before_chunks(report: Reporter, *_: Any) -> None:
    report.partial_losses(True)


def _after_chunks(report: Reporter, *_: Any) -> None:
    report.partial_losses(False)


LIBRARY = Library(
    Patch(
        "torchtitan",
        "loss, resumed step or target step under torchtitan",
        (
            *(
                Wrap(_LOSS, f"{name}.__call__", _before_chunks, _after_chunks, optional=True)
                for name in ("ChunkedLossWrapper", "ChunkedCELoss")
            ),
            trainer_loop(_TRAINER, "Trainer.train"),
        ),
        Reporter,
        withholds=("loss",),
        only_with=_LOSS,
    ),
    trainers=(
        Trainer(
            _TRAINER,
            "train",
            attrgetter("engine.num_completed_steps"),
            attrgetter("config.training.steps"),
        ),
    ),
    model_packages=("torchtitan",),
    versions=Versions("torchtitan", "0.3", "0.4"),
)
