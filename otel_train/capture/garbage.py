"""Times Python's garbage collector, whose pauses make stragglers that come and go."""

from __future__ import annotations

import gc
from time import perf_counter
from typing import Any

from otel_train.capture import private
from otel_train.capture.patches import Patches


class GarbageClock:
    def __init__(self, patches: Patches) -> None:
        self.seconds = 0.0
        self._started_at: float | None = None
        private.skip_frames(GarbageClock._on_collection, callees=True)
        gc.callbacks.append(self._on_collection)
        patches.on_undo(lambda: gc.callbacks.remove(self._on_collection))

    def _on_collection(self, phase: str, _: Any) -> None:
        if phase == "start":
            self._started_at = perf_counter()
        elif self._started_at is not None:
            self.seconds += perf_counter() - self._started_at
