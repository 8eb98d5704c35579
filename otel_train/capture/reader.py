"""Empties the recorder's queue into frozen records, from any one thread at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from time import perf_counter

from otel_train.capture.drafts import Draft, Forward, Mark, Scalars
from otel_train.capture.late import value_of
from otel_train.capture.recorder import Recorder
from otel_train.capture.shares import Accountant
from otel_train.capture.timeline import Split, Timeline
from otel_train.records import PAUSE_PHASES, Progress, Record, ScalarRecord, StepRecord

# The first step waits this long, in case a first run.step() has values to add to it.
_FIRST_STEP_GRACE_SECONDS = 1.0
_MAX_CARRIED = 65536


class Reader:
    def __init__(
        self, recorder: Recorder, accountant: Accountant, is_training: Callable[[], bool]
    ) -> None:
        self._recorder = recorder
        self._accountant = accountant
        self._is_training = is_training
        self._timeline = Timeline()
        self._total = Split()
        self._read_until = recorder.started_at
        self._warm_up = True
        # Of the step in progress, from the stretches that were cut off it.
        self._forwards: list[Forward] = []
        self._lag_seconds = 0.0
        self._timed = True
        self._cut_off: Split | None = None

    def records(self, *, patient: bool = False) -> Iterator[Record]:
        queue = self._recorder.queue
        for _ in range(len(queue)):
            item = queue[0]
            if not item.ready:
                return
            is_first = isinstance(item, Draft) and item.number == 1 == self._recorder.steps
            if patient and is_first and perf_counter() - item.ended_at < _FIRST_STEP_GRACE_SECONDS:  # type: ignore[attr-defined]
                return
            queue.popleft()
            if isinstance(item, Scalars):
                values = {name: value_of(value) for name, value in item.values.items()}
                known = {name: value for name, value in values.items() if value is not None}
                yield ScalarRecord(item.kind, item.global_step, known, item.logged_at)
            elif isinstance(item, Draft) and (step := self._fold(item)) is not None:
                yield step

    def _fold(self, draft: Draft) -> StepRecord | None:
        split = self._timeline.split(draft.marks, _times(draft), warm_up=self._warm_up)
        self._total.include(split)
        self._read_until = draft.ended_at
        self._lag_seconds = draft.lag_seconds
        self._timed &= draft.timed
        if len(self._forwards) < _MAX_CARRIED:
            self._forwards += draft.forwards
        if self._cut_off is not None:
            split.include(self._cut_off)
        self._cut_off = split if draft.number is None else None
        if draft.number is None:
            return None
        forwards, self._forwards = self._forwards, []
        timed, self._warm_up, self._timed = self._timed and not self._warm_up, False, True
        return self._accountant.record(draft, forwards, self._recorder.facts, split, timed)

    def progress(self, now: float) -> Progress:
        recorder = self._recorder
        current = recorder.draft  # before the queue, which it may join at any moment
        drafts = [item for item in recorder.queue.copy() if isinstance(item, Draft)]
        if current not in drafts and current.marks[0][0] >= self._read_until:
            drafts.append(current)
        timeline, warm_up = replace(self._timeline), self._warm_up
        (total := Split()).include(self._total)
        open_seconds = self._cut_off.step_seconds if self._cut_off else 0.0
        pausing = not self._is_training()
        steps = 1
        for draft in drafts:
            is_open = draft is current and draft.number is None
            marks = _as_seen_now(draft.marks) if is_open else draft.marks
            times = [*(mark[0] for mark in marks), now if is_open else draft.ended_at]
            split = timeline.split(marks, times, warm_up=warm_up, pausing=pausing and is_open)
            total.include(split)
            open_seconds += split.step_seconds
            if draft.number is not None:
                warm_up, steps = False, steps + 1
        phase = timeline.phase
        if phase in ("other", "data") and pausing and timeline.pause:
            phase = timeline.pause
        if warm_up and phase not in PAUSE_PHASES:
            phase = "startup"
        # The device may be working through several steps that the host is done with.
        open_seconds = max(open_seconds - self._lag_seconds, 0.0) / steps
        saved_at = recorder.last_checkpoint_at
        return Progress(phase, total.seconds, open_seconds, total.busy_seconds, saved_at)


def _times(draft: Draft) -> list[float]:
    on_device = draft.times
    return on_device.times if on_device else [mark[0] for mark in draft.marks] + [draft.ended_at]


def _as_seen_now(marks: list[Mark]) -> list[Mark]:
    """A step's only forward, in eval mode with gradients on, may yet prove to be training."""
    marks = marks.copy()
    forwards = [activity for _, activity, _ in marks if isinstance(activity, Forward)]
    if forwards and forwards[0].grad and forwards[0] is forwards[-1]:
        return [(at, "forward" if isinstance(a, Forward) else a, event) for at, a, event in marks]
    return marks
