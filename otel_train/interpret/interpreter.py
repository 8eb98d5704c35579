"""Reads a run's events, and gives a record for each step once the device has finished it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice

from otel_train.core.events import STEP_OFFSET, Event, Forward, Late, value_of
from otel_train.core.facts import FactSheet
from otel_train.core.faults import Faults
from otel_train.core.polls import IdlePolls
from otel_train.core.records import (
    IDLE_PHASE,
    OUTSIDE_STEPS,
    Progress,
    Record,
    ScalarRecord,
    StepRecord,
)
from otel_train.core.settings import Settings
from otel_train.interpret.pending import (
    Pending,
    PendingScalars,
    PendingStep,
    awaits_values,
    host_time,
    reached_at,
)
from otel_train.interpret.shares import StepRecordBuilder, layer_record
from otel_train.interpret.starvation import Starvation
from otel_train.interpret.steps import StepAssembler
from otel_train.interpret.timeline import Split, Stretch, Timeline

MAX_WAITING = 512
# The first step waits this long, in case a first run.step() has values to add to it.
_FIRST_STEP_GRACE_SECONDS = 1.0
# A value on another stream may hold up the steps behind it for this long.
_VALUE_SECONDS = 5.0
# The device is asked about once a second. After this long with no answer it counts as silent.
_SILENT_SECONDS = 5.0
_MAX_CARRIED = 65536
# This many events may queue up behind a resumed step that is on its way from the device.
_MAX_HELD_EVENTS = 4096


class Interpreter:
    """One thread at a time may use it. That is mostly the run's background thread."""

    def __init__(
        self,
        queue: deque[Event],
        facts: FactSheet,
        settings: Settings,
        faults: Faults,
        started_at: float,
        idle_polls: Callable[[], IdlePolls | None] = lambda: None,
    ) -> None:
        self.steps = StepAssembler(facts, faults, started_at)
        self._queue = queue
        self._facts = facts
        self._faults = faults
        self._builder = StepRecordBuilder(settings, faults)
        self._layer_stats_every = settings.layer_stats_every
        self._timeline = Timeline()
        self._starvation = Starvation(idle_polls)
        self._is_traced = settings.signals.trace_share is not None
        self._total = Split()
        self._read_until = started_at
        self._warm_up = True
        # Of the step in progress, from the time that was cut off it.
        self._forwards: list[Forward] = []
        self._cut_off: Split | None = None
        self._timed = True

    def _read_events(self, *, final: bool) -> None:
        queue, handlers = self._queue, self.steps.handlers
        for _ in range(len(queue)):
            kind, at, value = event = queue.popleft()
            if kind == STEP_OFFSET and not final and self._is_on_its_way(value[0]):
                queue.appendleft(event)  # every later step is numbered from it
                return
            handlers[kind](at, value)

    def records(
        self, now: float, *, patient: bool = False, final: bool = False
    ) -> Iterator[Record]:
        """With `final`, whatever the device has yet to finish is given without its time."""
        self._read_events(final=final)
        ended, ooms = self.steps.ended, self.steps.ooms
        while ooms:
            yield ooms.popleft()
        if final and self.steps.backwards > 1 and not self.steps.count:
            self._faults.unknown(
                "steps",
                "No steps: gradients were computed, but no optimizer was seen to step. If the "
                "script updates the weights itself, call run.step() after each update.",
            )
        while ended:
            item = ended[0]
            if not final and self._must_wait(item, now, patient):
                if len(ended) <= MAX_WAITING:
                    return
                message = "the device is too far behind the host; some step values are dropped."
                self._faults.report("device", "backlog", message)
            ended.popleft()
            if isinstance(item, PendingScalars):
                values = {name: value_of(value) for name, value in item.values.items()}
                known = {name: value for name, value in values.items() if value is not None}
                unknown = tuple(name for name in values if name not in known)
                yield ScalarRecord(
                    item.kind, item.global_step, known, item.logged_at, unknown, item.from_trainer
                )
            elif (step := self._fold(item)) is not None:
                yield step
                every = self._layer_stats_every
                if every and (layers := layer_record(item, step.ended_at, every, self._faults)):
                    yield layers
                if len(step.learning_rates) < len(item.learning_rates):
                    unknown = tuple(item.learning_rates.keys() - step.learning_rates.keys())
                    yield ScalarRecord("learning_rates", step.global_step, {}, unknown=unknown)

    def _is_on_its_way(self, value: object) -> bool:
        is_late = isinstance(value, Late) and value.read() is None
        return is_late and len(self._queue) < _MAX_HELD_EVENTS

    def _must_wait(self, item: Pending, now: float, patient: bool) -> bool:
        if isinstance(item, PendingStep):
            if reached_at(item.end) is None:
                return True
            is_first = patient and item.number == 1 == self.steps.count
            if is_first and now - self.steps.last_step_at < _FIRST_STEP_GRACE_SECONDS:
                return True
        if not self._facts.current.has_late_values or not awaits_values(item):
            return False
        later = (s for s in islice(self.steps.ended, 1, None) if isinstance(s, PendingStep))
        next_ended_at = next((reached_at(step.end) for step in later), None)
        return next_ended_at is None or now - next_ended_at < _VALUE_SECONDS

    def _fold(self, step: PendingStep) -> StepRecord | None:
        lengths = step.lengths(self._read_until, by_host=True)
        split = self._timeline.split(step.stretches, lengths.seconds, warm_up=self._warm_up)
        self._total.add_totals(split)
        idle_shares = None
        if self._facts.current.on_accelerator and not self._warm_up:
            timed_stretches = step.stretches, self._timeline.phases, lengths.seconds
            idle_shares = self._starvation.idle_shares(*timed_stretches, lengths.until)
        if lengths.correction:
            # The device was behind when its clock was first set, with work from the start-up.
            seconds = self._total.seconds
            seconds["startup"] = max(seconds.get("startup", 0.0) + lengths.correction, 0.0)
        self._read_until = lengths.until
        self._timed &= step.timed and lengths.is_exact
        if len(self._forwards) < _MAX_CARRIED:
            self._forwards += step.forwards
        if self._cut_off is not None:
            split.include(self._cut_off)
        if step.number is None:
            self._cut_off = split
            return None
        timeline = None
        if self._is_traced and self._cut_off is None:
            timeline = self._timeline.in_order(lengths.seconds, warm_up=self._warm_up)
        forwards, timed = self._forwards, self._timed and not self._warm_up
        # After a step whose end the device never gave, the next has no true beginning.
        self._timed = getattr(step.end, "is_exact", True) and reached_at(step.end) is not None
        self._forwards, self._cut_off, self._warm_up = [], None, False
        facts = self._facts.current
        if timed and facts.on_accelerator:
            self._starvation.end_step(split.step_seconds)
        record = self._builder.record(
            step, forwards, facts, split, idle_shares, lengths.until, timed=timed
        )
        return record if timeline is None else record._replace(timeline=timeline)

    def progress(self, now: float, *, asked_at: float | None, training: bool) -> Progress:
        """Where the device is, and the time up to there.

        `asked_at` is when the device was last asked. With None it cannot be asked between steps,
        and is taken to be where the host is. `training` is the mode that the model is in.
        """
        timeline, warm_up, since = Timeline(self._timeline.pause), self._warm_up, self._read_until
        total = Split()
        total.add_totals(self._total)
        open_seconds = self._cut_off.step_seconds if self._cut_off else 0.0
        ended = [item for item in self.steps.ended if isinstance(item, PendingStep)]
        for step in (*ended, self.steps.step):
            seconds, since, _, _ = step.lengths(since, by_host=asked_at is None)
            stretches = step.stretches[: len(seconds) + 1]
            is_open = len(seconds) < len(stretches)
            if is_open:
                seconds.append(max(now - since, 0.0))
                stretches = _as_seen_now(stretches)
            pausing = is_open and not training
            split = timeline.split(stretches, seconds, warm_up=warm_up, pausing=pausing)
            total.add_totals(split)
            open_seconds += split.step_seconds
            if is_open:
                break
            if step.number is not None:
                warm_up, open_seconds = False, 0.0
        phase, is_waiting = timeline.phase, stretches[-1][2] is not None
        if warm_up and phase not in OUTSIDE_STEPS:
            phase = "startup"
        is_behind = step.end is not None or len(stretches) < len(step.stretches)
        if is_behind and asked_at is not None and not is_waiting and phase not in OUTSIDE_STEPS:
            # The device may have gone on into a wait since it was asked.
            total.busy_seconds -= min(now - max(asked_at, since), split.busy_seconds)
        saved_at = self.steps.last_checkpoint_at
        idle_at = self.steps.cells.woke_at
        if phase == IDLE_PHASE:
            idle_at, open_seconds = now, 0.0
        is_unknown = asked_at is None and self._facts.current.on_accelerator
        return Progress(
            phase=phase,
            phase_seconds=total.seconds,
            open_step_seconds=open_seconds,
            busy_seconds=total.busy_seconds,
            last_checkpoint_at=saved_at,
            last_idle_at=idle_at,
            last_event_at=host_time(self.steps.step.stretches[-1][0]),
            is_waiting=is_waiting,
            device_is_behind=None if is_unknown else is_behind,
            device_is_silent=is_behind and now - (asked_at or now) > _SILENT_SECONDS,
        )


def _as_seen_now(stretches: list[Stretch]) -> list[Stretch]:
    """A step's only forward, in eval mode with gradients on, may yet prove to be training."""
    forwards = [activity for _, activity, _ in stretches if isinstance(activity, Forward)]
    if forwards and forwards[0].grad and forwards[0] is forwards[-1]:
        return [(at, "forward" if a is forwards[0] else a, wait) for at, a, wait in stretches]
    return stretches
