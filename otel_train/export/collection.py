"""A private MeterProvider over a node's snapshots."""

from __future__ import annotations

import inspect
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider, ObservableCounter, ObservableGauge
from opentelemetry.sdk.metrics.export import InMemoryMetricReader, MetricsData
from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from otel_train.core.records import Snapshot
from otel_train.export import instruments
from otel_train.export.rank_files import RankReader


def node_resource(directory: Path) -> Resource:
    # The default instance id is random, and would start new series at each respawn.
    instance = f"{socket.gethostname()}-{os.geteuid()}-{directory.name}"
    resource = Resource.create({"service.name": "otel-train", "service.instance.id": instance})
    return resource.merge(OTELResourceDetector().detect())


def _unlimited_reader() -> InMemoryMetricReader:
    """Later SDKs merge a metric's series past the 2,000th into one. The ranks bound their own."""
    options: dict[str, Any] = {}
    if "cardinality_limits" in inspect.signature(InMemoryMetricReader).parameters:
        kinds = (ObservableCounter, ObservableGauge)
        options["cardinality_limits"] = dict.fromkeys(kinds, sys.maxsize)
    return InMemoryMetricReader(**options)


class Collection:
    """Collects the instruments over a directory's ranks. One thread at a time may use it."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._ranks = RankReader(directory)
        self._provider: MeterProvider | None = None
        self._snapshots: list[Snapshot] = []
        self._label_sets: set[object] = set()

    def collect(self) -> tuple[MetricsData | None, float]:
        """The metrics of the newest snapshots, and the time at which those were read."""
        read_at = time.monotonic()
        self._snapshots = self._ranks.read()
        label_sets: set[object] = {(*s.labels.items(), *s.info.items()) for s in self._snapshots}
        # The SDK never forgets a label set, so it is built anew when one goes.
        if self._provider is None or self._label_sets - label_sets:
            self._rebuild()
        self._label_sets = label_sets
        return self._reader.get_metrics_data(), read_at

    def _rebuild(self) -> None:
        if self._provider is not None:
            self._provider.shutdown()
        self._reader = _unlimited_reader()
        self._provider = MeterProvider(
            metric_readers=[self._reader],
            resource=node_resource(self._directory),
            shutdown_on_exit=False,
        )
        instruments.register(self._provider, lambda _: self._snapshots)
