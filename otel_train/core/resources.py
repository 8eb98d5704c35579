"""The limits of the host that a run can reach, and the readings of them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

MEMORY = "memory"
SHARED_MEMORY = "shared_memory"
OPEN_FILES = "open_files"
CHECKPOINT_DISK = "checkpoint_disk"
RESOURCES = (MEMORY, SHARED_MEMORY, OPEN_FILES, CHECKPOINT_DISK)

# What holds a resource: the rank's process, its DataLoader workers, its checkpoints, or the rest.
PROCESS = "process"
WORKERS = "workers"
CHECKPOINTS = "checkpoints"
OTHER = "other"

# With less time left than this, a failure may be the resource's running out.
IMMINENT_SECONDS = 120.0


class Use(NamedTuple):
    """In bytes, or in files."""

    used: int
    limit: int

    @property
    def free(self) -> int:
        return max(self.limit - self.used, 0)

    @property
    def ratio(self) -> float:
        return min(self.used / self.limit, 1.0)


def filesystem_use(path: str) -> Use:
    """As `df` counts it, without the blocks that are kept for root. It may never return."""
    found = os.statvfs(path)
    used = found.f_blocks - found.f_bfree
    if used < 0 or used + found.f_bavail <= 0:
        raise OSError("the filesystem tells no size")
    return Use(used * found.f_frsize, (used + found.f_bavail) * found.f_frsize)


class Save(NamedTuple):
    """All that the script has saved between two updates of the model."""

    updates: int  # that came before it
    paths: tuple[str, ...]  # absolute, of files or folders
    ended_at: float  # on the monotonic clock
    has_failed: bool = False


@dataclass(frozen=True)
class HolderRecord:
    """What the rank's process holds, or its workers do."""

    read_at: float
    holder: str
    private_bytes: int | None = None  # of all the workers together
    files: Use | None = None  # of the worker that has the most


@dataclass(frozen=True)
class HostRecord:
    """The host's memory and shared memory, where they are known."""

    read_at: float
    uses: Mapping[str, Use]


@dataclass(frozen=True)
class DiskRecord:
    """The filesystem of the latest checkpoint."""

    read_at: float
    use: Use
    device: int
    save: Save
    saved_bytes: int  # 0 if the files were not found, as when they have been renamed
    has_deleted: bool = False  # an earlier checkpoint has gone since the last reading


@dataclass(frozen=True)
class FirstPassRecord:
    """The first pass over the training data is under way."""

    read_at: float
    seconds_left: float | None  # None if the data's length is not known
    batch_seconds: float


ResourceRecord = HolderRecord | HostRecord | DiskRecord | FirstPassRecord
