"""Pushes over OTLP, as the standard variables say."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from opentelemetry.sdk.version import __version__ as sdk_version

from otel_train.core.settings import otlp_package, variable, whole_number
from otel_train.export.collection import Collection
from otel_train.export.directory import PUSHED, write_json

_EXPORTERS = {
    "metrics": ("metric_exporter", "OTLPMetricExporter"),
    "traces": ("trace_exporter", "OTLPSpanExporter"),
    "logs": ("log_exporter", "OTLPLogExporter"),
}


def imported(package: str, name: str) -> Any:
    """Before OpenTelemetry 1.46, the names of its modules for logs began with an underscore."""
    is_old = tuple(map(int, sdk_version.split(".")[:2])) < (1, 46)
    prefix = "_" if is_old and name.startswith("log") else ""
    return importlib.import_module(f"{package}.{prefix}{name}")


class Sender:
    """The exporter of one signal. It is made late, so that a bad setting only fails a push."""

    def __init__(self, signal: str) -> None:
        self._signal = signal
        self._exporter: Any = None

    def load(self) -> Any:
        module, name = _EXPORTERS[self._signal]
        return getattr(imported(otlp_package(self._signal), module), name)

    def send(self, data: Any) -> bool:
        self._exporter = self._exporter or self._new_exporter()
        return bool(self._exporter.export(data).name == "SUCCESS")

    def _new_exporter(self) -> Any:
        exporter = self.load()
        names = (f"OTEL_EXPORTER_OTLP_{s}CERTIFICATE" for s in (f"{self._signal.upper()}_", ""))
        trusted = next(filter(None, map(os.environ.get, names)), None)
        if trusted is None or otlp_package(self._signal).endswith(".grpc"):
            return exporter()
        session = importlib.import_module("requests").Session()
        # requests would put REQUESTS_CA_BUNDLE, which many images set, ahead of the session's own.
        session.request = functools.partial(session.request, verify=trusted)
        return exporter(session=session)


class Worker(ABC):
    """A thread that delivers at intervals and on demand, and leaves the outcome for the ranks.

    Not one of the SDK's, whose flush can neither be bounded nor report failure.
    """

    def __init__(self, outcome: Path, interval: float) -> None:
        self._outcome = outcome
        self._interval = interval
        self._due = threading.Event()
        self._stopped = False
        threading.Thread(target=self._run, name="otel-train-otlp", daemon=True).start()

    @abstractmethod
    def _prepare(self) -> None:
        """Import what is needed, so that the last push does not wait for that."""

    @abstractmethod
    def _deliver(self) -> tuple[float, bool | None]:
        """When the ranks' files were read, and whether it was sent. None if nothing was due."""

    def push_now(self) -> None:
        self._due.set()

    def stop(self) -> None:
        self._stopped = True
        self._due.set()

    def _run(self) -> None:
        with contextlib.suppress(Exception):
            self._prepare()
        while True:
            is_asked_for = self._due.wait(self._interval)
            if self._stopped:
                return
            if is_asked_for:
                self._due.clear()
            try:
                read_at, sent = self._deliver()
            except Exception:
                read_at, sent = time.monotonic(), False
            if is_asked_for or sent is not None:
                with contextlib.suppress(OSError):
                    write_json(self._outcome, {"read_at": read_at, "sent": sent is not False})


class Pusher(Worker):
    """Pushes the node's metrics."""

    def __init__(self, directory: Path) -> None:
        self._sender = Sender("metrics")
        self._collection = Collection(directory)
        interval = variable("OTEL_METRIC_EXPORT_INTERVAL", whole_number(1), int, 60_000) / 1e3
        super().__init__(directory / PUSHED, interval)

    def _prepare(self) -> None:
        self._sender.load()

    def _deliver(self) -> tuple[float, bool]:
        data, read_at = self._collection.collect()
        return read_at, data is None or self._sender.send(data)
