"""Tells how the process is ending, without changing how it ends."""

from __future__ import annotations

import faulthandler
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from types import TracebackType
from typing import Any

_STOP_CODES = (128 + signal.SIGINT, 128 + signal.SIGTERM)


def state_after(error: BaseException | None) -> str:
    if isinstance(error, SystemExit):
        code = error.code
        return "finished" if code in (None, 0) else "stopped" if code in _STOP_CODES else "failed"
    if isinstance(error, KeyboardInterrupt):
        return "stopped"
    return "finished" if error is None else "failed"


def is_oom(error: BaseException | None) -> bool:
    """Also where a framework has raised an error of its own from it."""
    seen = set()
    while error is not None and id(error) not in seen:
        if any(cls.__name__ == "OutOfMemoryError" for cls in type(error).__mro__):
            return True
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return False


class _Interceptor:
    """Wraps sys.exit and sys.excepthook for as long as anyone listens."""

    def __init__(self) -> None:
        self._listeners: list[Callable[[BaseException], None]] = []
        self._installed: list[tuple[str, Any, Any]] = []

    def add(self, listener: Callable[[BaseException], None]) -> None:
        if not self._listeners:
            self._install()
        self._listeners.append(listener)

    def remove(self, listener: Callable[[BaseException], None]) -> None:
        self._listeners = [other for other in self._listeners if other != listener]
        while self._installed and not self._listeners:
            name, wrapper, original = self._installed.pop()
            if getattr(sys, name) is wrapper:
                setattr(sys, name, original)

    def _install(self) -> None:
        exit_, excepthook = sys.exit, sys.excepthook

        def exit_wrapper(code: Any = None, /) -> None:
            error = SystemExit(code)
            error.__context__ = sys.exc_info()[1]
            self._tell(error)
            exit_(code)

        def excepthook_wrapper(
            kind: type[BaseException], error: BaseException, trace: TracebackType | None
        ) -> None:
            if not hasattr(sys, "ps1"):  # at a prompt, life goes on
                self._tell(error)
            excepthook(kind, error, trace)

        for name, wrapper in (("exit", exit_wrapper), ("excepthook", excepthook_wrapper)):
            original = getattr(sys, name)
            setattr(sys, name, functools.wraps(original)(wrapper))
            self._installed.append((name, wrapper, original))

    def _tell(self, error: BaseException) -> None:
        if threading.current_thread() is threading.main_thread():
            for listener in self._listeners:
                listener(error)


interceptor = _Interceptor()


class ExitWatch:
    """Remembers the exception, or the call of sys.exit, that the process is ending on.

    It keeps the verdict and not the exception, whose traceback holds the script's tensors.
    """

    def __init__(self, steps: Callable[[], int], on_uncaught: Callable[[str, bool], None]) -> None:
        self._on_uncaught = on_uncaught
        self._steps = steps
        self._verdict: tuple[int, str, bool] | None = None
        self._earlier_error = id(getattr(sys, "last_value", None))
        interceptor.add(self._note)

    def _note(self, error: BaseException) -> None:
        state = state_after(error)
        self._verdict = self._steps(), state, state == "failed" and is_oom(error)
        if not isinstance(error, SystemExit):  # which may yet be caught
            self._on_uncaught(*self._verdict[1:])

    def verdict(self) -> tuple[str, bool]:
        """The state at exit, and whether an OOM brought it about."""
        # A step since then shows that the SystemExit was caught.
        if self._verdict is not None and self._verdict[0] == self._steps():
            return self._verdict[1:]
        # The script may have replaced our excepthook. A notebook leaves its cells' errors here.
        error = getattr(sys, "last_value", None)
        interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        if id(error) == self._earlier_error or interactive:
            error = None
        return state_after(error), is_oom(error)

    def remove(self) -> None:
        interceptor.remove(self._note)


def write_status_at_exit(descriptor: int) -> None:
    """Have glibc write the process's exit status to a file, as one byte.

    Python shows it to no library, so `raise SystemExit(1)` looks like a script's normal end.
    on_exit calls its handler with the status and a pointer, which is just what fputc takes.
    """
    import ctypes

    libc = ctypes.CDLL(None)
    libc.fdopen.restype = ctypes.c_void_p
    if hasattr(libc, "on_exit") and (stream := libc.fdopen(descriptor, b"a")):
        libc.on_exit(libc.fputc, ctypes.c_void_p(stream))
    else:
        os.close(descriptor)


class SigtermMarker:
    """Has SIGTERM write to a file and then end the process as it would have.

    A Python handler would not run while the main thread is blocked in a collective, and the
    rank would no longer die. faulthandler's is C code that needs no GIL.
    """

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        self._registered = False

    def add(self, descriptor: int) -> None:
        self._descriptors.append(descriptor)
        self._register()

    def remove(self, descriptor: int) -> None:
        if descriptor not in self._descriptors:
            return
        was_in_use = self._descriptors[0] == descriptor
        self._descriptors.remove(descriptor)
        handler = signal.getsignal(signal.SIGTERM)
        # Unregistering puts back the default over any handler set since, which only the main
        # thread can mend. With such a handler in place ours never runs, and may stay.
        can_mend = threading.current_thread() is threading.main_thread() and handler is not None
        if was_in_use and self._registered and (can_mend or handler == signal.SIG_DFL):
            faulthandler.unregister(signal.SIGTERM)
            self._registered = False
            if handler != signal.SIG_DFL:
                signal.signal(signal.SIGTERM, handler)
        self._register()

    def _register(self) -> None:
        is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if self._descriptors and is_default and not self._registered:
            faulthandler.register(signal.SIGTERM, self._descriptors[0], False, chain=True)
            self._registered = True

    def forget(self) -> None:
        """In a forked child, whose end says nothing of the rank's."""
        for descriptor in self._descriptors[::-1]:
            self.remove(descriptor)


sigterm_marker = SigtermMarker()
