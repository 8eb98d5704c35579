"""What glibc is to do as the process exits, after Python has ended. The latest comes first.

Python shows the exit status to no library, so `raise SystemExit(1)` may look like a normal end.
"""

from __future__ import annotations

import ctypes

_libc = ctypes.CDLL(None)
_libc.fdopen.restype = ctypes.c_void_p

IS_AVAILABLE = hasattr(_libc, "on_exit")


def write_status_to(descriptor: int) -> None:
    """Append the exit status to the file as one byte, and close it."""
    if stream := ctypes.c_void_p(_libc.fdopen(descriptor, b"a")):
        _libc["__cxa_atexit"](_libc.fclose, stream, None)
        # on_exit calls its handler with the status and a pointer, which is just what fputc takes.
        _libc.on_exit(_libc.fputc, stream)


def wait_for_end_of(pipe: int) -> None:
    if stream := ctypes.c_void_p(_libc.fdopen(pipe, b"r")):
        _libc["__cxa_atexit"](_libc.fgetc, stream, None)
