"""Looks at the script's exceptions as they are raised, for an OOM or a broken device."""

from __future__ import annotations

import sys
import threading

from otel_train.core import stacks
from otel_train.core.failures import Failure, failure_of
from otel_train.core.outcomes import has_broken_device
from otel_train.core.subscribers import Subscribers
from otel_train.probe.compat import stack
from otel_train.probe.ooms import Ooms
from otel_train.probe.patching import Patcher


class Errors:
    """Any thread of the script's may use it. It never keeps an exception from its way."""

    def __init__(self, ooms: Ooms, patcher: Patcher) -> None:
        self.ooms = ooms
        # They hear of a broken device at once. NCCL's watchdog meets the same error within 0.1 s,
        # and aborts while the stack unwinds.
        self.fatal: Subscribers[[Failure]] = Subscribers()
        self.note_raised = patcher.guard(self._note_raised, "device")
        self._has_noted = False

    def _note_raised(self, phase: str) -> None:
        """Look at the exception that is passing through a hook of that phase."""
        self.look_for_broken_device(sys.exc_info()[1])
        self.ooms.look_for_host_oom(phase)

    def look_for_broken_device(self, error: BaseException | None) -> None:
        """Every later call to the device fails in the same way, so only the first is noted."""
        if self._has_noted or not has_broken_device(error):
            return
        is_ours = threading.current_thread().name.startswith("otel-train")
        if not is_ours and (failure := failure_of(error)) is not None:
            self._has_noted = True
            # An exception that is only being made has no traceback yet.
            frames = failure.stack or stacks.stack_of(next(stack.frames()))
            self.fatal.notify(failure._replace(stack=frames))
