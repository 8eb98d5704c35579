"""Starts our threads in the script's process, so that none of them takes a signal of the script's.

The kernel gives a signal to any thread that does not block it. One that the script has blocked, in
order to wait for it or to put it off, would otherwise reach a thread of ours and end the process.
"""

from __future__ import annotations

import queue
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")

# These come from the thread's own faults, and must still reach a crash reporter.
_FAULTS = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV}
_BLOCKED = signal.valid_signals() - _FAULTS


@contextmanager
def signals_blocked() -> Iterator[None]:
    """A thread or a process that is started in the block keeps them blocked."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def start_thread(name: str, function: Callable[[], object]) -> threading.Thread:
    """Run `function` on a new daemon thread that takes no signals."""
    thread = threading.Thread(target=function, name=name, daemon=True)
    with signals_blocked():
        thread.start()
    return thread


class Doorbell:
    """Wakes a thread of ours. Unlike threading.Event, an interrupt cannot leave a lock held."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    @property
    def is_unanswered(self) -> bool:
        return not self._rings.empty()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, seconds: float | None = None) -> None:
        """Return once it has been rung, or after that long."""
        try:
            self._rings.get(timeout=None if seconds is None else max(seconds, 0.0))
        except queue.Empty:
            return


class Errands(Generic[T]):
    """Runs calls that may never return on a thread that can be lost, one at a time."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: threading.Thread | None = None

    def run(self, function: Callable[[], T | None], seconds: float) -> T | None:
        """Gives None if the call takes longer than that, or if an earlier one is still out."""
        if self._thread is not None and self._thread.is_alive():
            return None
        answers: list[T | None] = []
        self._thread = start_thread(self._name, lambda: answers.append(function()))
        self._thread.join(seconds)
        return answers[0] if answers else None
