import contextlib
import errno
import json
import os
import shutil
import signal
import socket
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.collectors import Reply, http_collector
from tests.support.ports import free_port
from tests.support.processes import Scrape, eventually, get
from tests.support.trial import trial


def has_steps(node, count=8, seconds=90):
    return node.scrape_when(lambda scrape: scrape.value("train_steps_total") == count, seconds)


def test_a_killed_endpoint_is_back_on_its_port_within_5_s(node, caplog):
    with trial(caplog, "the endpoint had gone") as run:
        os.kill(first := node.endpoint_pid(), signal.SIGKILL)
        killed_at = time.monotonic()
        eventually(lambda: node.endpoint_pid() != first)
        has_steps(node)
        assert time.monotonic() - killed_at < 5
        assert run.snapshot().errors["export"] == 1


def test_a_port_that_is_taken_gives_the_next_free_one(node, caplog):
    with socket.create_server(("127.0.0.1", node.port)), trial(caplog, f"port {node.port} is in"):
        port = int(caplog.messages[0].rstrip(".").split()[-1])
        assert Scrape(get(f"http://127.0.0.1:{port}/metrics")).states() == {0: "running"}


def test_a_deleted_directory_is_made_again(node, caplog):
    with trial(caplog, ...):
        first = node.endpoint_pid()
        (private,) = node.directory.glob("otel-train-*")
        shutil.rmtree(private.rename(node.directory / "deleted"))
        eventually(lambda: node.endpoint_pid() != first)
        assert has_steps(node).states() == {0: "running"}
    # A write that was under way at that moment fails, and says so.
    said = [message for message in caplog.messages if "FileNotFoundError" not in message]
    assert ["the endpoint had gone" in message for message in said] == [True]


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC], ids=["read-only", "full"])
def test_a_directory_that_refuses_writes_for_a_while(node, caplog, monkeypatch, code):
    # At the system call: permissions do not bind root, and a mount needs it.
    def refusing(path, flags, *args, open_=os.open, **options):
        if flags & os.O_WRONLY and str(node.directory) in str(path):
            raise OSError(code, os.strerror(code))
        return open_(path, flags, *args, **options)

    with trial(caplog, os.strerror(code)) as run:
        node.endpoint_pid()
        with monkeypatch.context() as patch:
            patch.setattr(os, "open", refusing)
            eventually(lambda: run.snapshot().errors["export"] > 1)
    has_steps(node, 16)


@pytest.mark.parametrize("fault", ["another user's", "a link", "under a file"])
def test_a_directory_that_cannot_be_ours_is_not_used(node, caplog, monkeypatch, fault):
    private, elsewhere = node.directory / f"otel-train-{os.geteuid()}", node.directory / "elsewhere"
    elsewhere.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(node.directory))
    if fault == "under a file":
        private.touch()
        monkeypatch.setenv("OTEL_TRAIN_RUNTIME_DIR", str(private))
    elif fault == "a link":
        private.symlink_to(elsewhere)
    elif os.geteuid() == 0:
        os.chown(elsewhere := elsewhere.rename(private), 12345, 12345)
    else:
        pytest.skip("only root can give a directory away")
    with trial(caplog, "cannot use the runtime directory"):
        has_steps(node)
    assert not list(elsewhere.iterdir())


def plant_damaged_files(node):
    (good,) = node.directory.rglob("rank-*.json")
    document = json.loads(good.read_text())
    document["snapshot"]["labels"]["rank"] = "1"

    def changed(**fields):
        return json.dumps({**document, "snapshot": {**document["snapshot"], **fields}})

    damaged = [
        "",
        "[" * 100_000,
        json.dumps(document)[:-9],
        json.dumps({**document, "format": 2}),
        json.dumps(document) + " " * 2**21,
        changed(steps="many"),
        changed(steps=10**400),
        changed(state=["running"]),
        changed(custom={"\ud800": 1}),
        changed(labels={"run_id": "x", "rank": "1", "a b": "c"}),
    ]
    for index, text in enumerate(damaged):
        good.with_name(f"rank-{index}.json").write_text(text)
    (node.directory / "elsewhere").write_text(json.dumps(document))
    good.with_name("rank-link.json").symlink_to(node.directory / "elsewhere")
    os.mkfifo(good.with_name("rank-pipe.json"))


def test_damaged_files_hide_no_other_rank(node, caplog):
    with trial(caplog, "is damaged or of another version"):
        plant_damaged_files(node)
        assert has_steps(node).states() == {0: "running"}


def test_slow_many_and_oversized_requests_keep_no_scraper_out(node, caplog):
    def connect(data):
        client = clients.enter_context(socket.create_connection(("127.0.0.1", node.port), 20))
        with contextlib.suppress(ConnectionError):
            client.sendall(data)
        return client

    def answer(data):
        try:
            return connect(data).recv(12)
        except ConnectionError:
            return b""

    with contextlib.ExitStack() as clients, trial(caplog, None):
        has_steps(node)
        for _ in range(150):
            connect(b"GET /metrics HTTP/1.1\r\nX-Slow: ")
        assert answer(b"GET /" + b"a" * 2**20) in (b"HTTP/1.0 414", b"")
        assert answer(b"GET /metrics HTTP/1.1\r\n" + b"X: y\r\n" * 2**14) in (b"HTTP/1.0 431", b"")
        post = b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n"
        assert answer(post) == b"HTTP/1.0 501"
        with ThreadPoolExecutor(32) as pool:
            scrapes = list(pool.map(lambda _: node.scrape(), range(64)))
        assert {scrape.value("train_steps_total") for scrape in scrapes} == {8}


@pytest.mark.parametrize(
    ("fault", "protocol"),
    [(f, "http/protobuf") for f in ("down", "silent", "500")]
    + [("down", "grpc"), ("silent", "grpc")],
)
def test_a_collector_that_fails(node, caplog, monkeypatch, fault, protocol):
    broken = http_collector(answer=lambda _: Reply(500))
    with socket.create_server(("127.0.0.1", 0)) as silent, broken as (url, _):
        ports = {"down": free_port(), "silent": silent.getsockname()[1]}
        variables = {
            "OTEL_METRICS_EXPORTER": "prometheus,otlp",
            "OTEL_METRIC_EXPORT_INTERVAL": "100",
            "OTEL_EXPORTER_OTLP_ENDPOINT": url
            if fault == "500"
            else f"http://127.0.0.1:{ports[fault]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_TIMEOUT": "1",
            "no_proxy": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with trial(caplog, "an OTLP push failed") as run:
            eventually(lambda: run.snapshot().errors["export"])
            has_steps(node)
