"""Makes a few calls to C functions in a row, with no Python and no GIL between them.

For a signal handler nothing ready-made will do. A handler is given only the signal's number, so a
function of the C library cannot be told which file to write to. ctypes' callbacks wait for the GIL.
faulthandler walks the interpreter's stack, and crashes if the signal came as a frame was being
pushed.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import platform
import struct
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


class _Instructions(NamedTuple):
    """A function that walks a table, whose rows are three arguments and a function's address."""

    enter: bytes  # which the table's address follows
    call_row: bytes
    leave: bytes
    run_table: bytes  # another function, whole: see CallTable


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
        bytes.fromhex(
            "f30f1efa 53 4889fb"  # endbr64; push rbx; mov rbx, rdi
            "488b03 4885c0 7423"  # row: mov rax, [rbx]; test rax, rax; jz end
            "488b7b08 488b7310 488b5318 488b4b20"  # mov rdi, rsi, rdx and rcx, [rbx+8] to [rbx+32]
            "ffd0 894328 85c0 7404"  # call rax; mov [rbx+40], eax; test eax, eax; jz next
            "48035b30 4883c340 ebd5"  # add rbx, [rbx+48]; next: add rbx, 64; jmp row
            "5b c3"  # end: pop rbx; ret
        ),
    ),
    "aarch64": _Instructions(
        # stp x19, x30, [sp, #-16]!; nop; ldr x19, .+8; b .+12
        _words(0xA9BF7BF3, 0xD503201F, 0x58000053, 0x14000003),
        # ldp x0, x1, [x19], #16; ldp x2, x16, [x19], #16; blr x16
        _words(0xA8C10660, 0xA8C14262, 0xD63F0200),
        # ldp x19, x30, [sp], #16; ret
        _words(0xA8C17BF3, 0xD65F03C0),
        # stp x19, x30, [sp, #-16]!; mov x19, x0; row: ldr x16, [x19]; cbz x16, end
        _words(0xA9BF7BF3, 0xAA0003F3, 0xF9400270, 0xB4000150)
        # ldp x0, x1, [x19, #8]; ldp x2, x3, [x19, #24]; blr x16; str w0, [x19, #40]; cbz w0, next
        + _words(0xA9408660, 0xA9418E62, 0xD63F0200, 0xB9002A60, 0x34000060)
        # ldr x0, [x19, #48]; add x19, x19, x0; next: add x19, x19, #64; b row
        + _words(0xF9401A60, 0x8B000273, 0x91010273, 0x17FFFFF6)
        # end: ldp x19, x30, [sp], #16; ret
        + _words(0xA8C17BF3, 0xD65F03C0),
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


def _instructions() -> _Instructions:
    instructions = _INSTRUCTIONS.get(platform.machine())
    if sys.platform != "linux" or sys.maxsize < 2**32 or instructions is None:
        raise OSError("it takes 64-bit Linux on x86 or Arm")
    return instructions


def _new_function(code: bytes) -> int:
    address = new_page(code)
    if libc.mprotect(ctypes.c_void_p(address), mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError("this machine's policy forbids executable memory")
    return address


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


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
        enter, call_row, leave, _ = _instructions()
        rows = [(*given, _address_of(call)) for call, *given in calls]
        table = new_page(b"".join(struct.pack("<4q", *row) for row in rows))
        # Its arguments may be changed at any time.
        self.rows = (ctypes.c_int64 * 4 * len(rows)).from_address(table)
        self.address = _new_function(
            enter + struct.pack("<q", table) + call_row * len(rows) + leave
        )


class Call(NamedTuple):
    """A function of `libc` that gives an int, and up to four arguments."""

    function: Any
    arguments: tuple[int, ...]
    skips: int = 0  # how many of the next calls are left out unless it gives 0


@functools.cache
def _table_runner() -> Any:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_new_function(_instructions().run_table))


class CallTable:
    """Calls whose results any thread can read as they come. Raises OSError if it cannot be made."""

    # A row has the function, its arguments, the result and the bytes to skip. No function ends it.
    _WORDS, _RESULT = 8, 5
    _NO_RESULT = -(2**31)

    def __init__(self, calls: Sequence[Call]) -> None:
        self._runner = _table_runner()
        self._functions = [_address_of(call.function) for call in calls]
        words: list[int] = []
        for function, call in zip(self._functions, calls, strict=True):
            words += (
                function,
                *(*call.arguments, 0, 0, 0, 0)[:4],
                0,
                call.skips * self._WORDS * 8,
                0,
            )
        self._words = (ctypes.c_int64 * (len(words) + self._WORDS))(*words)
        self._halves = (ctypes.c_int32 * (2 * len(words))).from_buffer(self._words)

    def run(self, first_row: int = 0) -> None:
        self._runner(ctypes.addressof(self._words) + first_row * self._WORDS * 8)

    def enable(self, is_enabled: bool) -> None:
        """While it is not, a run ends before its next call."""
        functions: list[Any] = self._functions if is_enabled else [0] * len(self._functions)
        self._words[: -self._WORDS : self._WORDS] = functions

    def forget_results(self) -> None:
        self._halves[2 * self._RESULT :: 2 * self._WORDS] = [self._NO_RESULT] * len(self._functions)

    def results(self, first_row: int = 0, stride: int = 1) -> list[int | None]:
        """None for a call that has not returned since they were forgotten."""
        row = 2 * self._WORDS
        found = self._halves[first_row * row + 2 * self._RESULT :: stride * row]
        return [None if result == self._NO_RESULT else result for result in found]
