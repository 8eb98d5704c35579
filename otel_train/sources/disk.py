"""The room on the filesystem that the script saves its checkpoints to."""

from __future__ import annotations

import contextlib
import math
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from itertools import islice

from otel_train.core.faults import Faults
from otel_train.core.interruptions import tolerating
from otel_train.core.records import Facts, Placement
from otel_train.core.resources import DiskRecord, ResourceRecord, Save, filesystem_use
from otel_train.core.sources import Source
from otel_train.core.threads import Errands

POLL_SECONDS = 10.0
# The script deletes an old checkpoint just after it has saved, so these come at each publication.
_QUICK_READINGS = 3
_LAST_READING_SECONDS = 0.1
_EARLIER_CHECKPOINTS = 32
_MAX_FILES = 4096
# A save that is this much smaller than the checkpoint, such as a file of predictions, is none.
_SMALL_SHARE = 0.1
_PEERS_MEASURED = 16
# The ranks write their files of one checkpoint within this time of each other.
_PEERS_SECONDS = 600.0


def _files(paths: tuple[str, ...]) -> Iterator[str]:
    for path in paths:
        if not os.path.isdir(path):
            yield path
        for folder, _, names in os.walk(path):
            yield from (os.path.join(folder, name) for name in names)


def _bytes_of_peers(path: str, placement: Placement) -> int:
    """Of the recent files that have another rank's number where this path has our own."""
    others = [rank for rank in range(placement.world_size or 1) if rank != placement.rank]
    sample = others[:: len(others) // _PEERS_MEASURED + 1]
    saved_at = os.stat(path).st_mtime
    for digits in reversed(list(re.finditer(r"[0-9]+", path))):
        if int(digits[0]) != placement.rank:
            continue
        head, tail, found = path[: digits.start()], path[digits.end() :], 0
        for rank in sample:
            with contextlib.suppress(OSError):
                peer = os.stat(f"{head}{rank:0{len(digits[0])}}{tail}")
                found += peer.st_size if abs(peer.st_mtime - saved_at) < _PEERS_SECONDS else 0
        if found:
            return found * len(others) // len(sample)
    return 0


def _measure(save: Save, placement: Placement) -> tuple[str, int]:
    """Its largest file, and the bytes of all. A folder already holds the other ranks' files."""
    sizes = {}
    for path in islice(_files(save.paths), _MAX_FILES):
        with contextlib.suppress(OSError):
            sizes[path] = os.stat(path).st_size
    largest = max(sizes, key=sizes.__getitem__, default=save.paths[0])
    total = sum(sizes.values())
    for path in islice(filter(sizes.__contains__, save.paths), _PEERS_MEASURED):
        with contextlib.suppress(OSError):
            total += _bytes_of_peers(path, placement)
    return largest, total


class CheckpointDisk(Source):
    """Only a thread that can be lost touches the filesystem, whose server may never answer."""

    def __init__(self, faults: Faults) -> None:
        self._records: deque[ResourceRecord] = deque()
        self._errands: Errands[None] = Errands("otel-train-disk")
        self._due_at = -math.inf
        self._seen: Save | None = None
        self._readings = 0  # since that save
        self._checkpoint: tuple[Save, str, int] | None = None  # with its largest file and its size
        self._earlier: deque[str] = deque(maxlen=_EARLIER_CHECKPOINTS)  # a file of each

    def poll(self, facts: Facts) -> None:
        if time.perf_counter() >= self._due_at or facts.last_save != self._seen:
            self._start(facts, 0.0)

    def poll_at_end(self, facts: Facts) -> None:
        if facts.last_save != self._seen:
            with tolerating(RuntimeError):  # Python 3.12 starts no thread as it exits
                self._start(facts, _LAST_READING_SECONDS)

    def _start(self, facts: Facts, seconds: float) -> None:
        if (save := facts.last_save) is not None and facts.placement.is_first_on_node:
            self._errands.run(lambda: self._read(save, facts.placement), seconds)

    def _read(self, save: Save, placement: Placement) -> None:
        self._readings = self._readings + 1 if save == self._seen else 1
        self._seen = save
        with contextlib.suppress(OSError, ValueError):
            # An asynchronous save goes on growing, so it is measured again ever more rarely.
            gone = []
            if self._readings.bit_count() == 1:
                self._note(save, *_measure(save, placement))
                gone = [path for path in self._earlier if not os.path.exists(path)]
                for path in gone:
                    self._earlier.remove(path)
            if self._checkpoint is not None:
                save, path, size = self._checkpoint
                folder = os.path.dirname(path)
                while not os.path.isdir(folder) and folder != os.path.dirname(folder):
                    folder = os.path.dirname(folder)  # it has been renamed or deleted
                use, device = filesystem_use(folder), os.stat(folder).st_dev
                now = time.perf_counter()
                self._records.append(DiskRecord(now, use, device, save, size, bool(gone)))
        self._due_at = time.perf_counter()
        if self._readings >= _QUICK_READINGS:
            self._due_at += POLL_SECONDS
        self.cpu_seconds += time.thread_time()

    def _note(self, save: Save, path: str, size: int) -> None:
        last, last_path, last_size = self._checkpoint or (save, path, 0)
        if save == last or save.has_failed:
            size = max(size, last_size)
        elif 0 < size < _SMALL_SHARE * last_size:
            return
        # One that has gone by now may only have been renamed.
        if save.updates != last.updates and os.path.exists(last_path):
            self._earlier.append(last_path)
        self._checkpoint = save, path, size

    def take_records(self) -> list[ResourceRecord]:
        return [self._records.popleft() for _ in range(len(self._records))]


SOURCE = CheckpointDisk
