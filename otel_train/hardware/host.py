"""The process's own memory."""

from __future__ import annotations

import mmap


def resident_bytes() -> int | None:
    """None without /proc: `getrusage` gives only the peak, which is another number."""
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
    except OSError:
        return None
