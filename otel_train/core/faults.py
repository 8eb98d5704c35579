"""The guard that keeps our own failures out of training, and the list of what is unknown."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from otel_train.core import messages
from otel_train.core.interruptions import pass_on_interruption

SOURCES = ("capture", "flops", "device", "values", "export")
FAILURES_BEFORE_OFF = 5
_ADVICE = "Some numbers may be absent; `otel-train doctor` checks the set-up."

T = TypeVar("T")


class Faults:
    """Guards a run's code, counts its failures, and keeps why each unknown figure is unknown."""

    def __init__(self) -> None:
        self.counts = dict.fromkeys(SOURCES, 0)
        # Topic -> a sentence on why it is unknown and how to supply it.
        self.unknowns: dict[str, str] = {}
        # Those of the topics that are unknown in many a healthy run, and so are no warning.
        self.expected: set[str] = set()
        # False in a forked child and after close: every guarded function then does nothing.
        self.active = True
        self._said: set[str] = set()

    def guard(
        self, source: str, function: Callable[..., T], on_off: Callable[[], object] | None = None
    ) -> Callable[..., T | None]:
        """Wrap `function` so that no error of ours escapes, and turn it off if it keeps failing."""
        failures = 0.0
        name = getattr(function, "__qualname__", source)

        def guarded(*args: Any) -> T | None:
            nonlocal failures
            if failures > FAILURES_BEFORE_OFF - 1 or not self.active:
                return None
            try:
                result = function(*args)
            except Exception as error:
                pass_on_interruption()
                failures += 1
                self.failed(source, name, error)
                if failures > FAILURES_BEFORE_OFF - 1 and on_off is not None:
                    on_off()
                return None
            if failures:  # a rare failure is forgiven, a hundred successes later
                failures = max(failures - 0.01, 0)
            return result

        return guarded

    @contextmanager
    def shield(self, source: str, action: str) -> Iterator[None]:
        """Count and swallow a failure of the block, which is tried again the next time."""
        try:
            yield
        except Exception as error:
            pass_on_interruption()
            self.failed(source, action, error)

    def report(self, source: str, topic: str, message: str) -> None:
        """Count a failure, and log the first one on each topic."""
        self.counts[source] += 1
        self.warn_once(topic, message)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            messages.warn(message)

    def unknown(self, topic: str, sentence: str, *, expected: bool = False) -> None:
        if expected and topic not in self.unknowns:
            self.expected.add(topic)
        self.unknowns.setdefault(topic, sentence)

    def failed(self, source: str, action: str, error: Exception) -> None:
        cause = messages.describe(error)
        self.report(source, action, f"{action} failed ({cause}). Training goes on. {_ADVICE}")
