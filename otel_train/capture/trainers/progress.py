"""Takes the target step and the resumed step from the trainer that is running the model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from otel_train.capture import private
from otel_train.capture.patches import Patches
from otel_train.capture.recorder import Recorder
from otel_train.settings import Settings


class _Kind(NamedTuple):
    module: str
    class_name: str
    method: str  # is on the stack throughout training
    steps_done: Callable[[Any], Any]
    total_steps: Callable[[Any], Any]


def _lightning_total(trainer: Any) -> Any:
    """Its estimate takes one step for each batch, which manual optimization need not keep to."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return trainer.estimated_stepping_batches if is_automatic else trainer.max_steps


_KINDS = (
    _Kind(
        "transformers.trainer",
        "Trainer",
        "train",
        attrgetter("state.global_step"),
        attrgetter("state.max_steps"),
    ),
    *(
        _Kind(
            f"{package}.trainer.trainer",
            "Trainer",
            "fit",
            attrgetter("global_step"),
            _lightning_total,
        )
        for package in ("lightning.pytorch", "pytorch_lightning")
    ),
    _Kind(
        "torchtitan.trainer",
        "Trainer",
        "train",
        attrgetter("engine.num_completed_steps"),
        attrgetter("config.training.steps"),
    ),
    _Kind(
        "nanotron.trainer",
        "DistributedTrainer",
        "train",
        lambda trainer: trainer.iteration_step - 1,
        attrgetter("config.tokens.train_steps"),
    ),
    _Kind(
        "deepspeed.runtime.engine",
        "DeepSpeedEngine",
        "forward",
        attrgetter("global_steps"),
        lambda _: None,
    ),
)


class Trainers:
    def __init__(self, recorder: Recorder, patches: Patches, settings: Settings) -> None:
        self._recorder = recorder
        # Whether the next training forward should look up the stack for a trainer.
        self.expected = True
        self.sets_step = settings.start_step is None
        self._sets_target = settings.total_steps is None
        self.look = patches.guard(self._look)
        for kind in _KINDS:
            method = "load_checkpoint" if kind.method == "forward" else kind.method
            path = f"{kind.class_name}.{method}"
            patches.wrap_when_imported(kind.module, path, "", before=self._expect)

    def _expect(self, *_: Any) -> None:
        self.expected = True

    def _look(self) -> None:
        self.expected = False
        # The outermost trainer has the last word.
        for frame in private.frames():
            where = frame.f_globals.get("__name__"), frame.f_code.co_name
            for kind in (kind for kind in _KINDS if (kind.module, kind.method) == where):
                # A version that keeps its steps elsewhere has none to give.
                with contextlib.suppress(AttributeError):
                    self._read(kind, frame.f_locals["self"])

    def _read(self, kind: _Kind, trainer: Any) -> None:
        recorder = self._recorder
        if self.sets_step:
            recorder.learn(step_offset=int(kind.steps_done(trainer)) - recorder.steps)
        total = kind.total_steps(trainer) if self._sets_target else None
        if total is not None and 0 < total < math.inf:
            recorder.learn(target_steps=int(total))
