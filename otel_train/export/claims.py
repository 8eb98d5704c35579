"""Lets one of a node's ranks say what several of them have seen."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from pathlib import Path

from otel_train.core.interruptions import pass_on_interruption
from otel_train.export.directory import digest, open_private

_PREFIX = "said-"
_KEPT_SECONDS = 86_400.0


def claim(directory: Path, run_id: str, topic: str, since: float) -> bool:
    """True for the first rank to ask since that Unix time, and for any that cannot find out."""
    try:
        descriptor = open_private(directory / f"{_PREFIX}{digest(run_id, topic)}")
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            status = os.fstat(descriptor)
            if status.st_size and status.st_mtime >= since:
                return False
            os.ftruncate(descriptor, 1)  # which takes no block of a full disk
            os.utime(descriptor, (now := time.time(), now))
        finally:
            os.close(descriptor)
    except BlockingIOError:  # another rank is claiming it at this moment
        return False
    except OSError:
        pass_on_interruption()
    return True


def delete_old(directory: Path) -> None:
    with contextlib.suppress(OSError):
        for path in directory.glob(f"{_PREFIX}*"):
            if time.time() - path.lstat().st_mtime > _KEPT_SECONDS:
                path.unlink()
