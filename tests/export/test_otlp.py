import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

import otel_train
from tests.support.models import Gpt, train
from tests.support.processes import eventually


def test_with_otlp_alone_no_port_is_bound_and_the_end_is_pushed_at_once(node, monkeypatch):
    received = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.append((self.headers["x-team"], ExportMetricsServiceRequest.FromString(body)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("OTEL_METRICS_EXPORTER", "otlp")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=speech")
        monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "3600000")
        monkeypatch.setenv("OTEL_SERVICE_NAME", "pretraining")
        model = Gpt()
        with otel_train.instrument(model):
            losses = train(model, 2)
            with pytest.raises(OSError, match="refused"):
                node.scrape()
        team, request = eventually(lambda: received)[0]
        server.shutdown()

    (resource,) = request.resource_metrics
    metrics = {metric.name: metric for metric in resource.scope_metrics[0].metrics}
    assert metrics["train.loss"].gauge.data_points[0].as_double == losses[-1]
    assert metrics["train.tokens"].sum.data_points[0].as_double == 128
    attributes = {item.key: item.value.string_value for item in resource.resource.attributes}
    assert (team, attributes["service.name"]) == ("speech", "pretraining")
