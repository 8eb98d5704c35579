"""Checks the values that the script hands over during training. A bad one is dropped."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from itertools import islice
from time import perf_counter
from typing import Any

import torch

from otel_train.core import events
from otel_train.core.events import Scalar
from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.settings import label_text
from otel_train.probe.recorder import Recorder

MAX_NAME_LENGTH = 200
MAX_NAMES_A_CALL = 1000


def _is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    # numpy's scalars and one-element arrays
    is_array = getattr(getattr(value, "dtype", None), "kind", "?") in "biuf"
    return isinstance(value, numbers.Real) or (is_array and getattr(value, "size", 0) == 1)


class Values:
    """Appends what `run.log`, `run.record` and trainers give. Any thread may use it."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def _drop(self, topic: str, what: str) -> None:
        message = f"{what}; it is dropped, as are later ones like it."
        self._recorder.faults.report("values", topic, message)

    def _read(self, value: Any) -> Scalar:
        try:
            is_array = not isinstance(value, torch.Tensor | numbers.Real)
            return self._recorder.stage(value.item() if is_array else value)
        except (OverflowError, RuntimeError):
            pass_on_interruption()
            return None

    def _stage(self, call: str, name: str, value: Any) -> Scalar:
        if _is_scalar(value):
            if (staged := self._read(value)) is not None:
                return staged
            self._drop(f"{call} unreadable", f"{call}: {name!r} cannot be read without waiting")
        else:
            self._drop(call, f"{call}: {name!r} is a {type(value).__name__}, not one number")
        return None

    def log(self, values: Any, step: Any) -> None:
        if not isinstance(values, Mapping):
            self._drop("log mapping", f"run.log takes a mapping, not a {type(values).__name__}")
            return
        if step is not None and not isinstance(step, numbers.Integral):
            self._drop("log step", f"run.log: step {step!r} is no whole number")
            step = None
        recorder = self._recorder
        trains = recorder.flush_pending().trains
        staged: dict[str, Scalar] = {}
        for name, value in values.items():
            if len(staged) == MAX_NAMES_A_CALL:
                self._drop("log size", f"run.log: {name!r} is past {MAX_NAMES_A_CALL} names")
                break
            if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
                limit = f"no string of 1 to {MAX_NAME_LENGTH} characters"
                self._drop("log name", f"run.log: the name {str(name)[:40]!r} is {limit}")
            elif (scalar := self._stage("run.log", name, value)) is not None:
                staged[name if name.isascii() else label_text(name)] = scalar
        logged = staged, None if step is None else int(step)
        # What another thread logs during a graph's capture is no part of that graph.
        append = recorder.append if trains else recorder.queue.append
        append((events.LOG, perf_counter(), logged))

    def trainer_metrics(self, values: Mapping[Any, Any]) -> None:
        """A trainer also logs text and tables. That is no fault, so they are just left out."""
        recorder, staged = self._recorder, {}
        for name, value in islice(values.items(), MAX_NAMES_A_CALL):
            is_named = isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH
            if is_named and _is_scalar(value) and (scalar := self._read(value)) is not None:
                staged[name if name.isascii() else label_text(name)] = scalar
        if staged:
            recorder.queue.append((events.TRAINER_METRICS, perf_counter(), staged))

    def record(self, values: dict[str, Any]) -> None:
        self._recorder.flush_pending()
        for name, value in values.items():
            if value is None or (scalar := self._stage("run.record", name, value)) is None:
                continue
            is_count = name in ("tokens", "samples") and isinstance(scalar, float)
            if is_count and not 0 <= scalar < math.inf:  # type: ignore[operator]
                self._drop("record count", f"run.record: {name}={scalar} is no count")
            else:
                self._recorder.note(events.RECORD, {name: scalar})
