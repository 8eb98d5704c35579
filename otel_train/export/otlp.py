"""Pushes over OTLP: when to send, when to try again, and what to tell the ranks."""

from __future__ import annotations

import contextlib
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from otel_train.core import formats, messages
from otel_train.core.settings import variable, whole_number
from otel_train.export.collection import Collection
from otel_train.export.directory import PUSHED
from otel_train.export.otlp_answers import Answer
from otel_train.export.otlp_client import Client
from otel_train.export.push_outcome import Outcome

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 60.0
# One failure that is tried again within this time is not worth a warning.
_HICCUP_SECONDS = 10.0


class Sender:
    """Sends one signal, and holds off after a failure that may pass. It never sleeps."""

    def __init__(self, signal: str, outcome: Outcome) -> None:
        self.client = Client(signal)
        self._signal = signal
        self._outcome = outcome
        self._pause = 0.0
        # The ends of our own back-off and of the wait that the collector has asked for.
        self._paused_until = self._barred_until = 0.0

    @property
    def is_failing(self) -> bool:
        return self._pause > 0

    @property
    def seconds_to_wait(self) -> float:
        return max(max(self._paused_until, self._barred_until) - time.monotonic(), 0.0)

    def hurry(self) -> None:
        """A rank has ended, and this may be the last chance. The collector's wish still holds."""
        self._paused_until = 0.0

    def send(self, data: Any) -> bool:
        """Whether the data is done with, be it taken or refused for good."""
        answer = self.client.send(data)
        if answer.retry_after is None:
            self._pause = 0.0
            self._tell(answer, "What was not taken is dropped." if answer.is_failure else "")
            return True
        is_hiccup = not self.is_failing and answer.retry_after <= _HICCUP_SECONDS
        self._pause = min(2 * self._pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
        # The jitter keeps a job's nodes from all coming back at once.
        now = time.monotonic()
        self._paused_until = now + self._pause * random.uniform(0.5, 1)
        self._barred_until = now + answer.retry_after * random.uniform(1, 1.1)
        if not is_hiccup:
            self._tell(answer, f"It is tried again in {formats.duration(self.seconds_to_wait)}.")
        return False

    def _tell(self, answer: Answer, sequel: str) -> None:
        if answer.kind:
            verb = "failed" if answer.is_failure else "drew a warning"
            text = f"an OTLP push {verb}, for {self._signal}. {answer.cause} {sequel}".strip()
            self._outcome.add(f"{self._signal} {answer.kind}", text, is_failure=answer.is_failure)


class Worker(ABC):
    """A thread that delivers at intervals and on demand, and leaves the outcome for the ranks.

    Not one of the SDK's, whose flush can neither be bounded nor report failure.
    """

    def __init__(self, outcome: Path, interval: float, signals: Iterable[str]) -> None:
        self._outcome = Outcome(outcome)
        self._senders = {signal: Sender(signal, self._outcome) for signal in signals}
        self._interval = interval
        self._due = threading.Event()
        self._stopped = False
        threading.Thread(target=self._run, name="otel-train-otlp", daemon=True).start()

    @abstractmethod
    def _prepare(self) -> None:
        """Import what is needed, so that the last push does not wait for that."""

    @abstractmethod
    def _deliver(self) -> float | None:
        """When the ranks' files were read. None if nothing was sent."""

    def push_now(self) -> None:
        self._due.set()

    def stop(self) -> None:
        self._stopped = True
        self._due.set()

    def _run(self) -> None:
        with contextlib.suppress(Exception):
            self._prepare()
        senders, pause = self._senders.values(), self._interval
        while True:
            is_asked_for = self._due.wait(pause)
            if self._stopped:
                return
            if is_asked_for:
                self._due.clear()
                for sender in senders:
                    sender.hurry()
            began_at = time.monotonic()
            try:
                read_at = self._deliver()
            except Exception as error:
                self._tell_of(error)
                read_at = began_at
            if is_asked_for or read_at is not None:
                self._outcome.write(read_at or began_at, any(s.is_failing for s in senders))
            waits = (s.seconds_to_wait or _FIRST_PAUSE_SECONDS for s in senders if s.is_failing)
            pause = min([self._interval, *waits])

    def _tell_of(self, error: Exception) -> None:
        text = f"an OTLP push failed before it was sent ({messages.describe(error)})."
        self._outcome.add("error", text, is_failure=True)


class Pusher(Worker):
    """Pushes the node's metrics. They are cumulative, so a retry sends the newest values."""

    def __init__(self, directory: Path) -> None:
        self._collection = Collection(directory)
        interval = variable("OTEL_METRIC_EXPORT_INTERVAL", whole_number(1), int, 60_000) / 1e3
        super().__init__(directory / PUSHED, interval, ["metrics"])

    def _prepare(self) -> None:
        self._senders["metrics"].client.load()

    def _deliver(self) -> float | None:
        if (sender := self._senders["metrics"]).seconds_to_wait:
            return None
        data, read_at = self._collection.collect()
        if data is not None:
            sender.send(data)
        return read_at
