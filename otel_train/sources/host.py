"""The process's own memory."""

from __future__ import annotations

import mmap
import os

from otel_train.core.faults import Faults
from otel_train.core.sources import Source


class HostMemory(Source):
    """Reads the process's resident memory, on the background thread."""

    def __init__(self, faults: Faults) -> None:
        """Like every source, it is made once for each run."""

    def values(self) -> dict[str, int]:
        """Absent without /proc: `getrusage` gives only the peak, which is another number."""
        try:
            descriptor = os.open("/proc/self/statm", os.O_RDONLY)
            try:
                pages = int(os.read(descriptor, 64).split()[1])
            finally:
                os.close(descriptor)
        except OSError:
            return {}
        return {"resident_bytes": pages * mmap.PAGESIZE}


SOURCE = HostMemory
