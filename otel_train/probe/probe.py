"""One run's side of the training thread. Each patch makes its hooks from this."""

from __future__ import annotations

import sys
from time import perf_counter
from typing import Any

from torch import nn

from otel_train.core import events
from otel_train.core.events import Terms
from otel_train.core.facts import FactSheet
from otel_train.core.faults import Faults
from otel_train.core.patches import RAISED, Patch
from otel_train.core.records import Layout
from otel_train.core.settings import Settings
from otel_train.core.sources import Source
from otel_train.probe.analysis import structure
from otel_train.probe.analysis.layout.collective_counts import CollectiveCounts
from otel_train.probe.analysis.layout.discovery import Discovery
from otel_train.probe.analysis.optimizers import Optimizers
from otel_train.probe.analysis.ownership import Ownership
from otel_train.probe.compat import private
from otel_train.probe.device.selection import DeviceSelection
from otel_train.probe.device_errors import DeviceErrors
from otel_train.probe.forwards.tracker import ForwardTracker
from otel_train.probe.layers.stats import LayerStats
from otel_train.probe.ooms import Ooms
from otel_train.probe.patching import Patcher
from otel_train.probe.recorder import Recorder, ThreadState
from otel_train.probe.running_trainers import add_axes, read_progress


class Probe:
    """It decides nothing about steps. It does what cannot wait until the interpreter runs."""

    def __init__(
        self,
        modules: list[nn.Module],
        layout: Layout | None,
        settings: Settings,
        facts: FactSheet,
        faults: Faults,
    ) -> None:
        self.settings = settings
        self.recorder = recorder = Recorder(facts, faults)
        self.patcher = patcher = Patcher(faults, self._lose)
        self.ownership = ownership = Ownership(modules)
        self.discovery = Discovery(
            facts, faults, ownership.surroundings, layout, settings.loss_reduction
        )
        self.discovery.evidence_providers.append(add_axes)
        self.optimizers = Optimizers(ownership, recorder.stage)
        self.sources: list[Source] = [CollectiveCounts(self.discovery)]
        self.devices = DeviceSelection(recorder, ownership, self.optimizers)
        self.forwards = ForwardTracker(recorder, patcher, ownership, self.devices, settings)
        self.forwards.on_unusual_call = patcher.guard(self._look_at_callers)
        self.forwards.on_model_change = patcher.guard(self.count_parameters)
        # How often an optimizer of ours has stepped, or the script has said that a step ended.
        self.updates = 0
        # Whether a backward is running, whether an optimizer has stepped inside it, and whether
        # one has ended since the last update.
        self.is_in_backward = self.updated_in_backward = self.has_gradients = False
        every = settings.layer_stats_every
        self.layers = None if every is None else LayerStats(self, every)
        self.ooms = Ooms(self)
        self.device_errors = DeviceErrors()
        self.forwards.on_error = patcher.guard(self._look_at_error, "device")
        self._measure_activations = patcher.guard(self.devices.before_backward, "device")
        self.takes_trainers_step = settings.start_step is None
        self._expects_trainer = self._is_first_backward = True
        self._facts = facts
        self._settle_layout = patcher.guard(self.discovery.settle)
        self._finish_setting_up = patcher.guard(self._look_at_first_step)

    def _lose(self, patch: Patch) -> None:
        self._facts.withhold(*patch.withholds)

    def _look_at_error(self, phase: str) -> None:
        """From a hook that an exception is passing through."""
        self.device_errors.look_at(sys.exc_info()[1])
        self.ooms.look_for_host_oom(phase)

    def count_parameters(self) -> None:
        layout = self._facts.current.layout
        total, trainable = structure.count_parameters(
            self.ownership.wrapped_models(), layout.tp.size if layout else 1
        )
        self._facts.learn(parameters=total, trainable_parameters=trainable)

    def follow_adapters(self, outer: nn.Module) -> None:
        """If `outer` has been put around a model of ours, it stands for that model from now on."""
        if any(model.wrap_in(outer) for model in self.ownership.references):
            self.forwards.modules.wrap_in(outer)
            self.forwards.follow_models()
            self.count_parameters()

    def begin_backward(self) -> ThreadState | None:
        """None for one inside another, and for one on a thread that does not train the model."""
        if private.graph_task_id() != -1:
            return None
        recorder = self.recorder
        state = recorder.threads.state
        if recorder.compiled.has_news or state.optimizer is not None:
            recorder.flush_pending()
        if not (state.trains or state.awaits_backward):
            return None
        if self.devices.parts.is_measuring and recorder.device_clock is not None:
            self._measure_activations()
        recorder.append((events.BACKWARD_BEGIN, recorder.now(), None))
        self.is_in_backward = True
        self.optimizers.are_all_seen = self.updates > 0
        state.round = None
        self.forwards.before_backward(state)
        return state

    def end_backward(self, state: ThreadState, loss: Terms | None) -> None:
        recorder = self.recorder
        state.awaits_backward = self.is_in_backward = False
        self.has_gradients = True
        if self._is_first_backward and loss is not None:
            self._is_first_backward = False
            self._settle_layout()
        if loss and state.call is not None:
            # A custom Function gives its result as the loss, and keeps these gradients for then.
            if not private.in_custom_function():
                state.call.inner_loss = (*(state.call.inner_loss or ()), *loss)
            loss = ()
        elif loss and (backwards := self.forwards.backwards).inner_losses:
            recorder.note(events.LOSS_REPLACED, backwards.inner_losses)
            backwards.inner_losses = ()
        if self.layers is not None and loss is not None:
            self.layers.after_backward()
        if self.updated_in_backward:
            self.updated_in_backward = False
            self.update(events.BACKWARD_END, loss)
        else:
            recorder.append((events.BACKWARD_END, recorder.now_within(), loss))

    def update(self, kind: str, value: Any = None) -> None:
        """Append an event that may end a step, after all that the step's record will need."""
        recorder = self.recorder
        state = recorder.threads.state
        if not state.has_trained:
            recorder.adopt(state)
        self.forwards.before_update(state)
        self.has_gradients = False
        if recorder.captured is None:
            self.updates += 1
            if self.updates == 1:
                self._finish_setting_up()
            elif self.updates == 2:
                recorder.on_under_way()
            if (clock := recorder.device_clock) is not None:
                clock.poll()
                self.devices.after_update(self.forwards.backwards.arrivals)
        recorder.append((kind, recorder.now_within(), value))

    def _look_at_first_step(self) -> None:
        self._settle_layout()
        self.count_parameters()
        self.devices.choose([])
        self.forwards.check_parts()

    def begin_data(self, *_: Any) -> bool:
        return self.recorder.begin("data")

    def end_data(self, begun: bool, result: Any = None) -> None:
        if result is RAISED and not isinstance(sys.exc_info()[1], StopIteration):
            self.forwards.on_error("data")
        if begun:
            self.recorder.emit(events.LEAVE, "data")

    def end_phase(self, name: str, begun: bool, completed: bool) -> None:
        """`begun` is what `Recorder.begin` gave."""
        if begun:
            self.recorder.emit(events.LEAVE, name)
        if name == "checkpoint" and completed:
            self.recorder.queue.append((events.CHECKPOINT_SAVED, perf_counter(), begun))

    def expect_trainer(self) -> None:
        self._expects_trainer = self.forwards.next_call_is_unusual = True

    def _look_at_callers(self) -> None:
        """From inside a forward, where the stack shows what has been put around the model."""
        if self._expects_trainer:
            self._expects_trainer = False
            self._read_trainers()
        if not self.updates:
            self.ownership.note_callers()
            self.discovery.settle_early()

    def _read_trainers(self) -> None:
        done, total = read_progress(
            self.recorder.faults,
            needs_step=self.takes_trainers_step,
            needs_target=not self.settings.total_steps,
        )
        # A target alone can be placed only in a run that has no earlier trainer's steps.
        if done is not None or (total is not None and not self.updates):
            sets_step = self.takes_trainers_step and done is not None
            progress = events.TrainerProgress(done or 0, total, sets_step)
            self.recorder.emit(events.TRAINER_BEGIN, progress)
