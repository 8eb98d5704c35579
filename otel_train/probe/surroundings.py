"""Finds out what the script has put around the model: wrappers, other ranks and a trainer."""

from __future__ import annotations

from otel_train.core.records import Layout
from otel_train.core.settings import Settings
from otel_train.core.subscribers import Subscribers
from otel_train.probe.analysis import structure
from otel_train.probe.analysis.layout.discovery import Discovery
from otel_train.probe.analysis.ownership import Ownership
from otel_train.probe.patching import Patcher
from otel_train.probe.recorder import Recorder
from otel_train.probe.running_trainers import add_axes, read_progress
from otel_train.probe.step_clock import StepClock


class Surroundings:
    """The training thread uses it, in the first step and when a new trainer begins."""

    def __init__(
        self,
        recorder: Recorder,
        clock: StepClock,
        patcher: Patcher,
        ownership: Ownership,
        layout: Layout | None,
        settings: Settings,
    ) -> None:
        self.discovery = Discovery(
            recorder.facts, recorder.faults, ownership.surroundings, layout, settings.loss_reduction
        )
        self.discovery.evidence_providers.add(add_axes)
        self.expects_trainer = True
        # Called inside the first forward, and inside that of each later trainer.
        self.under_trainer: Subscribers[[]] = Subscribers()
        self._recorder = recorder
        self._clock = clock
        self._ownership = ownership
        self._needs_target = not settings.total_steps
        self._settle_layout = patcher.guard(self.discovery.settle)
        clock.after_backward.add(self._after_first_backward)
        clock.after_first_update.add(self._settle_layout)
        clock.after_first_update.add(patcher.guard(self.count_parameters))

    def _after_first_backward(self) -> None:
        self._clock.after_backward.remove(self._after_first_backward)
        self._settle_layout()

    def count_parameters(self) -> None:
        facts = self._recorder.facts
        layout = facts.current.layout
        total, trainable = structure.count_parameters(
            self._ownership.wrapped_models(), layout.tp.size if layout else 1
        )
        facts.learn(parameters=total, trainable_parameters=trainable)

    def look_at_callers(self) -> None:
        """Read the stack from inside a forward, where it shows what is around the model."""
        if self.expects_trainer:
            self.expects_trainer = False
            self._read_trainers()
            self.under_trainer.notify()
        if not self._clock.updates:
            self._ownership.note_callers()
            self.discovery.settle_early()

    def _read_trainers(self) -> None:
        clock = self._clock
        done, total = read_progress(
            self._recorder.faults,
            needs_step=clock.finds_global_step,
            needs_target=self._needs_target,
        )
        # A target alone can be placed only in a run that has no earlier trainer's steps.
        if done is not None or (total is not None and not clock.updates):
            clock.begin_trainer(done, total)
