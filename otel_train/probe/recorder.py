"""A run's queue of events, and the little that hooks must know in order to append to it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from torch import Tensor, get_num_threads

from otel_train.core import events
from otel_train.core.events import Activity, Event, Late, Scalar, Time
from otel_train.core.facts import FactSheet
from otel_train.core.faults import Faults
from otel_train.core.subscribers import Subscribers
from otel_train.probe.compat import private, stack
from otel_train.probe.compiled import CompiledEventQueue
from otel_train.probe.device import late
from otel_train.probe.device.backend import DEVICE_TYPES, is_capturing
from otel_train.probe.device.clock import DeviceClock

# Events that wait long outlive the young collections of garbage, and so bring full ones about.
LONG_QUEUE = 1024


class ThreadState:
    """What one thread is in the middle of. An update of the model resets it."""

    def __init__(self) -> None:
        self.ident, self.native_id = threading.get_ident(), threading.get_native_id()
        # Its events tell where the time goes. That holds for the thread that called `instrument`,
        # until a backward or an update of the model is seen on others.
        self.trains = self.has_trained = False
        # A forward has ended since the last backward.
        self.awaits_backward = False
        # The optimizer of ours whose step it is in.
        self.optimizer: int | None = None
        # Its forwards are no batches: a pipeline is learning shapes, or FLOPs are being counted.
        self.muted = False
        # It is launching kernels of ours, whose OOM does not reach the script.
        self.runs_our_kernels = False
        self.light: str | None = None  # where in a light step it is, or None in a detailed one
        self.call: Any = None  # of the model or a part of it
        self.round: Any = None  # the forward that the parts called so far make up
        self.newest: Any = None  # the first forward since the last backward
        self.unhooked: Any = None  # a forward that each backward must be followed to
        self.followed: tuple[int, int] | None = None  # the nodes of the last such that one reached
        self.presumed: tuple[Any, ...] = ()  # forwards that the next backward is taken to reach


class _Threads(threading.local):
    """Gives each thread a state of its own."""

    def __init__(self) -> None:
        self.state = ThreadState()


class Captured(Late):
    """A tensor that each replay of a CUDA graph writes anew."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Recorder:
    """Appends events and stages values. Any thread may use it, and none takes a lock."""

    def __init__(self, facts: FactSheet, faults: Faults) -> None:
        self.facts = facts
        self.faults = faults
        self.queue: deque[Event] = deque()
        # Hooks call these three. A graph's capture diverts the first, and a device the others.
        self.append: Callable[[Event], None] = self.queue.append
        self.now: Callable[[], Time | None] = perf_counter
        # For the end or the inside of something, whose beginning has asked about a capture.
        self.now_within: Callable[[], Time | None] = perf_counter
        self.device_clock: DeviceClock | None = None
        self.captured: list[Event] | None = None
        self.threads = _Threads()
        self._first_thread = self.threads.state
        self._first_thread.trains = True
        self._has_trainer = False
        self.training_thread = threading.get_ident()
        # When each of the latest garbage collections began and ended, but for the briefest.
        self.gc_pauses: deque[tuple[float, float]] = deque(maxlen=2048)
        self.compiled = CompiledEventQueue()
        self.long_queue: Subscribers[[]] = Subscribers()
        self.leaving_light_step: Subscribers[[ThreadState]] = Subscribers()

    def emit(self, kind: str, value: Any = None) -> None:
        """Append an event that tells where the time goes."""
        self.append((kind, self.now(), value))

    def note(self, kind: str, value: Any = None) -> None:
        """Append an event that needs no time."""
        self.append((kind, None, value))

    def begin(self, activity: Activity, *, hold: bool = False) -> bool:
        """False on a thread that holds nobody up, such as one that prefetches."""
        if trains := self.flush_pending().trains:
            self.emit(events.HOLD if hold else events.ENTER, activity)
        return trains

    def flush_pending(self) -> ThreadState:
        """A hook calls this first, to append what has happened unseen since the last one."""
        state = self.threads.state
        if self.compiled.has_news and (state.trains or not self._has_trainer):
            self._take_posts(state)
        if state.optimizer is not None and not stack.in_optimizer_step():
            state.optimizer = None
            self.emit(events.OPTIMIZER_END)  # it raised, and so called no hook
        if len(self.queue) > LONG_QUEUE:
            self.long_queue.notify()
        return state

    def detailed_state(self) -> ThreadState:
        """This thread's state, with the call or forward that a light step has kept to itself.

        The rest of the step is then detailed.
        """
        state = self.threads.state
        if state.light is not None:
            self.leaving_light_step.notify(state)
        return state

    def _take_posts(self, state: ThreadState) -> None:
        self.detailed_state()
        posts, phases = self.compiled.take()
        if phases and state.trains:
            self.emit(events.COMPILED, phases)
        for handler, payload in posts:
            handler(*payload)

    def adopt(self, state: ThreadState) -> None:
        """The model is being trained on that thread. Autograd's own may be the one to say so."""
        self._first_thread.trains = self._first_thread.has_trained
        state.trains = state.has_trained = self._has_trainer = True
        self.training_thread = state.ident
        self.facts.learn(training_thread_id=state.native_id, compute_threads=get_num_threads())

    def use_device_clock(self, clock: DeviceClock | None) -> None:
        if self.device_clock is not None and self.device_clock is not clock:
            self.device_clock.stop()
        self.device_clock = clock
        self.now = perf_counter if clock is None else clock.mark
        self.now_within = partial(clock.mark, may_be_capturing=False) if clock else perf_counter

    def begin_capture(self) -> None:
        """What happens from here on happens only when the graph is replayed."""
        self.detailed_state()
        self._pause_polls(True)
        self.captured = []
        self.append = self.captured.append
        self.now = self.now_within = lambda: None

    def end_capture(self) -> list[Event]:
        captured, self.captured, self.append = self.captured, None, self.queue.append
        self.use_device_clock(self.device_clock)
        self._pause_polls(False)
        return captured or []

    def _pause_polls(self, is_paused: bool) -> None:
        if self.device_clock is not None:
            self.device_clock.pause_polls(is_paused)

    def stage(self, value: Any) -> Scalar:
        """A number, or a one-element tensor's value, without waiting for any device."""
        if type(value) is not Tensor:
            if type(value) is float or not isinstance(value, Tensor):
                return float(value)
            if any(not placement.is_replicate() for placement in getattr(value, "placements", ())):
                return None  # only a collective could make the whole of it
            value = private.local_part(value)
            if private.unfinished_collective(value):
                return None
        if value.is_cpu:
            return float(value.item())
        kind = value.device.type
        if kind in DEVICE_TYPES:
            if self.captured is not None and is_capturing(kind):
                return Captured(value.detach())
            if not self.facts.current.has_late_values:
                self.facts.learn(has_late_values=True)
            return late.stage(value, may_pin=self.captured is None)
        if kind != "meta":
            self.faults.unknown(
                "loss",
                f"No loss: {kind} tensors cannot be read without a sync. "
                "Pass a float to run.record(loss=...).",
            )
        return None
