"""Finds out when the device got to each mark that the hooks have put in its queue of work."""

from __future__ import annotations

import contextlib
import threading
import time
from bisect import bisect_left
from collections import defaultdict, deque
from time import perf_counter
from typing import Any

import torch

from otel_train.core.events import DeviceMark, Time
from otel_train.core.interruptions import pass_on_interruption, tolerating
from otel_train.core.threads import Doorbell, start_thread
from otel_train.probe.device.backend import Device
from otel_train.probe.device.timing_events import RuntimeEvents, TimingEvents, TorchEvents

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
        self.stream_id = device.stream_id()  # of the stream that training computes on
        # When the device was last asked, or None if only the training thread can ask it.
        self.asked_at: float | None = None
        self.cpu_seconds = 0.0
        self._free = _pools[device.place]
        self._due: deque[DeviceMark] = deque()
        # The last mark that was timed from the one before it.
        self._anchor: DeviceMark | None = None
        self._time = 0.0  # of the last mark that the device is known to have passed
        self._behind_at = 0.0  # when the device was last seen to be short of the marks now due
        self._is_capturing = self._has_stopped = False
        self._lock = threading.RLock()
        self._asked, self._answered = Doorbell(), Doorbell()
        self._events: TimingEvents = TorchEvents(device.place)
        if device.is_nvidia:
            with tolerating(AttributeError, RuntimeError):
                self._events = events = RuntimeEvents(device.place.index)
                start_thread("otel-train-device", lambda: self._watch(events))
                self.asked_at = perf_counter()
        self._stream = self._events.current_stream()

    def follow_stream(self) -> None:
        """Put later marks on the calling thread's current stream."""
        if (stream_id := self.device.stream_id()) != self.stream_id:
            self.stream_id, self._stream = stream_id, self._events.current_stream()

    def mark(self) -> Time:
        """The host's time if the device cannot be marked."""
        self._ask_about_capture()
        return self.mark_within()

    def _ask_about_capture(self) -> None:
        try:
            self._is_capturing = not self._has_stopped and self.device.capturing()
        except RuntimeError:
            pass_on_interruption()
            self.stop()  # the device has failed, and the script's next call to it will say so

    def mark_within(self) -> Time:
        """Saves a call to the device, where no capture can have begun since it was last asked."""
        if self._has_stopped:
            return _unanswered(DeviceMark(perf_counter()))
        try:
            if self._is_capturing:
                return perf_counter()
            if len(self._due) > _MANY_MARKS:
                self.poll()
            mark = DeviceMark(
                perf_counter(), self._free.pop() if self._free else self._events.create()
            )
            self._events.record(mark.device_event, self._stream)
        except RuntimeError:
            pass_on_interruption()
            self.stop()
            return _unanswered(DeviceMark(perf_counter()))
        self._due.append(mark)
        return mark

    def poll(self, seconds: float = 0.0) -> bool:
        """From a thread of the script's: time what the device has passed. True if that is all."""
        self._ask_about_capture()
        if self._due and not self._is_capturing and self._lock.acquire(timeout=seconds):
            try:
                # The runtime would make a context on whichever device is the thread's own.
                with self.device.selected():
                    self._read()
            except RuntimeError:
                pass_on_interruption()
                self.stop()
            finally:
                self._lock.release()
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
        asked_at, marks, has_passed = perf_counter(), list(self._due), self._events.has_passed
        if marks and not has_passed(marks[-1].device_event):
            due = bisect_left(marks[:-1], True, key=lambda m: not has_passed(m.device_event))
            marks = marks[:due]
        index = 0
        while index < len(marks) and not self._has_stopped:
            mark = marks[index]
            is_pair = self._anchor is not None and mark.wait_end in marks[index + 1 : index + 2]
            passed = marks[index : index + 2] if is_pair else [mark]
            if not (self._time_wait(*passed) if is_pair else self._time_mark(mark)):
                break  # it is on a stream that training has since left
            with contextlib.suppress(IndexError):  # the clock has been stopped meanwhile
                for _ in passed:
                    self._due.popleft()
            index += len(passed)
        self._behind_at = asked_at
        if self.asked_at is not None:
            self.asked_at = asked_at

    def _time_mark(self, mark: DeviceMark) -> bool:
        anchor = self._anchor
        # The device got there after the host had asked it to, and after we saw that it had not.
        earliest = max(mark.host_time, self._behind_at)
        if anchor is None or anchor.time is None:
            at = earliest
        else:
            seconds = self._events.seconds_between(anchor.device_event, mark.device_event)
            if seconds is None:
                return False
            measured = anchor.time + seconds
            at = min(max(measured, earliest), perf_counter())
            mark.correction = at - measured
        mark.time = self._time = at
        self._anchor = mark
        if anchor is not None and anchor is not mark:
            self._free.append(anchor.device_event)
        return True

    def _time_wait(self, begin: DeviceMark, end: DeviceMark) -> bool:
        """Only the wait's length matters, which takes one call and not two. It is put earlier."""
        if (seconds := self._events.seconds_between(begin.device_event, end.device_event)) is None:
            return False
        begin.time = self._time
        end.time = self._time = self._time + max(seconds, 0.0)
        self._free += begin.device_event, end.device_event
        return True


def _unanswered(mark: DeviceMark) -> DeviceMark:
    if mark.time is None:
        mark.is_exact, mark.time = False, mark.host_time
    return mark
