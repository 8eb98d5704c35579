"""The folder where ranks leave what the endpoint is to send over OTLP, other than metrics."""

from __future__ import annotations

import os
from collections.abc import Collection
from pathlib import Path

from otel_train.core import launch
from otel_train.core.faults import Faults
from otel_train.core.records import Snapshot, StepRecord
from otel_train.core.settings import Signals
from otel_train.export.directory import write_json
from otel_train.export.traces import Attempt, StepSampler

OUTBOX = "outbox"
# The suffixes of a rank's files: the signals that it asks for, its Attempt, a batch of its
# steps, and the ids of the incidents that the endpoint has sent.
SIGNALS, ATTEMPT, STEPS, SENT = ".signals", ".attempt", ".steps", ".sent"

_STEPS_IN_A_FILE = 100
MAX_FILES = 256


class Outbox:
    """One rank's part of the folder."""

    def __init__(self, directory: Path, name: str, signals: Signals, faults: Faults) -> None:
        self._path = directory / OUTBOX / name
        self._signals = signals
        self._faults = faults
        self._sampler = None if signals.trace_share is None else StepSampler(signals.trace_share)
        self._files = 0
        self._attempt = Attempt(launch.attempt_mark(), process=os.urandom(8).hex())

    def open(self) -> None:
        self._path.parent.mkdir(mode=0o700, exist_ok=True)
        write_json(self._path.with_suffix(ATTEMPT), self._attempt)
        write_json(self._path.with_suffix(SIGNALS), self._signals.names)

    def add(self, step: StepRecord) -> None:
        if self._sampler is None:
            return
        self._sampler.add(step)
        if self._attempt.first_step is None:
            self._attempt = self._attempt._replace(first_step=step.global_step)
            with self._faults.shield("export", "handing over traces"):
                write_json(self._path.with_suffix(ATTEMPT), self._attempt)

    def publish(self, snapshot: Snapshot, with_incident: Collection[int]) -> None:
        if self._sampler is None:
            return
        steps = self._sampler.take(snapshot, with_incident)
        process = {
            "labels": snapshot.labels,
            "restarts": snapshot.restarts,
            "attempt": self._attempt,
        }
        for start in range(0, len(steps), _STEPS_IN_A_FILE):
            batch = {**process, "steps": steps[start : start + _STEPS_IN_A_FILE]}
            write_json(self._file(self._files), batch)
            self._files += 1
            self._drop(self._file(self._files - MAX_FILES - 1))

    def _file(self, number: int) -> Path:
        return self._path.with_suffix(f".{number:012}{STEPS}")

    def _drop(self, oldest: Path) -> None:
        try:
            oldest.unlink()
        except FileNotFoundError:
            return
        message = "traces are not sent as fast as they come, so the oldest are dropped. Check the "
        self._faults.report("export", "outbox", message + "collector and OTEL_TRACES_SAMPLER_ARG.")
