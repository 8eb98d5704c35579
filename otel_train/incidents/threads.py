"""Looks at the process's other threads, without a signal and without stopping them.

No frame of another thread may leave this file. Python 3.11 makes a frame's object when it is first
asked for, which can start a garbage collection. If the other thread gets to run during that and
returns from the frame, the process crashes. A collection in sys._current_frames can also deadlock.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from functools import partial
from itertools import chain, compress
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any

from otel_train.core.stacks import Frame, Location, stack_at

_call = methodcaller("__call__")
_caller = attrgetter("f_back")
_location = attrgetter("f_code", "f_lineno")


def _uninterrupted(*calls: Callable[[], object]) -> list[Any]:
    """The results of functions that run no Python code, with no other thread between them.

    One `extend` makes all the calls in C. So no thread of the script's can see or change the
    collector's state while that is off.
    """
    if sys.version_info[:2] != (3, 11):
        return list(map(_call, calls))
    results: list[Any] = []
    enable_again = compress([gc.enable], results)
    try:
        results.extend(map(_call, chain((gc.isenabled, gc.disable), calls, enable_again)))
    except Exception:  # an audit hook has refused
        if results[0]:
            gc.enable()
        raise
    return results[2 : 2 + len(calls)]


def thread_ids() -> list[int]:
    """Of the other threads that are running Python code."""
    ids: list[int] = []
    _uninterrupted(partial(ids.extend, chain.from_iterable(map(_call, [sys._current_frames]))))
    return [ident for ident in ids if ident != threading.get_ident()]


def locations_of(thread: int) -> list[Location]:
    """Innermost first, all from one moment. There are none if the thread has ended."""
    frames: list[FrameType] = []
    locations: list[Location] = []
    # These iterators are lazy. Each frame that is added to the list then brings its caller.
    innermost = map(methodcaller("get", thread), map(_call, [sys._current_frames]))
    _uninterrupted(
        partial(frames.extend, filter(None, chain(innermost, map(_caller, frames)))),
        partial(locations.extend, map(_location, frames)),
        frames.clear,  # or they would keep the script's tensors after it has returned from them
    )
    return locations


def stack_of_thread(thread: int) -> list[Frame]:
    return stack_at(locations_of(thread))


def autograd_threads(training_thread: int) -> list[int]:
    """They are those that run Python code and were not started by Python."""
    ids = thread_ids()
    started = {t.ident for t in threading.enumerate() if type(t).__name__ != "_DummyThread"}
    return [ident for ident in ids if ident not in {*started, training_thread}][:8]


def training_and_autograd_stacks(training_thread: int) -> tuple[list[Frame], list[list[Frame]]]:
    foreign = autograd_threads(training_thread)
    return stack_of_thread(training_thread), [s for s in map(stack_of_thread, foreign) if s]
