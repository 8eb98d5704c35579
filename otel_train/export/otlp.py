"""Pushes a node's snapshots over OTLP, as the standard variables say."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
from pathlib import Path
from typing import Any

from opentelemetry.sdk.metrics.export import InMemoryMetricReader, MetricExportResult

from otel_train.export.collection import Collection
from otel_train.export.directory import PUSHED, write_json
from otel_train.settings import otlp_module, variable, whole_number


def _new_exporter() -> Any:
    module = otlp_module()
    exporter = importlib.import_module(module).OTLPMetricExporter
    names = ("OTEL_EXPORTER_OTLP_METRICS_CERTIFICATE", "OTEL_EXPORTER_OTLP_CERTIFICATE")
    trusted = next(filter(None, map(os.environ.get, names)), None)
    if trusted is None or ".grpc." in module:
        return exporter()
    session = importlib.import_module("requests").Session()
    # requests would put REQUESTS_CA_BUNDLE, which many images set, ahead of the session's own.
    session.request = functools.partial(session.request, verify=trusted)
    return exporter(session=session)


class Pusher:
    """Not the SDK's periodic reader, whose flush can neither be bounded nor report failure."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._exporter: Any = None
        self._collection = Collection(directory, self._new_reader)
        self._interval = variable("OTEL_METRIC_EXPORT_INTERVAL", whole_number(1), int, 60_000) / 1e3
        self._due = threading.Event()
        self._stopped = False
        threading.Thread(target=self._run, name="otel-train-otlp", daemon=True).start()

    def push_now(self) -> None:
        self._due.set()

    def stop(self) -> None:
        self._stopped = True
        self._due.set()

    def _new_reader(self) -> InMemoryMetricReader:
        self._reader = InMemoryMetricReader()
        return self._reader

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # now, so that the last push does not wait for it
            importlib.import_module(otlp_module())
        while True:
            self._due.wait(self._interval)
            self._due.clear()
            if self._stopped:
                return
            with self._collection.refreshed() as read_at:
                data = self._reader.get_metrics_data()
            try:
                # Made here, so that a bad setting fails a push and not the scrapes with it.
                self._exporter = self._exporter or _new_exporter()
                sent = data is None or self._exporter.export(data) is MetricExportResult.SUCCESS
            except Exception:
                sent = False
            with contextlib.suppress(OSError):
                write_json(self._directory / PUSHED, {"read_at": read_at, "sent": sent})
