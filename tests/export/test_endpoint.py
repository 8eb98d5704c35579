import os
import socket
import stat
import sys
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

import otel_train
from otel_train.export import helper_process, rank_files
from otel_train.export import scrape as serving
from tests.support import fleet
from tests.support.models import Gpt, clean, train
from tests.support.processes import Scrape, eventually, get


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
    assert len(scrape.samples) <= 130
    assert get(node.url.replace("metrics", "healthz")) == "ok\n"
    with pytest.raises(urllib.error.HTTPError, match="404"):
        get(node.url + "/../secret")
    assert node.endpoint_pid() != os.getpid()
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


def test_the_last_jobs_endpoint_gives_its_port_to_the_next_job(node, monkeypatch):
    otel_train.instrument(Gpt(), run_id="old").close()
    node.scrape()
    monkeypatch.setenv("SLURM_JOB_ID", "2")
    otel_train.instrument(Gpt(), run_id="new", linger=0)
    assert [s.labels["run_id"] for s in node.scrape().select("train_run_info")] == ["new"]


@pytest.mark.parametrize("fault", ["no interpreter", "crash at start"])
def test_where_no_endpoint_can_be_started_the_rank_serves(node, monkeypatch, fault):
    if fault == "no interpreter":
        monkeypatch.setattr(sys, "executable", "/nonexistent/python")
    else:
        monkeypatch.setattr(helper_process, "_BOOTSTRAP", "raise SystemExit")
    model = Gpt()
    otel_train.instrument(model, linger=0)
    train(model, 2)
    assert node.scrape_when(stepped(2)).states() == {0: "running"}
    assert node.endpoint_pid() == os.getpid()


def test_an_ended_rank_is_shown_for_two_minutes(tmp_path, monkeypatch):
    file = rank_files.RankFile(tmp_path)
    file.write(otel_train.Snapshot({"run_id": "a", "rank": "0"}, state="finished"))
    file.release()
    reader, now, shown = rank_files.RankReader(tmp_path), time.monotonic(), []
    for later in (100, 121):
        monkeypatch.setattr(time, "monotonic", lambda later=later: now + later)
        shown.append(len(reader.read()))
    assert (shown, list(tmp_path.iterdir())) == ([1, 0], [])


def test_scrapes_that_queue_behind_a_slow_one_share_one_rendering_that_is_not_stale(
    tmp_path, monkeypatch
):
    file, rank, renderings = rank_files.RankFile(tmp_path), fleet.job(1, 0.0, pp=1)[0], []
    file.write(rank.snapshot(0))
    server = serving.ScrapeServer(socket.create_server(("127.0.0.1", 0)), tmp_path)
    released, asked = threading.Event(), []

    def slowly(data, render=serving.exposition):
        renderings.append(None)
        released.wait()
        return render(data)

    def clock():
        now = time.monotonic()
        asked.append(now)
        return now

    monkeypatch.setattr(serving, "exposition", slowly)
    monkeypatch.setattr(serving, "time", SimpleNamespace(monotonic=clock))
    with server, ThreadPoolExecutor(11) as pool:
        try:
            pool.submit(server.render)
            eventually(lambda: renderings)
            rank.advance(20)
            file.write(rank.snapshot(20))
            queued = [pool.submit(server.render) for _ in range(10)]
            eventually(lambda: len(asked) == 11)
        finally:
            released.set()
        bodies = [Scrape(future.result()[0].decode()) for future in queued]
    assert [body.value("train_steps_total") for body in bodies] == [10] * 10
    assert len(renderings) == 2
