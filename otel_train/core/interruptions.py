"""Tells the script's own exceptions from our failures, when they surface in our code.

A signal handler runs between any two instructions of the main thread, and another thread can have
an exception raised in the same way. Timeouts, preemption and a DataLoader's dead worker all arrive
like that. So where code on the script's threads swallows Exception, RuntimeError or OSError, it
calls `pass_on_interruption` first, or uses `tolerating` in place of contextlib.suppress.
"""

from __future__ import annotations

import dis
import functools
import inspect
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from types import CodeType, FrameType

from otel_train.core import stacks
from otel_train.core.outcomes import causes

_RAISE = bytes([dis.opmap["RAISE_VARARGS"]])


def pass_on_interruption() -> None:
    """In an `except` block, raise the exception again if it is the script's and not a failure."""
    error = sys.exc_info()[1]
    passed = set(_frames_of(error))
    # A library that we called may have wrapped it in an error of its own.
    for cause in causes(error):
        frames = _frames_of(cause)
        if not frames or passed.isdisjoint(_with_callers(frames[0])):
            return  # the script was handling this one before it called us
        if _came_from_handler(frames) or _came_from_another_thread(cause):
            raise cause


@contextmanager
def tolerating(*kinds: type[Exception]) -> Iterator[None]:
    """Like contextlib.suppress, but the script's own exceptions pass through."""
    try:
        yield
    except kinds:
        pass_on_interruption()


def _frames_of(error: BaseException | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]


def _with_callers(frame: FrameType) -> Iterator[FrameType]:
    return (caller for caller, _ in traceback.walk_stack(frame))


def _came_from_handler(frames: list[FrameType]) -> bool:
    """A handler may have replaced itself, or deleted its arguments, so either sign is enough."""
    for index, frame in enumerate(frames):
        owner = stacks.origin(frame.f_code.co_filename)[1]
        if owner == stacks.OURS:
            continue
        if _was_given_one_of(frames[:index], frame):
            return True
        if owner != stacks.PYTHON and frame.f_code in _handler_codes():
            return True
    return False


def _was_given_one_of(callers: list[FrameType], frame: FrameType) -> bool:
    """Python gives a handler, or a debugger's hook, the frame that it has interrupted."""
    code, variables = frame.f_code, frame.f_locals
    values = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & inspect.CO_VARARGS:
        rest = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        values += rest if type(rest) is tuple else ()
    given = ["frame" if any(v is caller for caller in callers) else type(v) for v in values]
    return any(pair in ((int, "frame"), ("frame", str)) for pair in pairwise(given))


def _handler_codes() -> Iterator[CodeType | None]:
    for handler in filter(callable, map(signal.getsignal, signal.valid_signals())):
        function: object = handler
        while isinstance(function, functools.partial):
            function = function.func
        if not inspect.isroutine(function):
            function = type(function).__call__
        yield getattr(function, "__code__", None)


def _came_from_another_thread(error: BaseException) -> bool:
    """PyThreadState_SetAsyncExc is given a bare class, and strikes where nothing raises."""
    # C code raises some of Python's own classes bare too.
    is_builtin = type(error).__module__ == "builtins" and not isinstance(error, TimeoutError)
    if error.args or is_builtin or (trace := error.__traceback__) is None:
        return False
    while trace.tb_next is not None:
        trace = trace.tb_next
    instruction = trace.tb_frame.f_code.co_code[trace.tb_lasti : trace.tb_lasti + 1]
    return instruction not in (_RAISE, b"")
