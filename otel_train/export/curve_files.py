"""The file beside a rank's snapshot that holds its curves."""

from __future__ import annotations

import math
import time
from pathlib import Path

from otel_train.core.curves import CurveRecorder, Curves
from otel_train.core.interruptions import tolerating
from otel_train.core.records import Record
from otel_train.export.directory import read_json, write_json
from otel_train.export.incident_files import CURVES

# As often as the page renews itself.
_WRITE_SECONDS = 5.0


class CurveFile:
    """The rank's side. Its caller holds the lock under which records are folded."""

    def __init__(self) -> None:
        self._recorder = CurveRecorder()
        self._written = 0  # records
        self._written_at = -math.inf

    def add(self, record: Record) -> None:
        self._recorder.add(record)

    def take_due(self, *, final: bool) -> Curves | None:
        now = time.monotonic()
        is_due = final or now - self._written_at >= _WRITE_SECONDS
        if not is_due or self._recorder.records == self._written:
            return None
        self._written, self._written_at = self._recorder.records, now
        return self._recorder.curves()


def write_curves(path: Path, curves: Curves) -> None:
    """`path` is the snapshot's, whose own writing reports a directory that is full or gone."""
    with tolerating(OSError):
        write_json(path.with_suffix(CURVES), curves.to_json())


def read_curves(path: Path) -> Curves | None:
    """None if they are missing or damaged."""
    return Curves.from_json(read_json(path.with_suffix(CURVES)))
