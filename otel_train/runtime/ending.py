"""Tells how the process is ending, without changing how it ends."""

from __future__ import annotations

import dis
import functools
import operator
import os
import sys
import threading
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType, ModuleType, TracebackType
from typing import Any

from otel_train.core.failures import Failure, failure_of
from otel_train.core.outcomes import causes, state_after
from otel_train.core.users import Undo, Users

# pickle checks that a function is the one that its module holds. A script may have imported
# sys.exit by name, so for as long as that is wrapped, this is the module that holds it.
# If a library has replaced it already, nothing is done for the replacement.
exit = sys.exit if isinstance(sys.exit, BuiltinFunctionType) else lambda: None


def _intercept() -> Undo:
    exit_, os_exit, excepthook = sys.exit, os._exit, sys.excepthook

    @functools.wraps(exit_)
    def exit_wrapper(code: Any = None, /) -> None:
        try:
            exit_(code)
        except SystemExit as error:
            _tell(error)
            raise

    @functools.wraps(excepthook)
    def excepthook_wrapper(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        # At a prompt life goes on, as it does in a script that calls the hook to print an error.
        if not hasattr(sys, "ps1") and getattr(sys, "last_value", None) is error:
            _tell(error)
        excepthook(kind, error, trace)

    @functools.wraps(os_exit)
    def os_exit_wrapper(status: int) -> None:
        status = operator.index(status)
        try:
            raise SystemExit(status & 0xFF)  # for its stack, and the error that is being handled
        except SystemExit as error:
            for listener in exit_listeners.all:
                listener.before_os_exit(error)
        finally:
            os_exit(status)

    os_exit_wrapper.__module__ = os.__name__
    wrappers = [
        (sys, "exit", exit_wrapper, exit_),
        (sys, "excepthook", excepthook_wrapper, excepthook),
        (os, "_exit", os_exit_wrapper, os_exit),
    ]
    wrappers += [(module, "_exit", os_exit_wrapper, os_exit) for module in _importers_of(os_exit)]
    for module, name, wrapper, _ in wrappers:
        setattr(module, name, wrapper)
    home, exit.__module__ = exit.__module__, __name__

    def undo() -> None:
        exit.__module__ = home
        for module, name, wrapper, original in wrappers:
            if getattr(module, name, None) is wrapper:
                setattr(module, name, original)

    return undo


def _importers_of(os_exit: object) -> list[ModuleType]:
    """The modules that have run `from os import _exit`. A lazy module is left unloaded."""
    modules = [module for module in sys.modules.copy().values() if type(module) is ModuleType]
    return [
        module
        for module in modules
        if vars(module).get("_exit") is os_exit and module.__name__ not in ("os", os.name)
    ]


def _tell(error: BaseException) -> None:
    if threading.current_thread() is threading.main_thread():
        for listener in exit_listeners.all:
            listener.note(error)


class ExitListener:
    """Hears how the process ends. This base class only keeps the wrappers in place."""

    def note(self, error: BaseException) -> None:
        """The main thread has called sys.exit, or has not caught this exception."""

    def before_os_exit(self, error: SystemExit) -> None:
        """Any thread has called os._exit, and no exit handler will run."""


# sys.exit, sys.excepthook and os._exit are wrapped for as long as anyone listens.
exit_listeners: Users[ExitListener] = Users(_intercept)


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def _outermost(frame: FrameType) -> FrameType:
    while frame.f_back is not None:
        frame = frame.f_back
    return frame


class _Exit:
    """One call of sys.exit, which the script may yet catch."""

    def __init__(self, error: SystemExit) -> None:
        self._script = _outermost(sys._getframe())
        self._was_dropped = False
        vars(error).setdefault("_otel_train", []).append(_OnRelease(self._note_release))

    def _note_release(self, frame: FrameType) -> None:
        # multiprocessing catches a worker's SystemExit only in order to exit with its code.
        is_passed_on = frame.f_globals.get("__name__") == "multiprocessing.process"
        self._was_dropped = _outermost(frame) is self._script and not is_passed_on

    @property
    def was_caught(self) -> bool:
        """The script ran on after the exception had been freed, or ran to its end."""
        return self._was_dropped or _has_returned(self._script)


class _OnRelease:
    """Rides on an exception, and names the frame that is running as the exception is freed."""

    def __init__(self, report: Callable[[FrameType], None]) -> None:
        self._report = report
        self._frame = sys._getframe  # the module's names may be gone by then

    def __del__(self) -> None:
        if (frame := self._frame().f_back) is not None:
            self._report(frame)

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()  # a pool sends its worker's exception to the parent


class ExitWatch(ExitListener):
    """Remembers the exception, or the call of sys.exit, that the process is ending on.

    It keeps the verdict and not the exception, whose traceback holds the script's tensors.
    """

    def __init__(
        self,
        steps: Callable[[], int],
        on_uncaught: Callable[[str, Failure | None], None],
        on_os_exit: Callable[[SystemExit], None],
    ) -> None:
        self._on_os_exit = on_os_exit
        self._script: FrameType | None = None  # the main thread's outermost frame
        self._on_uncaught = on_uncaught
        self._steps = steps
        self._verdict: tuple[int, str, Failure | None] | None = None
        self._exit: _Exit | None = None
        self._earlier_error = id(getattr(sys, "last_value", None))
        self._only: tuple[int, type] | None = None

    def listen(self) -> None:
        exit_listeners.add(self)
        if threading.current_thread() is threading.main_thread():
            self._script = _outermost(sys._getframe())

    @property
    def may_have_missed_exit(self) -> bool:
        """At exit: whether the script may have ended on a SystemExit that no wrapper has seen."""
        return self._script is None or not _has_returned(self._script)

    def before_os_exit(self, error: SystemExit) -> None:
        self._on_os_exit(error)

    def narrow_to(self, error: BaseException) -> None:
        """From now on, the only exceptions that count are sys.exit's and those from this one."""
        self._only = id(error), type(error)

    def _counts(self, error: BaseException | None) -> bool:
        return self._only is None or self._only in [(id(e), type(e)) for e in causes(error)]

    def note(self, error: BaseException) -> None:
        self._exit = _Exit(error) if isinstance(error, SystemExit) else None
        state = state_after(error) if self._exit or self._counts(error) else "finished"
        self._verdict = self._steps(), state, failure_of(error) if state == "failed" else None
        if self._exit is None:
            self._on_uncaught(*self._verdict[1:])

    def verdict(self) -> tuple[str, Failure | None]:
        """The state at exit, and what brought a failure about."""
        was_caught = self._exit is not None and self._exit.was_caught
        # A step since then also shows that the script has gone on.
        if self._verdict is not None and not was_caught and self._verdict[0] == self._steps():
            return self._verdict[1:]
        # The script may have replaced our excepthook. A notebook leaves its cells' errors here.
        error = getattr(sys, "last_value", None)
        interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        if id(error) == self._earlier_error or interactive or not self._counts(error):
            error = None
        return state_after(error), failure_of(error)

    def remove(self) -> None:
        exit_listeners.remove(self)
        self._script = None
