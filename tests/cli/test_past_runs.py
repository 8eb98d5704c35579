"""The node's record, and what `why` makes of it."""

import errno
import json
import os
import re
import shutil
import signal
import socket
import stat
import time

import pytest

import otel_train
from otel_train.cli import main
from otel_train.export import directory, node_record
from otel_train.export.lease import EndpointLease, has_holder
from otel_train.export.rank_files import RankFile
from tests.support.incidents import output_of, why
from tests.support.models import Gpt, train
from tests.support.processes import ROOT, eventually, get

SAMPLE = ROOT / "tests" / "data" / "node-record-format-1"
HOUR, DAY = 3600, 86_400


def age(path, seconds):
    """Make a rank's file as it would be that much later."""
    document = json.loads(path.read_text())
    document["written"] -= seconds
    for name in ("start_time", "published_time"):
        document["snapshot"][name] -= seconds
    path.write_text(json.dumps(document))


def ended(run_id, ago=HOUR, rank=0, days=7, job="job", state="finished", **figures):
    """Leave the files of a rank whose endpoint has gone."""
    directory.prepare(folder := directory.users_directory() / job)
    file, now = RankFile(folder), time.time()
    file.keep_days = days
    labels = {"run_id": run_id, "rank": str(rank), "host": "h"}
    times = {"start_time": now - 10, "published_time": now}
    file.write(otel_train.Snapshot(labels, state=state, **{"global_step": 5, **times, **figures}))
    file.release()
    age(file.path, ago)
    return file.path


def record():
    return directory.users_directory() / "ended"


def remembered(capsys):
    assert main(["why", "--run", "unknown"]) == 2
    return re.findall(r"(?m)^  (\S+) +ended ", capsys.readouterr().err)


def test_a_job_that_was_killed_along_with_its_endpoint_is_explained_in_the_morning(node, tmp_path):
    source = """
        otel_train.instrument(model, run_id="night")
        train(30)
        time.sleep(100)
    """
    job = node.script(source, cwd=tmp_path, HOME=tmp_path, OTEL_TRAIN_KEEP_DAYS=1.5)
    node.scrape_when(lambda scrape: scrape.value("train_steps_total") == 30)
    os.kill(node.endpoint_pid(), signal.SIGSTOP)  # or the rank would start another
    job.kill()
    job.wait()
    os.kill(node.endpoint_pid(), signal.SIGKILL)
    [path] = node.directory.rglob("rank-*.json")
    eventually(lambda: not has_holder(path.parent))
    age(path, 8 * HOUR)

    # The next job's endpoint takes it into the record, and does not show it.
    with otel_train.instrument(model := Gpt(), run_id="day"):
        train(model, 2)
        eventually(lambda: not path.exists())
        node.scrape_when(lambda scrape: scrape.value("train_steps_total") == 2)
        for route in ("", "metrics", "incidents"):
            assert "night" not in get(node.url.replace("metrics", route))
        assert list(why()) == ["day"] and "ended_at" not in why()["day"]
    [kept] = record().iterdir()
    assert [stat.S_IMODE(p.stat().st_mode) for p in (record(), kept)] == [0o700, 0o600]
    assert f"-{36 * HOUR}s-" in kept.name and not list(tmp_path.iterdir())

    told = output_of("why", "--run", "night")
    assert told.startswith("This is a past run. It ended 8.0 h ago, on ")
    [crash] = [f for f in why("--run", "night")["night"]["findings"] if f["kind"] == "crash"]
    assert (crash["global_step"], crash["pid"], crash["evidence"]["lost"]) == (30, job.pid, True)
    assert [(name, run["healthy"]) for name, run in why().items()] == [("day", True)]


def test_the_newest_run_is_the_default_and_an_unknown_id_lists_them_all(node, capsys):
    assert main(["why"]) == 2
    assert "This node has no record of a past run either." in capsys.readouterr().err
    odd = "../[red]é\x1b[2J"
    for run_id, hours in (("old", 30), (odd, 2), ("older", 50)):
        ended(run_id, hours * HOUR, job=f"job{hours}")
    assert list(why()) == [odd] and list(why("--run", "old")) == ["old"]
    assert remembered(capsys) == [r"../[red]é\x1b[2J", "old", "older"]
    assert not list(node.directory.rglob("rank-*")) and len(list(record().iterdir())) == 3


def test_a_running_job_without_a_known_endpoint_comes_before_any_past_run(node, monkeypatch):
    monkeypatch.setattr("otel_train.cli.endpoints.READING_SECONDS", 0)
    ended("past")
    file = RankFile(directory.users_directory() / "job")
    file.write(otel_train.Snapshot({"run_id": "live", "rank": "0"}, start_time=time.time()))
    assert list(why()) == ["live"] and "past run" not in output_of("why", "--run", "live")
    file.release()


def test_the_ranks_of_an_endpoint_that_is_up_are_left_to_it(node):
    path = ended("r")
    lease = EndpointLease.take(path.parent)
    assert list(why()) == ["r"] and path.exists()
    lease.release()


def test_a_run_that_comes_back_with_other_ranks_is_not_blamed_for_the_old_ones(node):
    ended("r", 2 * DAY, rank=1, state="failed")
    ended("r", DAY, rank=0)
    [run] = why().values()
    assert (run["verdict"], run["healthy"]) == ("The run finished at step 5.", True)
    assert run["findings"][0]["sentence"].startswith("Before a restart, ")


def test_each_run_is_kept_for_the_days_that_it_asked_for(node, capsys, monkeypatch):
    for run_id, ago, days in [("a", 6, 7), ("b", 8, 7), ("c", 20, 30), ("off", 0.01, 0)]:
        ended(run_id, ago * DAY, days=days)
    assert remembered(capsys) == ["a", "c"]
    later = time.time() + 2 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    assert remembered(capsys) == ["c"] and len(list(node.directory.rglob("*.json"))) == 1


def test_it_can_be_turned_off(node, monkeypatch, capsys):
    monkeypatch.setenv("OTEL_TRAIN_KEEP_DAYS", "0")
    ended("before")
    with otel_train.instrument(model := Gpt(), run_id="off"):
        train(model, 2)
    assert remembered(capsys) == ["before"]
    assert list(why()) == ["off"]  # for as long as the endpoint shows it


def test_fifty_runs_are_kept_and_four_starts_of_each(node, capsys):
    for number in range(52):
        ended(f"r{number}", (number + 2) * HOUR)
    for start in range(9):
        ended("loop", HOUR + 20 * start, state="failed")
    assert remembered(capsys) == ["loop", *(f"r{number}" for number in range(49))]
    assert len(list(record().iterdir())) == 49 + 4


def test_the_oldest_runs_go_whole_to_keep_the_size(node, capsys, monkeypatch):
    monkeypatch.setattr(node_record, "MAX_BYTES", 55_000)
    for number in range(4):
        for rank in range(2):
            ended(f"r{number}", (number + 1) * HOUR, rank, custom={"x" * 10_000: 1})
    assert remembered(capsys) == ["r0", "r1"] and len(list(record().iterdir())) == 4


def test_a_full_disk_costs_a_message_and_loses_nothing(node, capsys, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = ended("r")
    with monkeypatch.context() as full:
        full.setattr(directory, "_write_new", refuse)
        assert "The run finished at step 5." in output_of("why")
    assert "(No space left on device), so its files stay" in capsys.readouterr().err
    assert list(why()) == ["r"] and not path.exists() and len(list(record().iterdir())) == 1


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda text: text[:100], "is damaged, and is left out"),
        (lambda text: "[" * 100_000, "is damaged, and is left out"),
        (lambda text: text.replace('"rank":"0"', '"rank":"x"'), "is damaged"),
        (lambda text: text.replace('"incidents":[]', '"incidents":[7]'), "is damaged"),
        (lambda text: text.replace('"format":1', '"format":2'), "in format 2, and this otel-train"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_and_hides_no_other_run(node, capsys, change, words):
    ended("good", 2 * HOUR), ended("bad"), why()
    path = max(record().iterdir(), key=lambda path: path.stat().st_mtime)
    path.write_text(change(path.read_text()))
    assert "good" in output_of("why")
    assert words in (err := capsys.readouterr().err) and err.count(str(path)) == 1
    assert main(["why", "--run", "bad"]) == 2 and words in capsys.readouterr().err
    assert path.exists()


def test_no_link_is_followed(node, tmp_path, capsys):
    ended("r"), why()
    [path] = record().iterdir()
    elsewhere = shutil.move(record(), tmp_path / "elsewhere")
    record().symlink_to(elsewhere)
    ended("next", 2 * HOUR)
    assert "next" in output_of("why") and os.listdir(elsewhere) == [path.name]
    assert "is no private directory of yours" in capsys.readouterr().err

    record().unlink()
    record().mkdir(0o700)
    path.symlink_to(elsewhere / path.name)
    assert list(why()) == ["next"]


@pytest.mark.accuses("bug")
def test_a_record_of_format_1_opens_whole(node):
    """Of two real ranks that never cleared their gradients, until rank 1 raised an error."""
    directory.prepare(record())
    for path in SAMPLE.iterdir():
        shutil.copyfile(path, record() / path.name)
    answer = json.loads(output_of("why", "--json", "--run", "llama"))
    [run] = answer["runs"]
    crash, bug = run["findings"][:2]
    assert (answer["problems"], run["world_size"], run["missing_ranks"]) == ([], 2, [])
    assert (run["ranks"], crash["affected_ranks"], crash["global_step"]) == ([1], [0], 30)
    assert (crash["details"], crash["place"]["line"]) == (["KeyError: 'input_ids'"], 22)
    assert (bug["kind"], bug["ranks"]) == ("bug", [0, 1])
    assert run["budget"]["data"] == pytest.approx(0.1, rel=0.1)  # each batch slept that long
    assert run["ended_at"].startswith("2027-01-01T")


@pytest.mark.parametrize(
    ("name", "words", "is_looked_up"),
    [
        ("logs", "logs does not exist.", False),
        ("outputs", "There is no file or folder 'outputs', and no host of that name.", True),
    ],
)
def test_a_folder_that_is_not_there_is_called_one(
    tmp_path, monkeypatch, capsys, name, words, is_looked_up
):
    asked = []

    def look_up(host, *_, **__):
        asked.append(host)
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.chdir(tmp_path)
    assert main(["why", name]) == 2
    assert (capsys.readouterr().err, bool(asked)) == (f"otel-train why: {words}\n", is_looked_up)
