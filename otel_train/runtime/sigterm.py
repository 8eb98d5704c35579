"""Has SIGTERM leave a mark in a file, and then end the process as it would have.

A Python handler would not run while the main thread is blocked in a collective, and the rank would
no longer die. Ours writes the mark, puts the default action back and raises the signal again. It
never touches the interpreter, so it is safe at any moment and on any thread.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import signal

from otel_train.core.native_calls import NativeCalls, action_of, libc, new_page
from otel_train.export.rank_files import SIGTERM_MARK

_NO_FILE = -1
_DEFAULT_ACTION = 0


def _new_handler() -> NativeCalls:
    mark = new_page(SIGTERM_MARK)
    handler = NativeCalls(
        (libc.write, _NO_FILE, mark, len(SIGTERM_MARK)),
        (libc.signal, signal.SIGTERM, _DEFAULT_ACTION, 0),
        (libc["raise"], signal.SIGTERM, 0, 0),
    )
    # A forked child has the handler until Python has run there, but then has no mark to write.
    libc.madvise(ctypes.c_void_p(mark), mmap.PAGESIZE, mmap.MADV_DONTFORK)
    return handler


class SigtermMarker:
    """Marks the file of the oldest open run, and only while nothing else handles SIGTERM."""

    def __init__(self) -> None:
        self._descriptors: list[int] = []
        self._handler: NativeCalls | None = None

    def add(self, descriptor: int) -> None:
        """Raises OSError where no mark can be had."""
        if self._handler is None:
            self._handler = _new_handler()
        self._descriptors.append(descriptor)
        self._update()

    def remove(self, descriptor: int) -> None:
        if descriptor in self._descriptors:
            self._descriptors.remove(descriptor)
            self._update()

    def forget(self) -> None:
        """In a forked child, whose end says nothing of the rank's."""
        self._descriptors.clear()
        self._update()
        self._handler = None

    def _update(self) -> None:
        if (handler := self._handler) is None:
            return
        # A later handler may pass the signal on to ours, even after the last run has closed.
        handler.rows[0][0] = self._descriptors[0] if self._descriptors else _NO_FILE
        # The default action does nothing to a container's first process, which so needs no mark.
        is_wanted = bool(self._descriptors) and os.getpid() != 1
        if action_of(signal.SIGTERM)[0] in (None, handler.address):
            address = handler.address if is_wanted else _DEFAULT_ACTION
            libc.signal(signal.SIGTERM, ctypes.c_void_p(address))


sigterm_marker = SigtermMarker()
