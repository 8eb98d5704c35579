"""Reads the allocator's statistics before the script resets them, and when memory runs out."""

from __future__ import annotations

import sys
from typing import Any

import torch

from otel_train.core.outcomes import is_oom
from otel_train.core.patches import Args, Patch, Wrap
from otel_train.probe.probe import Probe

# The bindings behind every public way to reset the statistics.
PEAK_RESETS = (
    "_cuda_resetPeakMemoryStats",
    "_xpu_resetPeakMemoryStats",
    "_accelerator_resetPeakStats",
)
COUNT_RESETS = (
    "_cuda_resetAccumulatedMemoryStats",
    "_xpu_resetAccumulatedMemoryStats",
    "_accelerator_resetAccumulatedStats",
)


def _start(probe: Probe) -> Probe:
    probe.devices.memory.start()
    return probe


def _before_reset(probe: Probe, *_: Any) -> None:
    probe.devices.memory.read(off_peak=True)


def _after_count_reset(probe: Probe, *_: Any) -> None:
    probe.devices.memory.counts_were_reset()


def _after_error(probe: Probe, args: Args, _: Any) -> None:
    probe.errors.look_for_broken_device(args[0])
    if probe.recorder.threads.state.runs_our_kernels:
        return
    in_allocator = isinstance(error := args[0], torch.OutOfMemoryError)
    is_new = in_allocator or (is_oom(error) and not is_oom(sys.exc_info()[1]))
    if is_new and (reading := probe.devices.memory.ran_out(in_allocator=in_allocator)):
        probe.errors.ooms.on_device(error, reading)


PATCH = Patch(
    "allocator",
    "device memory, or count of OOMs and retries",
    (
        *(Wrap("torch._C", name, _before_reset, optional=True) for name in PEAK_RESETS),
        *(
            Wrap("torch._C", name, _before_reset, _after_count_reset, optional=True)
            for name in COUNT_RESETS
        ),
        Wrap("torch", "OutOfMemoryError.__init__", after=_after_error),
        Wrap("torch", "AcceleratorError.__init__", after=_after_error, optional=True),
    ),
    _start,
)
