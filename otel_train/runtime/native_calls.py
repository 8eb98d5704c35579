"""Makes a signal handler of a few calls to the C library, with no Python and no GIL in it.

Nothing ready-made will do. A handler is given only the signal's number, so a function of the C
library cannot be told which file to write to. ctypes' callbacks wait for the GIL. faulthandler
walks the interpreter's stack, and crashes if the signal came as a frame was being pushed.
"""

from __future__ import annotations

import ctypes
import mmap
import platform
import struct
import sys
from typing import Any, NamedTuple

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


class _Instructions(NamedTuple):
    """A function that walks a table, whose rows are three arguments and a function's address."""

    enter: bytes  # which the table's address follows
    call_row: bytes
    leave: bytes


def _words(*words: int) -> bytes:
    return struct.pack(f"<{len(words)}I", *words)


_INSTRUCTIONS = {
    "x86_64": _Instructions(
        # endbr64; push rbx; movabs rbx, ...
        bytes.fromhex("f30f1efa 53 48bb"),
        # mov rdi, [rbx]; mov rsi, [rbx+8]; mov rdx, [rbx+16]; call [rbx+24]; add rbx, 32
        bytes.fromhex("488b3b 488b7308 488b5310 ff5318 4883c320"),
        # pop rbx; ret
        bytes.fromhex("5b c3"),
    ),
    "aarch64": _Instructions(
        # stp x19, x30, [sp, #-16]!; nop; ldr x19, .+8; b .+12
        _words(0xA9BF7BF3, 0xD503201F, 0x58000053, 0x14000003),
        # ldp x0, x1, [x19], #16; ldp x2, x16, [x19], #16; blr x16
        _words(0xA8C10660, 0xA8C14262, 0xD63F0200),
        # ldp x19, x30, [sp], #16; ret
        _words(0xA8C17BF3, 0xD65F03C0),
    ),
}


def new_page(data: bytes) -> int:
    """The address of a copy that is never freed, since a signal may come as Python shuts down."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    address: int = libc.mmap(None, mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), "no memory can be mapped")
    ctypes.memmove(address, data, len(data))
    return address


def action_of(number: int) -> ctypes.Array[ctypes.c_void_p]:
    """A signal's `struct sigaction`. It begins with the handler's address, or None for the default.

    `signal.getsignal` knows only of Python's own handlers.
    """
    action = (ctypes.c_void_p * 64)()  # more than the structure takes
    libc.sigaction(number, None, action)
    return action


class NativeCalls:
    """A C function, at `address`, that makes the calls in order. Raises OSError if it cannot."""

    def __init__(self, *calls: tuple[Any, int, int, int]) -> None:
        """Each call is a function of `libc` and its first three arguments."""
        instructions = _INSTRUCTIONS.get(platform.machine())
        if sys.platform != "linux" or sys.maxsize < 2**32 or instructions is None:
            raise OSError("it takes 64-bit Linux on x86 or Arm")
        rows = [(*given, ctypes.cast(call, ctypes.c_void_p).value) for call, *given in calls]
        table = new_page(b"".join(struct.pack("<4q", *row) for row in rows))
        # Its arguments may be changed at any time.
        self.rows = (ctypes.c_int64 * 4 * len(rows)).from_address(table)
        enter, call_row, leave = instructions
        self.address = new_page(enter + struct.pack("<q", table) + call_row * len(rows) + leave)
        page, executable = ctypes.c_void_p(self.address), mmap.PROT_READ | mmap.PROT_EXEC
        if libc.mprotect(page, mmap.PAGESIZE, executable):
            raise OSError("this machine's policy forbids executable memory")
