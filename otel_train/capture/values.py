"""Checks the values that the script hands over during training. A bad one is dropped."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import torch

from otel_train.capture.late import Scalar
from otel_train.capture.recorder import Recorder
from otel_train.settings import label_text

MAX_NAME_LENGTH = 200
MAX_NAMES_A_CALL = 1000


def _is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not value.is_complex()
    # numpy's scalars and one-element arrays
    is_array = getattr(getattr(value, "dtype", None), "kind", "?") in "biuf"
    return isinstance(value, numbers.Real) or (is_array and getattr(value, "size", 0) == 1)


class Values:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def _drop(self, topic: str, what: str) -> None:
        message = f"{what}; it is dropped, as are later ones like it."
        self._recorder.faults.report("values", topic, message)

    def _stage(self, call: str, name: str, value: Any) -> Scalar:
        if _is_scalar(value):
            try:
                is_array = not isinstance(value, torch.Tensor | numbers.Real)
                staged = self._recorder.stage(value.item() if is_array else value)
            except (OverflowError, RuntimeError):
                staged = None
            if staged is not None:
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
        self._recorder.read_mail()
        self._recorder.submit_scalars("custom", staged, None if step is None else int(step))

    def record(self, values: dict[str, Any]) -> None:
        self._recorder.read_mail()
        draft = self._recorder.draft
        for name, value in values.items():
            if value is None or (scalar := self._stage("run.record", name, value)) is None:
                continue
            is_count = name in ("tokens", "samples") and isinstance(scalar, float)
            if is_count and not 0 <= scalar < math.inf:  # type: ignore[operator]
                self._drop("record count", f"run.record: {name}={scalar} is no count")
            else:
                draft.overrides = {**(draft.overrides or {}), name: scalar}
