"""The expected values are from the tables in OTLP's specification."""

import json
import time
from itertools import pairwise
from types import SimpleNamespace

import grpc
import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceResponse,
)
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

import otel_train
from otel_train.core.faults import Faults
from otel_train.core.records import Snapshot, StepRecord
from otel_train.core.settings import Signals
from otel_train.export import forwarder, otlp
from otel_train.export.otlp_client import Client
from otel_train.export.outbox import Outbox
from otel_train.export.push_outcome import Outcome, OutcomeWatch
from otel_train.export.rank_files import RankFile
from tests.support.collectors import COLLECTORS, Reply, spans_in
from tests.support.models import Gpt
from tests.support.ports import free_port
from tests.support.processes import eventually

HTTP = "http/protobuf"
PARTIAL = {
    "metrics": (ExportMetricsServiceResponse, "rejected_data_points", "7 data points"),
    "traces": (ExportTraceServiceResponse, "rejected_spans", "7 spans"),
    "logs": (ExportLogsServiceResponse, "rejected_log_records", "7 log records"),
}


@pytest.fixture
def collector(request, monkeypatch):
    """It gives its `replies` in turn, and then keeps to the last."""
    protocol, own = getattr(request, "param", HTTP), SimpleNamespace(replies=[Reply()])

    def answer(_):
        return own.replies.pop(0) if own.replies[1:] else own.replies[0]

    def answer_to(reply, signal="logs"):
        own.replies, own.received[:] = [reply], []
        found = Client(signal).send_nothing()
        assert len(own.received) == 1
        return found

    with COLLECTORS[protocol](answer=answer) as (url, own.received):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        own.answer_to = answer_to
        yield own


@pytest.mark.parametrize("signal", PARTIAL)
def test_only_four_http_statuses_are_tried_again(collector, signal):
    statuses = (301, 307, 400, 401, 403, 404, 408, 413, 429, 500, 501, 502, 503, 504)
    answers = {s: collector.answer_to(Reply(s, retry_after=120), signal) for s in statuses}
    waits = {
        s: answer.retry_after for s, answer in answers.items() if answer.retry_after is not None
    }
    assert waits == dict.fromkeys((429, 502, 503, 504), 120)
    assert all(answer.is_failure for answer in answers.values())
    assert f"has no {signal} pipeline" in answers[404].cause


@pytest.mark.parametrize("collector", ["grpc"], indirect=True)
@pytest.mark.parametrize("wait", [None, 30])
def test_which_grpc_codes_are_tried_again(collector, wait):
    codes = [code.name for code in grpc.StatusCode if code.name != "OK"]
    waits = {c: collector.answer_to(Reply(c, retry_after=wait)).retry_after for c in codes}
    retried = ["CANCELLED", "DEADLINE_EXCEEDED", "ABORTED", "OUT_OF_RANGE", "UNAVAILABLE"]
    retried += ["DATA_LOSS", *["RESOURCE_EXHAUSTED"] * bool(wait)]
    assert waits == dict.fromkeys(codes) | dict.fromkeys(retried, wait or 0)


def test_retry_after_may_be_a_date_on_the_servers_clock_or_nonsense(collector):
    date = [("Date", "Sun, 06 Nov 1994 08:49:37 GMT")]
    expected = {"Sun, 06 Nov 1994 08:51:07 GMT": 90, "Sun Nov  6 08:49:47 1994": 10}
    expected |= {"Sun, 06 Nov 1994 08:00:00 GMT": 0, "soon": 0, "-5": 0, "nan": 0, "9" * 400: 86400}
    waits = {
        text: collector.answer_to(Reply(429, b"", date, text)).retry_after for text in expected
    }
    assert waits == expected


@pytest.mark.parametrize("collector", COLLECTORS, indirect=True)
@pytest.mark.parametrize("signal", PARTIAL)
def test_a_partial_success_is_told_and_not_tried_again(collector, signal):
    response, field, words = PARTIAL[signal]
    for count in (7, 0):
        body = response(partial_success={field: count, "error_message": "too old"})
        answer = collector.answer_to(Reply(body=body), signal)
        assert (answer.is_failure, answer.retry_after) == (bool(count), None)
        assert '("too old")' in answer.cause and (words in answer.cause) == bool(count)


def test_the_servers_reason_is_short_plain_text_without_our_key(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "api-key=made-up-7f3a9c1e")
    reason = "no such\nuser \x1b[2J made-up-7f3a9c1e " + "x" * 9000
    as_json = json.dumps({"message": reason}).encode(), [("Content-Type", "application/json")]
    for body in ([Status(message=reason)], [reason.encode()], as_json):
        cause = collector.answer_to(Reply(401, *body)).cause
        assert cause.startswith('HTTP 401 ("no such user \\x1b[2J ')
        assert "7f3a9c1e" not in cause and len(cause) < 400


def test_a_web_page_is_no_success_and_a_plain_ok_is(collector):
    assert collector.answer_to(Reply(200, b"<html>", [("Content-Type", "text/html")])).is_failure
    assert not collector.answer_to(Reply(200, b"OK", [("Content-Type", "text/plain")])).kind


def test_no_connection_is_tried_again_and_a_bad_setting_is_not(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    answer = Client("logs").send_nothing()
    assert answer.retry_after == 0 and "Connection refused" in answer.cause
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "127.0.0.1")
    answer = Client("logs").send_nothing()
    assert answer.retry_after is None and "No scheme" in answer.cause


def test_a_credential_provider_still_gives_the_session(collector, monkeypatch, tmp_path):
    (package := tmp_path / "signer-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: signer")
    (package / "entry_points.txt").write_text(
        "[opentelemetry_otlp_credential_provider]\nsigner = signer:session"
    )
    source = "import requests\ndef session(): s = requests.Session(); s.auth = 'a', 'b'; return s"
    (tmp_path / "signer.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("OTEL_PYTHON_EXPORTER_OTLP_HTTP_CREDENTIAL_PROVIDER", "signer")
    collector.answer_to(Reply())
    assert collector.received[0][0]["Authorization"] == "Basic YTpi"


def test_pauses_double_with_jitter_and_only_our_own_give_way_to_a_ranks_end(
    collector, monkeypatch, tmp_path
):
    monkeypatch.setattr(otlp, "time", SimpleNamespace(monotonic=lambda: 100.0))
    faults, outcome = Faults(), Outcome(tmp_path / "outcome")
    sender, watch = otlp.Sender("logs", outcome), OutcomeWatch(tmp_path / "outcome", faults)
    collector.replies = [*[Reply(503)] * 9, Reply(), Reply(503), Reply(429, retry_after=120)]
    shares = []
    for most in (1, 2, 4, 8, 16, 32, 60, 60, 60):
        assert not sender.send([])
        shares.append(sender.seconds_to_wait / most)
    assert all(0.5 <= a <= 1 and a != b for a, b in pairwise(shares))
    sender.hurry()
    assert not sender.seconds_to_wait and sender.send([])
    assert not sender.send([]) and sender.seconds_to_wait <= 1
    sender.send([])
    sender.hurry()
    assert 120 <= sender.seconds_to_wait <= 132
    outcome.write(0.0, sender.is_failing)
    watch.poll()
    watch.poll()
    # The first failure of each of the two spells is a hiccup.
    assert (faults.counts["export"], watch.is_failing) == (9, True)


def test_spans_outlast_a_failure_and_none_that_was_taken_is_sent_again(
    collector, monkeypatch, tmp_path
):
    monkeypatch.setattr(forwarder, "_SPANS_IN_A_REQUEST", 2)
    collector.replies = [Reply(), Reply(503), Reply()]
    rank = RankFile(tmp_path)
    box = Outbox(tmp_path, rank.name, Signals(trace_share=1), Faults())
    box.open()
    for step in range(1, 6):
        box.add(StepRecord(step, step, time.perf_counter()))
    box.publish(Snapshot({"run_id": "toy", "rank": "0"}), ())
    worker = forwarder.Forwarder(tmp_path)
    eventually(lambda: not list(tmp_path.rglob("*.steps")))
    worker.stop()
    rank.release()
    ids = [span.span_id for span in spans_in(collector.received)]
    assert [ids.index(one) for one in ids] == [0, 1, 2, 3, 2, 3, 6]


def test_metrics_are_tried_again_before_their_interval_and_heed_the_collector(
    collector, node, monkeypatch, caplog
):
    rejection = ExportMetricsServiceResponse(partial_success={"rejected_data_points": 9})
    collector.replies = [Reply(503), Reply(body=rejection), Reply(429, retry_after=3600)]
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "otlp")
    monkeypatch.setenv("OTEL_METRIC_EXPORT_INTERVAL", "3600000")
    run = otel_train.instrument(Gpt(), run_id="long")
    for errors in (1, 2):
        otel_train.instrument(Gpt(), run_id="short").close()  # its end brings a push about
        eventually(lambda errors=errors: run.snapshot().errors["export"] == errors)
    run.close()
    assert len(collector.received) == 3
    assert "rejected 9 data points" in caplog.text and "HTTP 429" in caplog.text
