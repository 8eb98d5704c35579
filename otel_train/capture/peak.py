"""Chooses the peak FLOP/s that MFU is measured against."""

from __future__ import annotations

from typing import Any

import torch

from otel_train.faults import Faults
from otel_train.hardware.peaks import peak_flops
from otel_train.records import Facts


def _allows_tf32(convolutional: bool) -> bool:
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    # Once the script has used fp32_precision, reading allow_tf32 may raise.
    for backend in (
        getattr(cudnn, "conv", None) if convolutional else matmul,
        cudnn,
        torch.backends,
    ):
        if (precision := getattr(backend, "fp32_precision", None)) is None:
            return bool((cudnn if convolutional else matmul).allow_tf32)
        if precision != "none":
            return bool(precision == "tf32")
    return False


class PeakFinder:
    def __init__(self, given: float | None, faults: Faults) -> None:
        self._given = given
        self._faults = faults
        self._peaks: dict[tuple[str, str], float | None] = {}
        # A model that is spread over several devices in one process has no single peak.
        self.device_count = 1

    def find(
        self, facts: Facts, dtype: Any, convolutional: bool, *, needed: bool
    ) -> dict[str, Any]:
        device = facts.device or "an unknown device"
        name = None if dtype is None else str(dtype).removeprefix("torch.")
        if name == "float32" and device != "cpu" and _allows_tf32(convolutional):
            name = "tf32"
        if self._given is not None:
            return {"dtype": name, "peak_flops": self._given, "peak_source": "argument"}
        key = device, name or "an unknown dtype"
        if key not in self._peaks:
            self._peaks[key] = peak_flops(*key)
        if self._peaks[key] is not None and self.device_count == 1:
            return {"dtype": name, "peak_flops": self._peaks[key], "peak_source": "table"}
        if needed:
            subject = device if self.device_count == 1 else f"{self.device_count} devices together"
            sentence = f"No MFU: the peak of {subject} in {key[1]} is not known. Pass peak_flops=."
            self._faults.unknown("peak", sentence)
        return {"dtype": name}
