import json
import socket

import pytest

import otel_train
from tests.support.models import Gpt
from tests.support.processes import eventually, free_port, get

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
    scrape = node.scrape()
    assert (scrape.states(), scrape.value("train_device_ooms_total")) == ({0: "failed"}, 1)
    sidecar.finish(0, seconds=30)


def test_it_takes_over_from_ranks_that_got_there_first(node):
    otel_train.instrument(Gpt())
    node.scrape()
    sidecar = node.python(*SERVE, OTEL_TRAIN_LINGER=0)
    eventually(lambda: servers(node) == [sidecar.pid])
    assert node.scrape().states() == {0: "running"}


def test_a_port_in_use_or_a_second_sidecar_is_an_error(node):
    with socket.create_server(("127.0.0.1", node.port)):
        assert f"cannot serve on localhost:{node.port}" in node.python(*SERVE).finish(2).err
    node.python(*SERVE)
    eventually(lambda: get(node.url.replace("metrics", "healthz")))
    assert "another `otel-train serve`" in node.python(*SERVE).finish(2).err
