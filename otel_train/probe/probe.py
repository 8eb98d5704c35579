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
from otel_train.core.patches import RAISED
from otel_train.core.records import Layout
from otel_train.core.settings import Settings
from otel_train.core.sources import Source
from otel_train.probe.analysis.layout.collective_counts import CollectiveCounts
from otel_train.probe.analysis.optimizers import Optimizers
from otel_train.probe.analysis.ownership import Ownership
from otel_train.probe.bugs.watch import LoopWatch
from otel_train.probe.compat import private
from otel_train.probe.configured import ConfiguredSettings
from otel_train.probe.device.selection import DeviceSelection
from otel_train.probe.errors import Errors
from otel_train.probe.forwards.tracker import ForwardTracker
from otel_train.probe.layers.stats import LayerStats
from otel_train.probe.light_steps import LightSteps
from otel_train.probe.loaders import Loaders
from otel_train.probe.ooms import Ooms
from otel_train.probe.patching import Patcher
from otel_train.probe.recorder import Recorder, ThreadState
from otel_train.probe.step_clock import StepClock
from otel_train.probe.surroundings import Surroundings
from otel_train.probe.tally import RunningTally


class Probe:
    """Holds the parts that the hooks share, on the script's threads.

    Each part is given only parts that are made before it. It hears of a step from the clock.
    """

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
        self.clock = clock = StepClock(recorder, settings.start_step)
        self.patcher = patcher = Patcher(faults, lambda lost: facts.withhold(*lost.withholds))
        self.ownership = ownership = Ownership(modules)
        self.optimizers = optimizers = Optimizers(ownership, recorder)
        self.surroundings = Surroundings(recorder, clock, patcher, ownership, layout, settings)
        self.devices = devices = DeviceSelection(recorder, clock, patcher, ownership, optimizers)
        self.tally = RunningTally(clock, patcher, ownership)
        self.loaders = Loaders(clock, self.tally)
        self.errors = Errors(Ooms(recorder, clock, devices, self.tally, ownership), patcher)
        self.light = LightSteps(recorder, clock, optimizers, devices)
        self.forwards = ForwardTracker(
            recorder,
            clock,
            patcher,
            ownership,
            self.surroundings,
            devices,
            self.errors,
            self.light,
            settings,
        )
        self.loop = LoopWatch(recorder, clock, patcher, ownership, settings.disabled_patches)
        if settings.log_dir is not None:
            configured = ConfiguredSettings(facts, clock, patcher, optimizers)
            self.surroundings.under_trainer.add(configured.read_trainer)
        if settings.layer_stats_every is not None:
            layers = LayerStats(recorder, clock, ownership, optimizers, settings.layer_stats_every)
            layers.subscribe(patcher)
        self.sources: list[Source] = [CollectiveCounts(self.surroundings.discovery)]

    def begin_backward(self) -> ThreadState | None:
        """None for one inside another, and for one on a thread that does not train the model."""
        if private.graph_task_id() != -1:
            return None
        recorder = self.recorder
        state = recorder.detailed_state()
        if recorder.compiled.has_news or state.optimizer is not None:
            recorder.flush_pending()
        if not (state.trains or state.awaits_backward):
            return None
        self.clock.begin_backward()
        self.optimizers.are_all_seen = self.clock.updates > 0
        self.forwards.before_backward(state)
        return state

    def end_backward(self, state: ThreadState, loss: Terms | None) -> None:
        state.awaits_backward = False
        if loss and state.call is not None:
            # A custom Function gives its result as the loss, and keeps these gradients for then.
            if not private.in_custom_function():
                state.call.inner_loss = (*(state.call.inner_loss or ()), *loss)
            loss = ()
        elif loss and (backwards := self.forwards.backwards).inner_losses:
            self.recorder.note(events.LOSS_REPLACED, backwards.inner_losses)
            backwards.inner_losses = ()
        if loss and self.loop.batches.is_on:
            self.loop.batches.note_loss(loss)
        self.clock.end_backward(loss)

    def begin_data(self, *_: Any) -> bool:
        return self.recorder.begin("data")

    def end_data(self, begun: bool, result: Any = None) -> None:
        if result is RAISED and not isinstance(sys.exc_info()[1], StopIteration):
            self.errors.note_raised("data")
        if begun:
            self.recorder.emit(events.LEAVE, "data")
            if self.loop.batches.is_on and result is not RAISED:
                self.loop.batches.note_loaded(result)

    def end_phase(self, name: str, begun: bool, completed: bool) -> None:
        """`begun` is what `Recorder.begin` gave."""
        if begun:
            self.recorder.emit(events.LEAVE, name)
        if name == "checkpoint" and completed:
            self.recorder.queue.append((events.CHECKPOINT_SAVED, perf_counter(), begun))
