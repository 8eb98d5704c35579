"""Reads device scalars late: each is copied into pinned memory, and looked at once it is there.

A slot is filled with a pattern that no kernel makes. When the pattern has gone, the value has
arrived. So reading takes no call to the device, and works from any thread and after a CUDA error.
"""

from __future__ import annotations

import ctypes
import struct
import threading

import torch
from torch import Tensor

from otel_train.core.events import Late
from otel_train.probe.device.backend import is_capturing, is_device_error, keep_for_good

SLOTS = 4096
# As a float of 16 or 32 bits it is a NaN with a payload of its own, and otherwise an unlikely
# negative number. Narrower types, in which it would be an ordinary value, are converted.
_UNSET = 0xFFA5_FFA5_FFA5_FFA5
_FORMATS = {
    torch.float64: "<d",
    torch.float32: "<f",
    torch.float16: "<e",
    torch.bfloat16: "<f",
    torch.int64: "<q",
    torch.int32: "<i",
}


class _Copy(Late):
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
    """The process's pinned memory for one type of device."""

    def __init__(self, device: torch.device) -> None:
        # Pinning makes a context on the current device, which need not be the tensor's. And a
        # tensor made in inference mode could not be written to outside it.
        with getattr(torch, device.type).device(device), torch.inference_mode(False):
            memory = torch.empty(SLOTS, dtype=torch.int64, device="cpu", pin_memory=True)
            self._views = {t: memory.view(t)[:: 8 // t.itemsize] for t in _FORMATS}
        self._words = (ctypes.c_uint64 * SLOTS).from_address(keep_for_good(memory).data_ptr())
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
