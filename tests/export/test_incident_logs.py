import json
import math
import os
import signal
import time

import pytest

import otel_train
from otel_train.core.evidence import Stall
from otel_train.core.incidents import Incident
from otel_train.core.records import Snapshot
from otel_train.core.stacks import frame_at
from otel_train.export.forwarder import Forwarder
from otel_train.export.incident_files import Contact, write_incidents
from otel_train.export.outbox import OUTBOX
from otel_train.export.rank_files import RankFile
from tests.support.collectors import (
    COLLECTORS,
    Reply,
    attributes,
    http_collector,
    logs_in,
    spans_in,
)
from tests.support.models import Gpt, train
from tests.support.processes import eventually

WARN, ERROR, STATUS_ERROR = 13, 17, 2  # from the protobuf definitions


@pytest.fixture
def log_to(node, monkeypatch):
    def log_to(url, **variables):
        variables |= {"LOGS_EXPORTER": "otlp", "EXPORTER_OTLP_ENDPOINT": url}
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")

    return log_to


def when_sent(find, received, count):
    return eventually(lambda: len(found := find(received)) >= count and found, 60)


@pytest.mark.parametrize("protocol", COLLECTORS)
def test_each_incident_is_one_record_that_points_to_the_span_of_its_step(log_to, protocol):
    def read_shard():
        raise KeyError("shard \udc80 7")

    with COLLECTORS[protocol]() as (url, received):
        log_to(url, EXPORTER_OTLP_PROTOCOL=protocol, TRACES_EXPORTER="otlp", TRACES_SAMPLER_ARG="0")
        model, began_at = Gpt(), time.time()
        with pytest.raises(KeyError), otel_train.instrument(model, labels={"team": "a"}) as run:
            train(model, 3)
            run.record(loss=math.nan)
            train(model, 3)
            when_sent(logs_in, received, 1)
            read_shard()
        eventually(lambda: any(span.status.code for span in spans_in(received)))
        spans = spans_in(received)
        nan, crash = (r for r in logs_in(received) if "slow_step" not in r.event_name)

    steps = {attributes(s)["train.global_step"]: s for s in spans if s.name == "step"}
    for record, kind, severity, step in ((nan, "nonfinite", WARN, 4), (crash, "crash", ERROR, 7)):
        own = attributes(record)
        assert (record.event_name, record.severity_number) == (f"train.incident.{kind}", severity)
        assert (own["rank"], own["team"], own["process.pid"]) == ("0", "a", os.getpid())
        assert (record.trace_id, record.span_id) == (steps[step].trace_id, steps[step].span_id)
        assert began_at < record.time_unix_nano / 1e9 < time.time()
    assert (steps[7].status.code, 1 in steps) == (STATUS_ERROR, False)
    own, line = attributes(crash), read_shard.__code__.co_firstlineno + 1
    assert (own["exception.type"], own["exception.message"]) == ("KeyError", "'shard \\udc80 7'")
    assert (own["code.file.path"], own["code.line.number"]) == (__file__, line)
    assert own["code.function.name"] == "read_shard" and "read_shard" in crash.body.string_value
    assert f"line {line}, in read_shard\nKeyError: 'shard" in own["exception.stacktrace"]


def test_a_killed_rank_gets_its_record_and_a_new_endpoint_sends_no_old_one(node, log_to):
    source = """
        run = otel_train.instrument(model)
        run.record(loss=float("nan"))
        train(2)
        time.sleep(600)
    """
    with http_collector() as (url, received):
        log_to(url)
        rank = node.script(source)
        when_sent(logs_in, received, 1)
        eventually(lambda: list(node.directory.rglob("*.sent")))
        os.kill(first := node.endpoint_pid(), signal.SIGKILL)
        eventually(lambda: node.endpoint_pid() != first)
        rank.kill()
        eventually(lambda: logs_in(received)[-1].event_name == "train.incident.crash")
    records = [r for r in logs_in(received) if not r.event_name.endswith("stall")]
    assert [attributes(r)["train.incident.kind"] for r in records] == ["nonfinite", "crash"]
    assert json.loads(attributes(records[1])["train.incident.evidence"])["lost"]
    assert not records[1].trace_id and not spans_in(received)


def test_no_record_holds_up_another_and_only_one_that_may_be_is_sent_again(tmp_path, log_to):
    frame = frame_at("/srv/data.py", 88, "read")
    statuses = {"bad": 400, "stuck": 503, "good": 200}
    stalls = [
        Incident("stall", 5, "It hangs.", 1e9, Stall(stack=[frame]), frame, id=name)
        for name in statuses
    ]
    (tmp_path / OUTBOX).mkdir()
    files = [RankFile(tmp_path), RankFile(tmp_path)]
    for rank, (file, signals) in enumerate(zip(files, (["logs"], ["traces"]), strict=True)):
        file.write(Snapshot({"run_id": "toy", "rank": str(rank)}))
        write_incidents(file.path, Contact(), stalls, None)
        (tmp_path / OUTBOX / f"{file.name}.signals").write_text(json.dumps(signals))

    def ids(received):
        return [attributes(record)["train.incident.id"] for record in logs_in(received)]

    with http_collector(answer=lambda r: Reply(statuses[ids([(None, r)])[0]])) as (url, received):
        log_to(url)
        forwarder = Forwarder(tmp_path)
        when_sent(logs_in, received, 4)
        for file in files:
            file.release()
            file.delete()
        eventually(lambda: not list((tmp_path / OUTBOX).iterdir()))
        forwarder.stop()
    assert ids(received)[:4] == ["bad", "stuck", "good", "stuck"]
    assert set(ids(received)[3:]) == {"stuck"}
    assert {attributes(record)["rank"] for record in logs_in(received)} == {"0"}
    stack = attributes(logs_in(received)[0])["code.stacktrace"]
    assert stack == '  File "/srv/data.py", line 88, in read\n'
