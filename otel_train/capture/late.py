"""Reads device scalars late: copied into pinned memory, and looked at once an event has passed."""

from __future__ import annotations

from typing import Any

import torch

from otel_train.capture.device import Device, Event

SLOTS = 4096


class Late:
    """A value on its way from the device. It stays None if it never arrives."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: float | None = None


Scalar = float | Late | None


def value_of(scalar: Scalar) -> float | None:
    return scalar.value if isinstance(scalar, Late) else scalar


class Batch:
    """The copies queued between two fences."""

    def __init__(self, reader: LateReader, copies: list[tuple[torch.Tensor, Late]]) -> None:
        self.reader = reader
        self.copies = copies
        self.events: list[Event] = []


class LateReader:
    def __init__(self, device: Device) -> None:
        self.device = device
        # Tensors made in inference mode could not be written to outside it.
        with torch.inference_mode(False):
            self._free_slots = list(device.pinned(SLOTS).unbind())
        self._free_events: list[Event] = []
        self._copies: list[tuple[torch.Tensor, Late]] = []
        self._streams: list[Any] = []
        self.training_stream = device.stream()

    def stage(self, tensor: torch.Tensor) -> Late | None:
        """The copy is in stream order, so the script may overwrite the tensor at once."""
        if not self._free_slots or self.device.capturing():
            return None
        slot, late = self._free_slots.pop(), Late()
        self.device.copy(slot, tensor.reshape(()))
        self._copies.append((slot, late))
        if (stream := self.device.stream()) not in self._streams:
            self._streams.append(stream)
        return late

    def fence(self) -> Batch | None:
        if not self._copies or self.device.capturing():
            return None
        batch = Batch(self, self._copies)
        batch.events = [self.record(stream) for stream in self._streams]
        self._copies, self._streams = [], []
        return batch

    def record(self, stream: Any) -> Event:
        event = self._free_events.pop() if self._free_events else self.device.event()
        event.record(stream)
        return event

    def mark(self) -> Event | None:
        """An event on the stream that training computes on."""
        return None if self.device.capturing() else self.record(self.training_stream)

    def recycle(self, events: list[Event]) -> None:
        self._free_events += events

    def collect(self, batch: Batch) -> bool:
        """Fill in the batch's values, if they have arrived."""
        if self.device.capturing() or not all(event.query() for event in batch.events):
            return False
        for slot, late in batch.copies:
            late.value = slot.item()
            self._free_slots.append(slot)
        self.recycle(batch.events)
        return True
