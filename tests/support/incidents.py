"""Runs tests/jobs/incidents.py, and keeps what a user could see of it, live and afterwards."""

import contextlib
import io
import json
import re
import socket
from types import SimpleNamespace

from otel_train.cli import main
from tests.support.processes import ROOT, eventually, fresh_node, get

SCRIPT = ROOT / "tests" / "jobs" / "incidents.py"
HOST = socket.gethostname()


def output_of(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main(list(map(str, words))) == 0
    return out.getvalue()


def why(*places):
    """The accounts by run id."""
    return {run["run_id"]: run for run in json.loads(output_of("why", "--json", *places))["runs"]}


def frame(function, text, script=SCRIPT):
    """How a sentence names the first line of that function that holds the text."""
    lines = script.read_text().splitlines()
    start = next(n for n, line in enumerate(lines) if line.lstrip().startswith(f"def {function}("))
    number = next(n for n, line in enumerate(lines[start:], start + 1) if text in line)
    return f"`{function}` ({script.name}:{number})"


def without_times(sentence):
    sentence = re.sub(r"(all_reduce|broadcast|pid) \d+", r"\1 N", sentence)
    return re.sub(r"\b[\d.]+ (ms|s|min)\b", "T", sentence).replace(f"on {HOST}", "on H")


def sentences(wait):
    """For each hang. `wait` is the call in which a host stops to wait for the gradients."""
    on_gpu = wait == ".item()"
    gradients = frame("log_loss" if on_gpu else "train", wait)
    metrics = frame("average_metrics", wait if on_gpu else "all_reduce")
    seed = frame("share_seed", wait if on_gpu else "broadcast")
    waiting = "The other 2 ranks wait for it in all_reduce N."
    each_other = "They have waited for each other for T."
    return {
        "sleep": f"Rank 1 on H has been in {frame('read_shard', 'sleep')} for T. {waiting}",
        "worker": "Rank 1 on H has been waiting for a DataLoader worker (pid N) for T. "
        f"The worker is in {frame('decode_image', 'sleep')}. {waiting}",
        "gil": f"Rank 1 on H has been in {frame('tokenize', 'sleep')} for T, with the GIL held. "
        f"{waiting}",
        "skipped": f"Rank 1 on H went into all_reduce N in {gradients}, while the other 2 ranks "
        f"went into all_reduce N in {metrics}. {each_other}",
        "different": f"Rank 1 on H called broadcast N in {seed}, while the other 2 ranks called "
        f"all_reduce N in {metrics}. {each_other}",
        "gpu": "Rank 1 on H has been stuck on the GPU, in the forward pass, for T. "
        f"The host is ahead of it, in {gradients}. {waiting}",
    }


def staged(stalling, others, **variables):
    """Every rank of the `stalling` cases must have stalled before anything is looked at."""
    with fresh_node() as node:
        job = node.torchrun(
            3, SCRIPT, node.directory, *stalling, *others, **node.variables, **variables
        )

        def stalls():
            assert job.poll() is None, job.err
            scrape = node.scrape()
            found = [scrape.select("train_incident_info", run_id=case) for case in stalling]
            ended = scrape.select("train_incident_info", run_id="exception", rank=1)
            return ended and all(len(ranks) == 3 for ranks in found) and scrape

        scrape = eventually(stalls, 300)
        if "queue" in stalling:
            log = node.directory / "logs/queue/rank-2.jsonl"
            eventually(lambda: '"device_is_silent":true' in log.read_text())
        seen = SimpleNamespace(scrape=scrape, live=why(node.url))
        seen.incidents = get(node.url.replace("metrics", "incidents"))
        seen.text, seen.top = output_of("why", node.url), output_of("top", "--once", node.url)
        (node.directory / "killed").touch()
        job.finish(1)
        logs = [node.directory / f"logs/killed/rank-{rank}.jsonl" for rank in range(3)]
        eventually(lambda: all('"type":"end"' in log.read_text() for log in logs))
        node.scrape_when(
            lambda s: (
                not any(s.by_rank("train_run_state", run_id="sleep", state="running").values())
            )
        )
        seen.live["killed"] = why(node.url)["killed"]
        seen.logged, seen.logged_text = (
            why(node.directory / "logs"),
            output_of("why", node.directory / "logs"),
        )
        seen.last_scrape, seen.stderr = node.scrape(), job.err
        seen.rows = {
            (path.parent.name, int(path.stem[5:])): list(
                map(json.loads, path.read_text().splitlines())
            )
            for path in node.directory.glob("logs/*/*.jsonl")
        }
        return seen
