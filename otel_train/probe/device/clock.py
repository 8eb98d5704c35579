"""Finds out when the device got to each mark that the hooks have put in its queue of work."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict, deque
from time import perf_counter
from typing import Any

import torch

from otel_train.core.events import DeviceMark, Time
from otel_train.core.interruptions import pass_on_interruption, tolerating
from otel_train.core.threads import Doorbell, start_thread
from otel_train.probe.device.backend import DEFAULT_STREAM, Device
from otel_train.probe.device.stream_polls import StreamPolls
from otel_train.probe.device.timing_events import RuntimeEvents, TimingEvents, TorchEvents
from otel_train.probe.device.usual_waits import UsualWaits

# Between two updates, the training thread asks the device only once this many marks are due.
_MANY_MARKS = 2048
_ANSWER_SECONDS = 0.1

# The events that are free to record again. A later run uses those of an earlier one.
_pools: dict[torch.device, list[Any]] = defaultdict(list)


class DeviceClock:
    """The training thread makes marks, and asks about them once in a step.

    On an NVIDIA card a thread of the clock's own asks too, each time the run publishes. So the
    figures follow the device while the host is far ahead of it, or is blocked.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.stream_id = device.current_stream()[0]  # of the stream that training computes on
        # When the device was last asked, or None if only the training thread can ask it.
        self.asked_at: float | None = None
        self.cpu_seconds = 0.0
        self.polls: StreamPolls | None = None
        self._index = device.place.index
        self._free = _pools[device.place]
        self._usual = UsualWaits()
        self._due: deque[DeviceMark] = deque()
        # The last mark that was timed from the one before it.
        self._anchor: DeviceMark | None = None
        self._time = 0.0  # of the last mark that the device is known to have passed
        self._behind_at = 0.0  # when the device was last seen to be short of the marks now due
        self._is_capturing = self._is_in_capture = self._has_stopped = False
        self._lock = threading.RLock()
        self._asked, self._answered = Doorbell(), Doorbell()
        self._events: TimingEvents = TorchEvents(device.place)
        self._runtime: RuntimeEvents | None = None
        if device.is_nvidia:
            with tolerating(AttributeError, RuntimeError):
                self._events = self._runtime = events = RuntimeEvents(device.place.index)
                start_thread("otel-train-device", lambda: self._watch(events))
                self.asked_at = perf_counter()
        self._stream = self._events.current_stream()

    def follow_stream(self) -> None:
        """Put later marks on the calling thread's current stream."""
        if (stream_id := self.device.current_stream()[0]) != self.stream_id:
            self.stream_id, self._stream = stream_id, self._events.current_stream()
            self.pause_polls(self._is_in_capture)

    def pause_polls(self, is_in_capture: bool) -> None:
        """They also pause while training is on a stream that they do not see."""
        self._is_in_capture = is_in_capture
        if self.polls is not None:
            self.polls.pause(is_in_capture or self.stream_id != DEFAULT_STREAM)

    def start_polls(self) -> None:
        """Raises OSError, with the reason, where the device cannot be polled."""
        if self._runtime is None:
            raise OSError("it takes an NVIDIA card, and a torch that shares its CUDA runtime")
        if self.polls is None and not self._has_stopped:
            self.polls = StreamPolls(self._runtime)
            self.pause_polls(self._is_in_capture)

    def mark(self, *, may_be_capturing: bool = True) -> Time:
        """The host's time if the device cannot be marked.

        Where no capture can have begun since the last mark, a call to the device is saved.
        """
        mark, events = DeviceMark(), self._events
        mark.host_time = perf_counter()
        if self._has_stopped:
            return _unanswered(mark)
        try:
            if may_be_capturing:
                self._is_capturing = self.device.capturing()
            if self._is_capturing:
                return mark.host_time
            if len(self._due) > _MANY_MARKS:
                self.poll()
            event = mark.device_event = self._free.pop() if self._free else events.create()
            if events.current_index() != self._index or events.record_here(event, self._stream):
                events.record(event, self._stream)
        except RuntimeError:
            pass_on_interruption()
            self.stop()  # the device has failed, and the script's next call to it will say so
            return _unanswered(mark)
        self._due.append(mark)
        return mark

    def poll(self, seconds: float = 0.0) -> bool:
        """From a thread of the script's: time what the device has passed. True if that is all."""
        try:
            self._is_capturing = not self._has_stopped and self.device.capturing()
            if self._due and not self._is_capturing and self._lock.acquire(timeout=seconds):
                try:
                    if self._events.current_index() == self._index:
                        self._read()
                    else:  # the runtime would make a context on the thread's own device
                        with self.device.selected():
                            self._read()
                finally:
                    self._lock.release()
        except RuntimeError:
            pass_on_interruption()
            self.stop()
        return not self._due

    def refresh(self) -> bool:
        """Like `poll`, from other threads. It waits only briefly for the device's answer."""
        if self.asked_at is not None and self._due:
            self._answered.wait(0)  # an answer that came too late
            self._asked.ring()
            self._answered.wait(_ANSWER_SECONDS)
        return not self._due

    def stop(self) -> None:
        """The marks that are still due get the host's time, and their steps get none."""
        self._has_stopped = True
        self._asked.ring()
        if self.polls is not None:
            self.polls.stop()
        with contextlib.suppress(IndexError):
            while True:
                _unanswered(self._due.popleft())

    def _watch(self, events: RuntimeEvents) -> None:
        try:
            events.prepare_thread()
            while True:
                self._asked.wait()
                if self._has_stopped:
                    return
                with self._lock:
                    self._read()
                self._answered.ring()
                self.cpu_seconds = time.thread_time()
        except (RuntimeError, AttributeError):
            self.asked_at = None
            self._answered.ring()

    def _read(self) -> None:
        """Time the marks that the device has passed, but for waits that may yet be estimated."""
        asked_at, marks, events = perf_counter(), list(self._due), self._events
        first, final, behind_at = 0, len(marks) - 1, asked_at
        while first <= final and not self._has_stopped:
            # Each wait is two marks. Take the waits that follow each other, and the next mark.
            last, anchor = first, self._anchor
            while anchor and last < final and marks[last].wait_end is marks[last + 1]:
                last += 2
            if last > final:
                seconds = None
            elif anchor is None:
                seconds = 0.0 if events.has_passed(marks[last].device_event) else None
            else:
                seconds = events.seconds_between(anchor.device_event, marks[last].device_event)
            if anchor and last > first:
                if seconds is None and self._usual.is_on_time(asked_at - self._time):
                    behind_at = self._behind_at  # it may have passed some of these
                    break
                if not self._time_waits(marks[first:last], anchor, seconds):
                    break
            if seconds is None:
                break
            self._time_mark(marks[last], seconds)
            first = last + 1
        self._behind_at = behind_at
        if self.asked_at is not None:
            self.asked_at = asked_at

    def _time_mark(self, mark: DeviceMark, seconds: float) -> None:
        anchor = self._anchor
        # The device got there after the host had asked it to, and after we saw that it had not.
        at = max(mark.host_time, self._behind_at)
        if anchor is not None and anchor.time is not None:
            measured = anchor.time + seconds
            at = min(max(measured, at), perf_counter())
            mark.correction = at - measured
        mark.time = self._time = at
        self._anchor = mark
        if self._usual.lengths:
            self._usual.learn(seconds)
        if mark.before_light_step is not None:
            self._usual.begin_step(mark.before_light_step)
        with contextlib.suppress(IndexError):  # the clock has been stopped meanwhile
            self._due.popleft()
        if anchor is not None and anchor is not mark:
            self._free.append(anchor.device_event)

    def _time_waits(
        self, marks: list[DeviceMark], anchor: DeviceMark, stretch_seconds: float | None
    ) -> bool:
        """Only a wait's length matters, which takes one call and not two. It is put earlier.

        Gives False if the device has yet to pass some, and then times the first one's beginning.
        """
        usual, read = self._usual, self._events.seconds_between
        estimates = usual.estimate(len(marks) // 2, stretch_seconds)
        for begin, end in zip(marks[::2], marks[1::2], strict=True):
            if estimates is not None:
                seconds = next(estimates)
            elif (length := read(begin.device_event, end.device_event)) is not None:
                usual.lengths.append(seconds := max(length, 0.0))
            else:
                if (to_begin := read(anchor.device_event, begin.device_event)) is not None:
                    self._time_mark(begin, to_begin)
                return False
            begin.time = self._time
            end.time = self._time = self._time + seconds
            try:
                self._due.popleft()
                self._due.popleft()
            except IndexError:  # the clock has been stopped meanwhile
                return False
            self._free += begin.device_event, end.device_event
        return True


def _unanswered(mark: DeviceMark) -> DeviceMark:
    if mark.time is None:
        mark.is_exact, mark.time = False, mark.host_time
    return mark
