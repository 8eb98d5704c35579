"""Notes a device's error that no process can recover from, as soon as Python hears of it."""

from __future__ import annotations

import threading
from collections.abc import Callable

from otel_train.core import stacks
from otel_train.core.failures import Failure, failure_of
from otel_train.core.outcomes import has_broken_device
from otel_train.probe.compat import stack


class DeviceErrors:
    """NCCL's watchdog meets the same error within 0.1 s, and aborts while the stack unwinds.

    Any thread of the script's may use it.
    """

    def __init__(self) -> None:
        self.on_fatal: Callable[[Failure], object] = lambda _: None
        self._has_noted = False

    def look_at(self, error: BaseException | None) -> None:
        """Every later call to the device fails in the same way, so only the first is noted."""
        if self._has_noted or not has_broken_device(error):
            return
        is_ours = threading.current_thread().name.startswith("otel-train")
        if not is_ours and (failure := failure_of(error)) is not None:
            self._has_noted = True
            # An exception that is only being made has no traceback yet.
            frames = failure.stack or stacks.stack_of(next(stack.frames()))
            self.on_fatal(failure._replace(stack=frames))
