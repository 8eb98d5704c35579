"""The failures that the demo can stage, on its last rank."""

from __future__ import annotations

import time

import torch
from torch import Tensor

FIRST_FAULTY_STEP = 20


def _read_shard() -> None:
    while True:
        time.sleep(1)


def _check_batch() -> None:
    raise ValueError("a token id is out of range, as staged by otel-train demo --fault crash")


def _read_batch(seconds: float) -> None:
    time.sleep(seconds)


def _write_samples(seconds: float) -> None:
    time.sleep(seconds)


class Fault:
    """Stages the named failure. The loop calls it at each point at which one can strike."""

    def __init__(self, name: str | None, *, here: bool, steps: int) -> None:
        self._name = name if here else None
        # A spike or a slow step shows only against the steps before it.
        latest = steps if name in ("spike", "slow-step") else steps // 2 + 1
        self._start = min(FIRST_FAULTY_STEP, latest)
        self._step = 0
        self._step_seconds = self._slept_seconds = 0.0
        self._last_step_at = time.perf_counter()

    def next_step(self) -> None:
        now = time.perf_counter()
        self._step += 1
        if self._step >= 3:  # past the warm-up: a delay is sized against the step without it
            self._step_seconds = max(now - self._last_step_at - self._slept_seconds, 0.0)
        self._last_step_at, self._slept_seconds = now, 0.0

    def _delay(self, steps: float) -> float:
        """The seconds that this many steps take. The caller sleeps for them."""
        self._slept_seconds = steps * self._step_seconds
        return self._slept_seconds

    def _is_due(self, name: str) -> bool:
        return self._name == name and self._step >= self._start

    def _is_now(self, name: str) -> bool:
        return self._name == name and self._step == self._start

    def in_data(self) -> None:
        if self._name == "slow-data":
            _read_batch(self._delay(2))

    def between_steps(self) -> None:
        if self._is_now("slow-step"):
            _write_samples(1.5 + 5 * self._step_seconds)

    def in_forward(self) -> None:
        if self._is_due("oom"):
            raise torch.OutOfMemoryError("out of memory, as staged by otel-train demo --fault oom")
        if self._is_due("crash"):
            _check_batch()
        if self._is_due("hang"):
            _read_shard()

    def in_optimizer(self) -> None:
        if self._name == "straggler":
            time.sleep(self._delay(1))

    def on_loss(self, loss: Tensor) -> Tensor:
        if self._is_now("spike"):
            return loss * 10
        return loss * float("nan") if self._is_due("nan") else loss
