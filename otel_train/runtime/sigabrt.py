"""Has SIGABRT leave the name of the thread that aborted, and then go where it would have gone.

NCCL's watchdog ends a rank in this way. Without a mark, that cannot be told from SIGKILL. The
handler never waits for the other threads: the abort is meant to stop them using bad data.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
from pathlib import Path

from otel_train.core.native_calls import NativeCalls, action_of, libc, new_page

_PR_GET_NAME = 16
_IGNORE = 1


class _Handler:
    """Makes a link whose target is the thread's name, which takes no open file."""

    def __init__(self, earlier: ctypes.Array[ctypes.c_void_p]) -> None:
        self.earlier_address: int | None = earlier[0]
        self.earlier = ctypes.c_void_p(action := new_page(bytes(earlier)))
        name, self._path = new_page(b""), new_page(b"")
        self.address = NativeCalls(
            (libc.prctl, _PR_GET_NAME, name, 0),
            (libc.symlink, name, self._path, 0),
            (libc.sigaction, signal.SIGABRT, action, 0),
            (libc["raise"], signal.SIGABRT, 0, 0),
        ).address
        # A forked child has the handler until Python has run there, but then has no path.
        libc.madvise(ctypes.c_void_p(self._path), mmap.PAGESIZE, mmap.MADV_DONTFORK)

    def aim_at(self, path: Path | None) -> None:
        text = (os.fsencode(path) if path else b"")[: mmap.PAGESIZE - 1] + b"\0"
        ctypes.memmove(self._path, text, len(text))


class SigabrtMarker:
    """Marks for the oldest open run. It goes in front of a native handler, as faulthandler's."""

    def __init__(self) -> None:
        self._paths: list[Path] = []
        self._handler: _Handler | None = None

    def add(self, path: Path) -> None:
        """Raises OSError where no mark can be had."""
        if not self._paths:
            self._install()
        self._paths.append(path)
        if self._handler is not None:
            self._handler.aim_at(self._paths[0])

    def remove(self, path: Path) -> None:
        if path not in self._paths:
            return
        self._paths.remove(path)
        if self._handler is not None:
            self._handler.aim_at(next(iter(self._paths), None))
        if not self._paths:
            self._uninstall()

    def forget(self) -> None:
        """In a forked child, whose end says nothing of the rank's."""
        self._paths.clear()
        self._uninstall()
        self._handler = None

    def _install(self) -> None:
        earlier, handler = action_of(signal.SIGABRT), self._handler
        # A process may outlive the signal if it ignores it, handles it in Python, or has pid 1.
        if earlier[0] == _IGNORE or callable(signal.getsignal(signal.SIGABRT)) or os.getpid() == 1:
            return
        # Another handler may pass the signal on to our last one, which must not pass it back.
        if handler is None or earlier[0] not in (handler.earlier_address, handler.address):
            handler = self._handler = _Handler(earlier)
        libc.signal(signal.SIGABRT, ctypes.c_void_p(handler.address))

    def _uninstall(self) -> None:
        if self._handler is not None and action_of(signal.SIGABRT)[0] == self._handler.address:
            libc.sigaction(signal.SIGABRT, self._handler.earlier, None)


sigabrt_marker = SigabrtMarker()
