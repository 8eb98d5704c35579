import json
import os
import signal
import socket
import stat
import sys
import time
import urllib.error

import pytest

import otel_train
from otel_train.export import node as node_export
from otel_train.export import rank_files
from tests.support.models import Gpt, clean, train
from tests.support.processes import Scrape, eventually, get


def helper_pid(node):
    def published():
        return [json.loads(p.read_text()).get("pid") for p in node.directory.rglob("*.address")]

    return eventually(lambda: next(filter(None, published()), None))


def stepped(count):
    return lambda scrape: scrape.value("train_steps_total") == count


def test_a_run_is_served_by_a_process_of_its_own_from_a_private_directory(node, capfd):
    model = Gpt()
    run = otel_train.instrument(model, labels={"team": "speech"})
    losses = train(model, 3)
    scrape = node.scrape_when(stepped(3))
    assert (
        scrape.value("train_loss", team="speech", rank=0, dp_rank=0, pp_rank=0, tp_rank=0)
        == losses[-1]
    )
    assert len(scrape.samples) <= 100
    assert get(node.url.replace("metrics", "healthz")) == "ok\n"
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(node.url + "/../secret")
    assert helper_pid(node) != os.getpid()
    assert {stat.S_IMODE(p.stat().st_mode) for p in node.directory.rglob("*")} == {0o700, 0o600}
    run.close()
    assert capfd.readouterr().err.count(f"http://localhost:{node.port}/metrics") == 1
    assert clean(run).state == "finished"


def test_two_like_jobs_share_one_endpoint(node, caplog):
    for name in "ab":
        otel_train.instrument(Gpt(), run_id=name)
    assert {s.labels["run_id"] for s in node.scrape().select("train_run_info")} == {"a", "b"}
    assert not caplog.messages


def test_a_restarted_rank_replaces_its_old_self(node):
    model = Gpt()
    for steps in (3, 1):
        with otel_train.instrument(model, run_id="same"):
            train(model, steps)
        assert node.scrape().by_rank("train_steps_total") == {0: steps}


def test_a_held_port_gives_the_next_free_one_and_a_warning_naming_both(node, caplog):
    with socket.create_server(("127.0.0.1", node.port)):
        otel_train.instrument(Gpt())
        (message,) = caplog.messages
        port = int(message.rstrip(".").split()[-1])
        assert f"port {node.port} is in use" in message
        assert Scrape(get(f"http://127.0.0.1:{port}/metrics")).states() == {0: "running"}


def test_the_last_jobs_endpoint_gives_its_port_to_the_next_job(node, monkeypatch):
    otel_train.instrument(Gpt(), run_id="old").close()
    node.scrape()
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    otel_train.instrument(Gpt(), run_id="new", linger=0)
    assert [s.labels["run_id"] for s in node.scrape().select("train_run_info")] == ["new"]


def test_a_killed_endpoint_comes_back_on_the_same_port(node):
    run = otel_train.instrument(Gpt())
    os.kill(first := helper_pid(node), signal.SIGKILL)
    eventually(lambda: helper_pid(node) != first)
    assert node.scrape().states() == {0: "running"}
    assert run.snapshot().errors["export"] == 1


@pytest.mark.parametrize("fault", ["no interpreter", "crash at start"])
def test_where_no_endpoint_can_be_started_the_rank_serves(node, monkeypatch, fault):
    if fault == "no interpreter":
        monkeypatch.setattr(sys, "executable", "/nonexistent/python")
    else:
        monkeypatch.setattr(node_export, "_BOOTSTRAP", "raise SystemExit")
    model = Gpt()
    otel_train.instrument(model, linger=0)
    train(model, 2)
    assert node.scrape_when(stepped(2)).states() == {0: "running"}
    assert helper_pid(node) == os.getpid()


def test_damaged_files_hide_no_other_rank(node):
    otel_train.instrument(Gpt())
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
    assert node.scrape().states() == {0: "running"}


def test_an_ended_rank_is_shown_for_two_minutes(tmp_path, monkeypatch):
    file = rank_files.RankFile(tmp_path)
    file.write(otel_train.Snapshot({"run_id": "a", "rank": "0"}, state="finished"))
    file.release()
    reader, now, shown = rank_files.RankReader(tmp_path), time.monotonic(), []
    for later in (100, 121):
        monkeypatch.setattr(time, "monotonic", lambda later=later: now + later)
        shown.append(len(reader.read()))
    assert (shown, list(tmp_path.iterdir())) == ([1, 0], [])
