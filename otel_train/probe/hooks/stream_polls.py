"""Has the device's stream polled, for the starved time. It is here so as to be turned off."""

from __future__ import annotations

from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.patches import Patch
from otel_train.probe.probe import Probe


def _start_after_first_update(probe: Probe) -> None:
    def start() -> None:
        if (clock := probe.recorder.device_clock) is None:
            return
        try:
            clock.start_polls()
        except OSError as error:
            pass_on_interruption()
            sentence = f"No starved time: the device cannot be polled here, since {error}."
            probe.recorder.faults.unknown("starved", sentence, expected=True)

    probe.clock.after_first_update.add(probe.patcher.guard(start, "device", patch=PATCH))


PATCH = Patch(
    "stream_polls",
    "starved time, or line of a sync",
    hooks=_start_after_first_update,
    also="nothing: a thread asks whether the default stream has work queued",
)
