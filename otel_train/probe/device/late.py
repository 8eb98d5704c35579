"""Reads device values late: each is copied into pinned memory, and looked at once it is there.

A slot is filled with a pattern that no kernel makes. When the pattern has gone, the value has
arrived. So reading takes no call to the device, and works from any thread and after a CUDA error.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from array import array
from collections import defaultdict

import torch
from torch import Tensor

from otel_train.core.events import Late
from otel_train.probe.device.backend import is_capturing, is_device_error, keep_for_good

SLOTS = 4096
# As a float of 16 or 32 bits it is a NaN with a payload of its own, and otherwise an unlikely
# negative number. Narrower types, in which it would be an ordinary value, are converted.
_UNSET = 0xFFA5_FFA5_FFA5_FFA5
_UNSET_FLOAT = 0xFFA5_FFA5
# The host runs only so far ahead, so more than this in flight means that the device has stopped.
_MAX_UNREAD_VECTORS = 256
_FORMATS = {
    torch.float64: "<d",
    torch.float32: "<f",
    torch.float16: "<e",
    torch.bfloat16: "<f",
    torch.int64: "<q",
    torch.int32: "<i",
}


def _pinned(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Pinning makes a context on the current device, which need not be the tensor's. And a tensor
    # made in inference mode could not be written to outside it.
    with getattr(torch, device.type).device(device), torch.inference_mode(False):
        memory = torch.empty(length, dtype=dtype, device="cpu", pin_memory=True)
    keep_for_good(memory)
    return memory


class _Copy(Late):
    """A scalar on its way into a slot. Any thread may read it."""

    __slots__ = ("_dtype", "_index", "_slots", "_value")

    def __init__(self, slots: _Slots, index: int, dtype: torch.dtype) -> None:
        self._slots, self._index, self._dtype = slots, index, dtype
        self._value: float | None = None

    def read(self) -> float | None:
        if self._value is None:
            with self._slots.lock:
                if self._value is None and (word := self._slots.take(self._index)) is not None:
                    # A bfloat16 is the upper half of a float32.
                    word = (word & 0xFFFF) << 16 if self._dtype is torch.bfloat16 else word
                    data = word.to_bytes(8, "little")
                    self._value = float(struct.unpack_from(_FORMATS[self._dtype], data)[0])
        return self._value


class _Slots:
    """The process's pinned memory for one type of device. Any thread may use it."""

    def __init__(self, device: torch.device) -> None:
        memory = _pinned(SLOTS, torch.int64, device)
        with torch.inference_mode(False):
            self._views = {t: memory.view(t)[:: 8 // t.itemsize] for t in _FORMATS}
        self._words = (ctypes.c_uint64 * SLOTS).from_address(memory.data_ptr())
        self._words[:] = [_UNSET] * SLOTS
        self._free = list(range(SLOTS))
        self._unread: dict[int, _Copy] = {}
        self.lock = threading.RLock()

    def copy(self, value: Tensor) -> _Copy | None:
        if len(self._free) < SLOTS // 2 and len(self._free) % 256 == 0:
            for unread in list(self._unread.values()):  # nobody asks for a dropped step's values
                unread.read()
        if not self._free:
            return None
        value = value.detach().reshape(())
        value = value if value.dtype in _FORMATS else value.float()
        index = self._free.pop()
        # In its own dtype, since a copy that converts would launch a kernel.
        self._views[value.dtype][index].copy_(value, non_blocking=True)
        copy = self._unread[index] = _Copy(self, index, value.dtype)
        return copy

    def take(self, index: int) -> int | None:
        """The slot's bits, if they have arrived. It is then free again."""
        if (word := self._words[index]) == _UNSET or self._unread.pop(index, None) is None:
            return None
        self._words[index] = _UNSET
        self._free.append(index)
        return int(word)


_slots: dict[str, _Slots] = {}


def pin_slots(device: torch.device) -> None:
    """Pinning takes locks across the whole driver, so it is best done before the first step."""
    if device.type not in _slots:
        _slots[device.type] = _Slots(device)


def stage(value: Tensor, *, may_pin: bool) -> Late | None:
    """The copy is in stream order, so the script may overwrite the tensor at once."""
    device = value.device
    try:
        if is_capturing(device.type):
            return None
        if device.type not in _slots:
            if not may_pin:
                return None
            pin_slots(device)
        return _slots[device.type].copy(value)
    except RuntimeError as error:
        if is_device_error(error):
            return None  # the script's next call to the device will raise it too
        raise


class LateVector:
    """A vector of float32 on its way from the device. The training thread makes it."""

    def __init__(self, vector: Tensor) -> None:
        self._values: list[float] | None = None
        self._buffer: Tensor | None = None
        self._key = vector.device.type, vector.numel()
        if vector.is_cpu:
            self._values = vector.tolist()
            return
        with _vectors_lock:
            if not _free_buffers[self._key]:
                for unread in list(_unread_vectors):  # nobody asks for one that was replaced
                    unread.read()
            if len(_unread_vectors) >= _MAX_UNREAD_VECTORS:
                return
            buffer = _free_buffers[self._key].pop() if _free_buffers[self._key] else None
        if buffer is None:
            buffer = _pinned(vector.numel(), torch.float32, vector.device)
        self._words = (ctypes.c_uint32 * vector.numel()).from_address(buffer.data_ptr())
        self._words[:] = [_UNSET_FLOAT] * vector.numel()
        buffer.copy_(vector, non_blocking=True)
        self._buffer = buffer
        _unread_vectors.append(self)

    def read(self) -> list[float] | None:
        """None until it has arrived. Any thread may ask."""
        with _vectors_lock:
            if (buffer := self._buffer) is not None and _UNSET_FLOAT not in self._words:
                self._values, self._buffer = array("f", bytes(self._words)).tolist(), None
                _unread_vectors.remove(self)
                _free_buffers[self._key].append(buffer)
        return self._values


_vectors_lock = threading.RLock()
_free_buffers: dict[tuple[str, int], list[Tensor]] = defaultdict(list)
_unread_vectors: list[LateVector] = []
