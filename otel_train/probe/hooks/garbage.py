"""Times Python's garbage collector, whose pauses make stragglers that come and go."""

from __future__ import annotations

import gc
import os
from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any

from otel_train.core.patches import Patch
from otel_train.core.sources import Source
from otel_train.probe.probe import Probe

_LONG_SECONDS = 0.0003
# Collections between two snapshots. A loop that does nothing but allocate makes a few thousand.
_MAX_UNREAD = 32768

Pause = tuple[float, float]


def _callback_for(pauses: deque[Pause]) -> Callable[[str, Any], object]:
    """An entry for gc.callbacks that appends when each collection began and ended.

    It is made of C functions alone. Python code would let signal handlers and other threads run in
    the middle of any allocation, and what a handler raised there would be discarded.
    """
    clock, began = iter(perf_counter, None), deque([perf_counter()], maxlen=1)
    starts = map(began.append, clock)
    stops = map(pauses.append, zip(iter(partial(began.__getitem__, 0), None), clock, strict=True))
    # The collector calls it with "start" or "stop", and with a dict that getattr ignores.
    phases = {"start": property(partial(next, starts)), "stop": property(partial(next, stops))}
    return partial(getattr, type("Phases", (), phases)())


class GarbageClock(Source):
    """Adds up the collections of every thread, each time that a snapshot is taken."""

    def __init__(self, probe: Probe) -> None:
        self._seconds = 0.0
        self._long_pauses = probe.recorder.gc_pauses
        self._unread: deque[Pause] = deque(maxlen=_MAX_UNREAD)
        _callbacks.append(callback := _callback_for(self._unread))
        gc.callbacks.append(callback)
        probe.patcher.on_undo(partial(_remove, callback))
        probe.sources.append(self)

    def values(self) -> dict[str, float]:
        for _ in range(len(self._unread)):
            began, ended = self._unread.popleft()
            self._seconds += ended - began
            if ended - began > _LONG_SECONDS:
                self._long_pauses.append((began, ended))
        return {"gc_seconds": self._seconds}


_callbacks: list[Callable[[str, Any], object]] = []


def _remove(callback: Callable[[str, Any], object]) -> None:
    for callbacks in (gc.callbacks, _callbacks):
        if callback in callbacks:
            callbacks.remove(callback)


def _remove_all() -> None:
    """In a forked child, where nothing would read the pauses."""
    while _callbacks:
        _remove(_callbacks[-1])


os.register_at_fork(after_in_child=_remove_all)

PATCH = Patch(
    "gc",
    "garbage collection time",
    hooks=GarbageClock,
    also="an entry in `gc.callbacks` that runs no Python code",
)
