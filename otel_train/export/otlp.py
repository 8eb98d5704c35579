"""Pushes a node's snapshots over OTLP, as the standard variables say."""

from __future__ import annotations

import contextlib
import importlib
import threading
from pathlib import Path

from opentelemetry.sdk.metrics.export import InMemoryMetricReader, MetricExportResult

from otel_train.export.collection import Collection
from otel_train.export.directory import PUSHED, write_json
from otel_train.settings import otlp_module, variable, whole_number


class Pusher:
    """Not the SDK's periodic reader, whose flush can neither be bounded nor report failure."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._exporter = importlib.import_module(otlp_module()).OTLPMetricExporter()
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
        while True:
            self._due.wait(self._interval)
            self._due.clear()
            if self._stopped:
                return
            with self._collection.refreshed() as read_at:
                data = self._reader.get_metrics_data()
            try:
                sent = data is None or self._exporter.export(data) is MetricExportResult.SUCCESS
            except Exception:
                sent = False
            with contextlib.suppress(OSError):
                write_json(self._directory / PUSHED, {"read_at": read_at, "sent": sent})
