"""Our Prometheus text, against that of OpenTelemetry's own exporter for the same instruments."""

import dataclasses

import pytest
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from prometheus_client import CollectorRegistry, generate_latest

from otel_train.export import instruments
from otel_train.export.collection import Collection
from otel_train.export.exposition import exposition
from otel_train.export.rank_files import RankFile
from tests.support import fleet
from tests.support.processes import Scrape

ODD = 'a"b\\c\nd é 漢'


def snapshots_at(now, ranks, **fields):
    job = fleet.job(ranks, 0.0, ranks, **fields)
    for rank in job:
        rank.advance(now)
    return [rank.snapshot(now) for rank in job]


@pytest.fixture
def expose(tmp_path):
    files = []

    def expose(snapshots):
        for snapshot in snapshots:
            files.append(RankFile(tmp_path))
            files[-1].write(snapshot)
        return Scrape(exposition(Collection(tmp_path).collect()[0]).decode())

    yield expose
    for file in files:
        file.release()


def test_each_scrape_has_the_exporters_text_as_values_and_labels_change():
    registry, ours, shown = CollectorRegistry(), InMemoryMetricReader(), []
    theirs = PrometheusMetricReader(registry=registry, scope_info_enabled=False)
    resource = Resource({"service.name": ODD, "9 lives": 9, "a..b": ("x", "y"), "a_a": True})
    provider = MeterProvider([ours, theirs], resource, shutdown_on_exit=False)
    instruments.register(provider, lambda _: shown)

    first, second = snapshots_at(1e7, 2)
    odd_labels = {**second.labels, "run_id": ODD, "team": ODD, "Z__z": ""}
    odd_values = {ODD: -1.5e300, "small": 1e-9, "whole": 12345678, "": 0}
    odd = dataclasses.replace(second, labels=odd_labels, custom=odd_values)
    early = snapshots_at(1, 2, has_layout=False, run_id="early")
    for shown[:] in ([], early, snapshots_at(100, 2), [first, odd, *early], [second], []):
        assert exposition(ours.get_metrics_data()) == generate_latest(registry)


def test_a_metric_with_thousands_of_series_loses_none(expose):
    scalars = {f"name {number}": number for number in range(199)}
    assert len(expose(snapshots_at(100, 16, scalars=scalars)).select("train_custom")) == 16 * 200
