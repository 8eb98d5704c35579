"""Reads a rank's Python stack from outside, with py-spy.

A dump from inside the process, such as faulthandler's, can crash an interpreter that has just begun
to run again. py-spy only reads the process's memory. It does not stop it, and sends it no signal.
"""

from __future__ import annotations

import ctypes
import json
import subprocess
from importlib import metadata

from otel_train.core import stacks

_ANSWER_SECONDS = 5.0
_PR_SET_PTRACER = 0x59616D61
_ANY_PROCESS = ctypes.c_ulong(-1)


class NoStack(Exception):
    """Its text says why, as a clause."""


def allow_reading() -> None:
    """In the rank: lift Yama's rule that only an ancestor may read it. Other users still may not.

    A process can name only one reader, so naming the endpoint would shut out an MPI's other ranks.
    A kernel without Yama refuses the call, and has no such rule.
    """
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, _ANY_PROCESS, 0, 0, 0)


def stack_of(pid: int, thread: int) -> list[stacks.Frame]:
    """`thread` is Python's id for it."""
    command = [_program(), "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_SECONDS
        )
        if b"permission denied" in done.stderr.lower():
            raise NoStack(
                "this machine does not let one process read another's memory. That takes "
                "OTEL_TRAIN_ALLOW_PTRACE=true in the job, kernel.yama.ptrace_scope=0, or the "
                "capability SYS_PTRACE"
            )
        [frames] = [own["frames"] for own in json.loads(done.stdout) if own["thread_id"] == thread]
        found = [stacks.frame_at(f["filename"], f["line"], f["name"]) for f in reversed(frames)]
    except (KeyError, OSError, ValueError, subprocess.SubprocessError):
        raise NoStack("py-spy could not read the process") from None
    return stacks.trimmed(found)


def _program() -> str:
    """It is looked up by its package, since an environment's programs need not be on the PATH."""
    try:
        [program] = [file for file in metadata.files("py-spy") or () if file.name == "py-spy"]
    except (metadata.PackageNotFoundError, ValueError):
        raise NoStack("py-spy is not installed") from None
    return str(program.locate())
