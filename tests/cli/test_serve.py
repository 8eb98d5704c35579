import json
import socket

import pytest

import otel_train
from tests.support.collectors import http_collector
from tests.support.models import Gpt
from tests.support.ports import free_port
from tests.support.processes import eventually, get

SERVE = ("-m", "otel_train", "serve")


def servers(node):
    return [json.loads(path.read_text()).get("pid") for path in node.directory.rglob("*.address")]


def test_with_a_sidecar_a_rank_does_not_linger_and_its_oom_outlives_it(node):
    sidecar = node.python(*SERVE, "--host=127.0.0.1", KUBERNETES_SERVICE_HOST="127.0.0.1")
    eventually(node.scrape)
    rank = node.script(
        "otel_train.instrument(model, linger=3000); train(2); raise torch.OutOfMemoryError",
        KUBERNETES_SERVICE_HOST="127.0.0.1",
        OTEL_EXPORTER_PROMETHEUS_PORT=free_port(),
    ).finish(1)
    assert servers(node) == [sidecar.pid]
    assert f":{node.port}/metrics" in rank.err
    sidecar.terminate()
    with pytest.raises(Exception, match="timed out"):
        sidecar.wait(2)  # it stays until the end has been scraped
    sidecar.terminate()
    with pytest.raises(Exception, match="timed out"):
        sidecar.wait(1)  # however many of its parents pass the signal on
    scrape = node.scrape()
    assert (scrape.states(), scrape.value("train_device_ooms_total")) == ({0: "failed"}, 1)
    sidecar.finish(0, seconds=30)


def test_it_takes_over_from_ranks_that_got_there_first_and_serves_those_that_follow(node):
    otel_train.instrument(Gpt(), run_id="first")
    node.scrape()
    sidecar = node.python(*SERVE, OTEL_TRAIN_LINGER=0, OTEL_SERVICE_NAME="sidecar")
    eventually(lambda: servers(node) == [sidecar.pid])
    otel_train.instrument(Gpt(), run_id="second", port=free_port())
    shown = node.scrape().select("train_run_state", state="running")
    assert {s.labels["run_id"]: s.value for s in shown} == {"first": 1, "second": 1}


def test_it_serves_a_rank_of_another_service_and_version_but_not_of_another_collector(
    node, monkeypatch, caplog
):
    sidecar = node.python(*SERVE, OTEL_TRAIN_LINGER=0)
    eventually(lambda: servers(node) == [sidecar.pid])
    monkeypatch.setattr("otel_train.export.directory.__version__", "99.0")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "pretraining")
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "k8s.container.name=trainer")
    with http_collector() as (url, _):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        otel_train.instrument(Gpt()).close()
        (path,) = node.directory.rglob("rank-*.json")
        later = json.loads(path.read_text())
        later["snapshot"] |= {"phase": "of a later release", "a_later_metric": 1}
        path.write_text(json.dumps(later))
        assert (servers(node), node.scrape().states()) == ([sidecar.pid], {0: "finished"})

        monkeypatch.setenv("OTEL_TRACES_EXPORTER", "otlp")
        otel_train.instrument(Gpt(), port=0).close()
    assert "the sidecar cannot send this rank's traces" in caplog.text
    assert len(list(path.parent.glob("rank-*.json"))) == 1


def test_a_port_in_use_or_a_second_sidecar_is_an_error(node):
    with socket.create_server(("127.0.0.1", node.port)):
        assert f"cannot serve on localhost:{node.port}" in node.python(*SERVE).finish(2).err
    node.python(*SERVE)
    eventually(lambda: get(node.url.replace("metrics", "healthz")))
    assert "another `otel-train serve`" in node.python(*SERVE).finish(2).err
