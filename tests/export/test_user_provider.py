import prometheus_client
from opentelemetry import metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

import otel_train
from tests.support.models import Gpt, train


def collect(reader):
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    return {metric.name: metric for metric in scope.metrics}


def test_the_instruments_go_on_the_users_provider_and_no_endpoint_starts(node):
    reader, model = InMemoryMetricReader(), Gpt()
    collectors = set(prometheus_client.REGISTRY._collector_to_names)
    otel_train.instrument(model, meter_provider=MeterProvider([reader]))
    for total in (64, 128):
        (loss,) = train(model)
        found = collect(reader)
        assert [point.value for point in found["train.loss"].data.data_points] == [loss]
        (point,) = found["train.tokens"].data.data_points
        assert (point.value, point.attributes["tp_rank"]) == (total, "0")
    assert (found["train.tokens"].unit, found["train.tokens"].data.is_monotonic) == (
        "{token}",
        True,
    )
    assert "train.mfu.ratio" not in found
    assert not list(node.directory.iterdir())
    assert not isinstance(metrics.get_meter_provider(), MeterProvider)
    assert set(prometheus_client.REGISTRY._collector_to_names) == collectors


def test_a_later_run_on_the_same_provider_is_reported_beside_the_ended_one():
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader])
    otel_train.instrument(Gpt(), run_id="a", meter_provider=provider).close()
    otel_train.instrument(Gpt(), run_id="b", meter_provider=provider)
    points = collect(reader)["train.run.state"].data.data_points
    states = {p.attributes["run_id"]: p.attributes["state"] for p in points if p.value}
    assert states == {"a": "finished", "b": "running"}


def test_with_a_port_there_is_an_endpoint_too(node):
    reader = InMemoryMetricReader()
    otel_train.instrument(Gpt(), meter_provider=MeterProvider([reader]), port=node.port)
    assert node.scrape().states() == {0: "running"}
    assert "train.run.state" in collect(reader)
