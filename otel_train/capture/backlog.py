"""Holds items back until the device has caught up with them. Only the training thread asks it."""

from __future__ import annotations

from collections import deque
from time import perf_counter

import torch

from otel_train.capture import device as devices
from otel_train.capture.drafts import DeviceTimes, Draft, Item
from otel_train.capture.late import Batch, LateReader
from otel_train.faults import Faults

MAX_WAITING = 512


class Backlog:
    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._readers: dict[torch.device, LateReader | None] = {}
        self.waiting: deque[Item] = deque()
        self._abandoned: deque[Batch] = deque()
        # The reader of the device that the model runs on, whose events time the phases.
        self.timer: LateReader | None = None
        self._lag = 0.0
        self.has_device = self.knows_host = False

    def reader(self, device: torch.device) -> LateReader | None:
        """None for the host, and for a device that is first met during a graph capture."""
        if device not in self._readers:
            opened = devices.open_device(device)
            if opened is not None and opened.capturing():
                return None
            self._readers[device] = None if opened is None else LateReader(opened)
            self.has_device |= opened is not None
            self.knows_host |= opened is None and device.type == "cpu"
        return self._readers[device]

    def hold(self, item: Item) -> None:
        """Keep the item unready until its marks, and every value staged so far, have arrived."""
        batches = [b for reader in self._readers.values() if reader and (b := reader.fence())]
        if batches or self.waiting or (item.end_event is not None and item.times is None):
            item.batches += tuple(batches)
            if item.ready:
                item.ready = False
                self.waiting.append(item)
            self.poll()

    def poll(self) -> bool:
        """Collect what has arrived. True if nothing is outstanding."""
        while self._abandoned and self._abandoned[0].reader.collect(self._abandoned[0]):
            self._abandoned.popleft()
        while self.waiting:
            item = self.waiting[0]
            item.batches = tuple(b for b in item.batches if not b.reader.collect(b))
            if not item.batches and (not isinstance(item, Draft) or self._time(item)):
                self.waiting.popleft().ready = True
            elif len(self.waiting) <= MAX_WAITING:
                return False
            else:
                message = "the device is too far behind the host; some step values are dropped."
                self._faults.report("device", "backlog", message)
                self._abandon()
        return True

    def give_up(self) -> None:
        while self.waiting:
            self._abandon()

    def _abandon(self) -> None:
        """The step and its tokens still count. Its values, and its time, are not known."""
        item = self.waiting.popleft()
        self._abandoned += item.batches
        item.timed, item.ready = False, True

    def _time(self, draft: Draft) -> bool:
        """Put the draft's marks on the device's clock, if the device has passed them all."""
        timer, last = self.timer, draft.end_event
        if timer is None or last is None or draft.times is not None:
            return True
        events = [event for _, _, event in draft.marks if event is not None]
        if timer.device.capturing() or not (last.query() and all(e.query() for e in events)):
            return False
        times: list[float] = []
        earlier_at, earlier = draft.marks[0][0], None
        for host_at, _, event in (*draft.marks, (draft.ended_at, "", last)):
            if event is None or earlier is None:  # from before the device was known, or a capture
                elapsed = host_at - earlier_at
            else:
                elapsed = max(earlier.elapsed_time(event) / 1000, 0.0)
            times.append((times[-1] if times else host_at) + elapsed)
            earlier_at, earlier = host_at, event
        timer.recycle(events)
        # The two clocks drift apart, but the device ended the step between the host's end and now.
        self._lag = min(
            max(self._lag + times[-1] - draft.ended_at, 0), perf_counter() - draft.ended_at
        )
        draft.times = DeviceTimes(times, self._lag)
        return True
