"""Places each trainer's own count of steps in the run's, and follows its target."""

from __future__ import annotations

from otel_train.core.events import TrainerProgress
from otel_train.core.facts import FactSheet


class TrainerCount:
    """Every trainer counts from 0, while a later one on the same model goes on from the last."""

    def __init__(self, facts: FactSheet) -> None:
        self.has_returned = False
        self._facts = facts
        self._has_begun = False
        self._base = 0  # the global step at the latest trainer's step 0
        self._given_target = facts.current.target_steps  # by the script

    def begin(self, progress: TrainerProgress, global_step: int, has_stepped: bool) -> int:
        """Gives the global step that the trainer goes on from."""
        self._has_begun = True
        if progress.steps_done == 0 and has_stepped:
            self._base = global_step
        elif self._base + progress.steps_done > global_step:
            self._base = 0  # the latest trainer never got that far, so the checkpoint is not its
        if progress.total_steps is not None:
            self._facts.learn(target_steps=self._base + progress.total_steps)
        return self._base + progress.steps_done

    def end(self, global_step: int) -> bool:
        """Make this step the target. Gives False if the trainer was not the model's."""
        if not self._has_begun or self.has_returned:
            return False
        self.has_returned = True
        self._facts.learn(target_steps=global_step)
        return True

    def go_on(self) -> None:
        """The model is being trained again after its trainer has returned."""
        self.has_returned = False
        self._facts.learn(target_steps=self._given_target)
