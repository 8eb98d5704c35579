"""The state that the training thread's hooks share. A step takes no lock and does no I/O."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from threading import RLock, get_ident
from time import perf_counter
from typing import Any

import torch

from otel_train.capture import private
from otel_train.capture.backlog import Backlog
from otel_train.capture.drafts import WAITING, Activity, Draft, Item, Mark, Scalars
from otel_train.capture.late import Scalar
from otel_train.capture.traced import Mailbox
from otel_train.faults import Faults
from otel_train.records import Facts

MAX_MARKS = 1024
MAX_QUEUE = 1024


class Recorder:
    def __init__(self, facts: Facts, faults: Faults) -> None:
        self.facts = facts
        self._learning = RLock()
        self.faults = faults
        self.started_at = perf_counter()
        self.activity: Activity = "other"
        self.draft = Draft((self.started_at, "other", None))
        self.queue: deque[Item] = deque()
        self.steps = 0
        self.last_checkpoint_at: float | None = None
        self.thread = get_ident()
        # While above 0 the phase stays as it is: inside run.phase, a checkpoint or a backward.
        self.held = 0
        self._waits = 0
        # Whether the backward in progress has reached our model; whether any has in this step;
        # and whether any ever has. Until then every backward is taken to be ours.
        self.reached = self.worked = self.sighted = False
        self.mailbox = Mailbox()
        self.on_mail: dict[str, Callable[..., object]] = {}
        self.on_step_end: list[Callable[[Draft], object]] = []
        # Called when the queue is full, to have the training thread empty it and lose nothing.
        self.on_full: Callable[[], object] = lambda: None
        self.backlog = Backlog(faults)
        # During a graph capture: what is to happen at each replay, and not now.
        self.captured: list[Callable[[], object]] | None = None

    def learn(self, **facts: Any) -> None:
        with self._learning:  # a few times a run, from either thread
            self.facts = replace(self.facts, **facts)

    @property
    def global_step(self) -> int:
        return self.facts.step_offset + self.steps

    def on_training_thread(self) -> bool:
        return get_ident() == self.thread

    def _mark(self, activity: Activity) -> Mark:
        timer = self.backlog.timer
        return (
            perf_counter(),
            activity,
            None if timer is None or self.captured is not None else timer.mark(),
        )

    def switch(self, activity: Activity) -> Activity:
        """Start an activity, and give the one that it interrupts."""
        previous = self.activity
        if self.held:
            return previous
        self.activity = activity
        marks, backlog = self.draft.marks, self.backlog
        marks.append(self._mark(activity) if backlog.timer else (perf_counter(), activity, None))
        # Not within a gap, if it can be helped: the gap's phase depends on what ends it.
        if len(marks) > MAX_MARKS and (previous.__class__ is not str or len(marks) > 2 * MAX_MARKS):
            self._cut()
        if backlog.waiting:
            backlog.poll()
        return previous

    def begin_wait(self) -> None:
        self._waits += 1
        if self._waits == 1:
            self.draft.marks.append(self._mark(WAITING))

    def end_wait(self) -> None:
        self._waits = max(self._waits - 1, 0)
        if not self._waits:
            self.draft.marks.append(self._mark(self.activity))
            if len(self.draft.marks) > 2 * MAX_MARKS:
                self._cut()

    def hold(self, activity: Activity) -> Activity:
        previous = self.switch(activity)
        self.held += 1
        return previous

    def release(self, previous: Activity) -> None:
        self.held = max(self.held - 1, 0)
        self.switch(previous)

    def read_mail(self) -> None:
        """Act on what hooks posted from compiled code."""
        mailbox = self.mailbox
        if mailbox.latest is mailbox.empty and not mailbox.evaluated:
            return
        entries = mailbox.take()
        evaluated, mailbox.evaluated = mailbox.evaluated, False
        trained = any(entry.kind == "enter" for entry in entries)
        # Compiled code has no clock. The time since the last mark is as near as we can get.
        if self.activity == "other" and (evaluated or trained):
            at, _, event = self.draft.marks[-1]
            self.draft.marks[-1] = at, "eval" if evaluated else "forward", event
            self.switch("other")
        for entry in entries:
            if evaluated and entry.kind == "enter":
                self.draft.timed = False
            self.on_mail[entry.kind](*entry.payload)

    def end_step(self) -> Draft:
        draft = self.draft
        for finish in self.on_step_end:
            finish(draft)
        self.steps += 1
        self.worked = False
        draft.number = self.steps
        draft.global_step = self.facts.step_offset + self.steps
        self._hand_over()
        return draft

    def _cut(self) -> None:
        """Hand over the time so far, and keep what is known of the step."""
        step = self.draft
        self.draft = stretch = Draft(step.marks[0])
        stretch.marks, stretch.forwards = step.marks, step.forwards
        self._hand_over()
        step.marks, step.forwards = self.draft.marks, self.draft.forwards
        self.draft = step

    def _hand_over(self) -> None:
        draft = self.draft
        draft.ended_at, _, draft.end_event = mark = self._mark(self.activity)
        self.draft = Draft(mark)
        self.submit(draft)

    def submit_scalars(self, kind: str, values: dict[str, Scalar], step: int | None = None) -> None:
        step = self.global_step if step is None else step
        self.submit(Scalars(kind, step, values))

    def submit(self, item: Item) -> None:
        if self.backlog.has_device:
            self.backlog.hold(item)
        self.queue.append(item)
        if len(self.queue) > MAX_QUEUE:
            self.on_full()

    def stage(self, value: Any) -> Scalar:
        """A number, or a one-element tensor's value, without waiting for any device."""
        if type(value) is not torch.Tensor:
            if type(value) is float or not isinstance(value, torch.Tensor):
                return float(value)
            if any(not placement.is_replicate() for placement in getattr(value, "placements", ())):
                return None  # only a collective could make the whole of it
            value = private.local_part(value)
            if private.unfinished_collective(value):
                return None
        if self.captured is not None:
            return None
        if self.backlog.knows_host and value.is_cpu:
            return float(value.item())
        device = value.device
        if (reader := self.backlog.reader(device)) is not None:
            return reader.stage(value.detach())
        if device.type == "cpu":
            return float(value.item())
        if device.type not in ("meta", "cuda", "xpu"):
            self.faults.unknown(
                "loss",
                f"No loss: {device.type} tensors cannot be read without a sync. "
                "Pass a float to run.record(loss=...).",
            )
        return None
