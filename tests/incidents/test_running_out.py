"""What `why` says of a host's resource that runs out, in real jobs and in made-up ones."""

import json
import re
from dataclasses import replace

import pytest

from otel_train.core.rank_state import RankState
from otel_train.incidents.account import account_of
from otel_train.incidents.run_state import RunState
from tests.support import fleet
from tests.support.incidents import HOST, why
from tests.support.processes import ROOT, eventually, fresh_node

MIB = 2**20
JOB = ROOT / "tests" / "jobs" / "running_out.py"
CASES = ("graphs", "copies", "files", "disk", "healthy")


@pytest.fixture(scope="module")
def seen():
    """By case: the accounts from the endpoint and the log while it runs, and the one after it."""
    with fresh_node() as node:
        logs, found = node.directory / "logs", {case: [] for case in CASES}
        jobs = {case: node.forked(JOB, node.directory, case, **node.variables) for case in CASES}
        for case in CASES[:-1]:
            jobs[case].wait_for("warned")
        for case in CASES[:-1]:
            for place in (node.url, logs / case):

                def warning(case=case, place=place):
                    account = why(place)[case]
                    return "running out" in account["verdict"] and account

                found[case].append(eventually(warning))
        (node.directory / "go on").touch()
        for job in jobs.values():
            job.wait(100)
        eventually(lambda: "crash" in (logs / "graphs/rank-0.jsonl").read_text())
        for case, account in why(logs).items():
            found[case].append(account)
        lines = (logs / "healthy/rank-0.jsonl").read_text().splitlines()
        return found, [row for row in map(json.loads, lines) if row["type"] in ("sample", "end")]


@pytest.mark.parametrize(
    ("case", "what", "grows", "mend"),
    [
        ("graphs", "host memory", "The process memory", ".item()"),
        ("copies", "host memory", "The private memory of the DataLoader workers", "NumPy"),
        ("files", "file descriptors", "The number of open files grows", "ulimit"),
        ("disk", "disk space for checkpoints", "with each checkpoint", "Delete old"),
    ],
)
@pytest.mark.accuses("leak")
def test_it_is_foreseen_and_told_after_the_end(seen, case, what, grows, mend):
    *before, after = seen[0][case]
    who = "The process" if case == "files" else f"Node {HOST}"
    for account in before:
        assert f"{who} is running out of {what}" in account["verdict"]
        assert grows in account["verdict"] and not account["healthy"]
        assert re.search(r"it runs out in [\d.]+ (s|min)\.$", account["verdict"])
        assert mend in account["findings"][0]["advice"]
    [past] = [finding for finding in after["findings"] if "was running out" in finding["sentence"]]
    assert (past["section"], after["findings"][0]["kind"]) == ("past", "crash")
    assert grows.replace("grows", "grew") in past["sentence"]
    if case != "disk":
        assert f"It had been running out of {what}" in after["verdict"]


def test_a_job_that_rotates_its_checkpoints_and_fills_a_cache_is_told_nothing(seen):
    [account], samples = seen[0]["healthy"], seen[1]
    assert account["healthy"] and "running out" not in json.dumps(account)
    assert not [row["resource_seconds_left"] for row in samples if "resource_seconds_left" in row]
    assert len(samples[-1]["resource_used_ratios"]) == 4


def account(*figures, **shared):
    """Of four running ranks on two hosts. The first of them get these figures."""
    states = []
    for rank, own in zip(fleet.job(4, 0.0), [*figures, {}, {}, {}, {}], strict=False):
        rank.advance(100)
        states.append(RankState(replace(rank.snapshot(100), **shared, **own), seen_at=100))
    return account_of(RunState("llama", states))


FIRST = {"resource_used_ratios": {"memory": 0.6}, "host_available_bytes": 6000 * MIB}
RUNS_OUT = "Node node-0 is running out of host memory, with 60% in use."


def falling(seconds, **rates):
    return FIRST | {"resource_seconds_left": {"memory": seconds}, "host_memory_growth": rates}


@pytest.mark.parametrize("first", [FIRST, falling(600, other=10 * MIB)], ids=["unseen", "seen"])
def test_the_rank_that_grows_is_named_and_not_the_one_that_reports_for_the_host(first):
    verdict = account(first, {"host_memory_growth": {"process": 10 * MIB}}).verdict
    grows = "The process memory of rank 1 grows by 10.0 MiB a second."
    assert verdict == (f"{RUNS_OUT} {grows} At that pace, it runs out in 10 min.", False, (1,))


@pytest.mark.parametrize(("seconds", "healthy"), [(300, False), (3000, True)])
def test_growth_of_other_programs_is_put_on_no_rank(seconds, healthy):
    found = account(falling(seconds, other=20 * MIB), {"host_memory_growth": {"process": MIB}})
    [finding] = [finding for finding in found.findings if finding.kind == "host_memory"]
    assert "Something other than the ranks and their DataLoader workers grows" in finding.sentence
    assert (finding.ranks, found.verdict.healthy) == ((), healthy)


def test_growth_in_the_first_pass_is_a_note_unless_all_the_ranks_together_will_not_fit():
    cache = {"host_memory_growth": {"process": 10 * MIB}, "first_pass_seconds_left": 400}
    alone = account(FIRST | cache)
    assert alone.verdict.healthy and "may be a cache that fills" in alone.findings[-1].sentence
    assert account(FIRST | cache, cache).verdict.ranks == (0, 1)


def test_growth_in_a_pass_of_unknown_length_is_a_note_until_it_has_a_time_left():
    cache = {"host_memory_growth": {"workers": 10 * MIB}}
    found = account(FIRST | cache, cache)
    assert found.verdict.healthy and "that pass is not known" in found.findings[-1].sentence
    assert account(falling(300, workers=10 * MIB), cache).verdict.ranks == (0, 1)


def test_nothing_is_said_of_what_lasts_until_the_target_step():
    assert not account(falling(600, process=10 * MIB), target_steps=100).findings


def test_a_checkpoint_that_will_not_fit_is_foreseen_without_any_growth():
    full = {"resource_used_ratios": {"checkpoint_disk": 0.7}, "checkpoint_room": 0}
    assert account(full).verdict.sentence == (
        "The checkpoints' disk on node-0 is 70% full, and the next checkpoint will not fit beside "
        "the last."
    )


def test_shared_memory_that_grows_on_every_node_is_one_finding():
    shared = {
        "resource_used_ratios": {"shared_memory": 0.5},
        "resource_seconds_left": {"shared_memory": 90},
    }
    [finding] = account(shared, {}, shared).findings
    assert finding.sentence == (
        "Node node-0 is running out of shared memory (/dev/shm), with 50% in use. At that pace, it "
        "runs out in 90 s. The same goes for 1 other node."
    )
