"""What `serve` leaves behind, and what `why` makes of it."""

import gzip
import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from otel_train.cli import incident_lines, main
from otel_train.core.evidence import Crash, Raised, Stall
from otel_train.core.incidents import Incident
from otel_train.core.rank_state import RankState
from otel_train.core.stacks import Frame
from tests.support import fleet
from tests.support.incidents import HOST, why
from tests.support.processes import eventually, get

BEGAN, STEPPED = 1.8e9, 1.8e9 + 240
PLACE = Frame("data.py", 88, "read_shard")
HANG = "Rank 1 on pod-1 was in `read_shard` (data.py:88) for 5 min. The other 2 ranks waited"
SERVE = """
import sys
from otel_train.cli import chronicle, main
chronicle.TERMINATION_LOG = sys.argv[1]
{}
sys.exit(main(["serve"]))
"""
CRASH = "otel_train.instrument(model, run_id={!r}); train(2); raise KeyError('private')"


def printed(number, seconds, state="running", *incidents, clock=0):
    """The lines of one of three ranks, this long after its last step."""
    rank = fleet.Rank(number, 3, BEGAN + clock, f"pod-{number}", "job", pp=1)
    rank.advance(STEPPED + clock)
    rank.state, now = state, STEPPED + clock + seconds
    own = [incident.shifted(clock) for incident in incidents]
    return [
        line for _, line in incident_lines.lines_of(RankState(rank.snapshot(now), own, None, now))
    ]


def stall(waits, **fields):
    evidence = Stall(waits_for_ranks=waits)
    return Incident("stall", 120, "Stalled.", STEPPED, evidence, PLACE, id="1", **fields)


def crash(seconds, **fields):
    evidence = Crash(fatal=True, exception=Raised(type="KeyError"), **fields)
    return Incident("crash", 120, "Failed.", STEPPED + seconds, evidence, PLACE, id="2")


def hang(clocks=(0, 0, 0)):
    return [
        line
        for seconds, state in ((10, "running"), (300, "stopped"))
        for n in range(3)
        for line in printed(n, seconds, state, stall(n != 1), clock=clocks[n])
    ]


def account(tmp_path, lines):
    (tmp_path / "pods.log").write_text("\n".join(lines))
    return why(tmp_path / "pods.log")["job"]


@pytest.mark.parametrize(
    "saved",
    [
        lambda lines: "\n".join(reversed(lines * 2)).encode(),
        lambda lines: "".join(
            f'[pod/job-0/otel-train] 2027-01-15T08:00:00.1Z {line}\n{{"loss": 1}}\nstep 3\n'
            for line in lines
        ).encode(),
        lambda lines: "".join(f"3: 40%| {{'loss': 2}}{line}\n" for line in lines).encode(),
        lambda lines: "\n".join(json.dumps(json.loads(x), sort_keys=True) for x in lines).encode(),
        lambda lines: "\r\n".join(lines).encode("utf-16"),
        lambda lines: gzip.compress("\n".join(lines).encode("utf-8-sig")),
    ],
    ids=["twice and reversed", "kubectl", "srun", "sorted keys", "PowerShell", "gzip"],
)
def test_lines_as_they_are_saved(tmp_path, saved):
    (tmp_path / "saved").write_bytes(saved(hang()))
    assert why(tmp_path / "saved")["job"]["verdict"].startswith(HANG)


def test_clocks_that_differ(tmp_path):
    assert account(tmp_path, hang((3600, -90, 0)))["verdict"].startswith(HANG)
    failures = [(0, 9, -3600), (1, 0, 90), (2, 20, 0)]
    lines = [x for n, at, c in failures for x in printed(n, at, "failed", crash(at), clock=c)]
    assert "The first was rank 1 on pod-1." in account(tmp_path, lines)["verdict"]


def test_the_last_version_of_an_incident_holds(tmp_path):
    over = [
        x for n in range(3) for x in printed(n, 99, "running", stall(n != 1, ended_at=STEPPED + 30))
    ]
    run = account(tmp_path, [*over, *hang()[:6]])
    assert run["verdict"] == "The run reached step 120 or more, and no end of it is known."
    assert (run["findings"][0]["section"], run["findings"][0]["ranks"]) == ("past", [1])


@pytest.mark.parametrize(
    ("last", "blamed", "words"),
    [
        (printed(2, 0, "stopped"), [2], "Rank 2 on pod-2 was stopped after step 120."),
        (printed(2, -200), [], "Nothing has come from rank 2 on pod-2 lately, so look there."),
        ([], [], "Nothing is known of rank 2, so look there."),
    ],
)
def test_ranks_that_lost_a_peer_are_not_blamed(tmp_path, last, blamed, words):
    lines = [x for n in range(2) for x in printed(n, 1, "failed", crash(1, from_peer=True))]
    run = account(tmp_path, lines + last)
    assert (run["ranks"], words in run["verdict"]) == (blamed, True), run["verdict"]


def test_lines_that_are_cut_short_or_not_there(tmp_path, capsys):
    (path := tmp_path / "pods.log").write_text("\n".join([*hang(), hang()[0][:80]]))
    assert main(["why", str(path)]) == 0
    assert "leaves out 1 line of `serve`" in capsys.readouterr().err
    path.write_text("step 1\n")
    assert main(["why", str(path)]) == 2
    assert "is no run log, and has no line of `otel-train serve`" in capsys.readouterr().err


def sidecar(node, message, first=""):
    process = node.python("-c", SERVE.format(first), message, OTEL_TRAIN_LINGER=0)
    eventually(node.scrape)
    return process


def test_a_crash_outlives_the_pod(node, tmp_path):
    (message := tmp_path / "termination-log").touch()
    server = sidecar(node, message)
    node.script(CRASH.format("job"), RANK=1, WORLD_SIZE=4).finish(1)
    server.wait_for('"state": "failed"')
    shown = eventually(lambda: json.loads(get(node.url.replace("metrics", "incidents"))))
    server.terminate()
    lines = list(map(json.loads, server.finish().out.splitlines()))
    [line] = [line for line in lines if "kind" in line]
    assert (line.pop("otel_train"), line.pop("process").keys() < shown["processes"][0].keys()) == (
        1,
        True,
    )
    assert [line] == shown["incidents"]
    command = [sys.executable, "-m", "otel_train", "why", "--check", "-"]
    asked = subprocess.run(command, input=server.out, capture_output=True, text=True)
    verdict = asked.stdout.splitlines()[1]
    assert verdict.startswith(f"Rank 1 on {HOST} failed with KeyError in `<module>` (train.py:")
    assert asked.returncode == 1
    assert message.read_text() == f"job, as seen from rank 1 of 4: {verdict}"
    assert "private" not in server.out


FULL_PIPE = """
import os
reader, writer = os.pipe()
os.set_blocking(writer, False)
os.write(writer, bytes(1 << 20))
os.set_blocking(writer, True)
os.dup2(writer, 1)
"""


@pytest.mark.parametrize(
    "stdout", [FULL_PIPE, FULL_PIPE + "os.close(reader)"], ids=["full", "closed"]
)
def test_a_stdout_that_takes_nothing_stops_nothing(node, tmp_path, stdout):
    (message := tmp_path / "termination-log").write_text("x" * 5000)
    server = sidecar(node, message, f"{stdout}\nchronicle._LAST_LINES_SECONDS = 0.3")
    many = "for n in range(40): otel_train.instrument(model, run_id=f'{n}' + 'é' * 50).close()"
    node.script(many).finish()
    node.scrape_when(lambda s: len(s.select("train_run_start_time_seconds")) == 40)
    server.terminate()
    assert "Traceback" not in server.finish().err
    assert message.read_text().startswith(f"39{'é' * 50}: The run has finished.\n38é")
    assert 4095 <= len(message.read_bytes()) <= 4096


def test_no_termination_log_is_made(node, tmp_path):
    (server := sidecar(node, tmp_path / "termination-log")).terminate()
    assert (server.finish().out, os.listdir(tmp_path)) == ("", [])


@pytest.mark.parametrize(("gap", "has_first"), [(0.3, False), (5, True)])
def test_of_ranks_that_are_killed_together_none_is_called_the_first(tmp_path, gap, has_first):
    def kill(at):
        return replace(crash(at), evidence=Crash(fatal=True, lost=True), place=None)

    lines = [x for n in range(3) for x in printed(n, n * gap, "lost", kill(n * gap))]
    verdict = account(tmp_path, lines)["verdict"]
    assert "killed or crashed" in verdict
    assert ("The first was rank 0" in verdict) == has_first
