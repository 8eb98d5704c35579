"""Each fault on gloo under torchrun. tests/cuda/test_incidents.py has the same on NCCL."""

import json
import sys

import pytest

from tests.support.incidents import HOST, SCRIPT, frame, sentences, staged, without_times

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a held GIL needs /proc")

STALLING = ["sleep", "worker", "gil", "skipped", "different"]


@pytest.fixture(scope="module")
def seen():
    return staged(STALLING, ["exception", "collate", "nan", "spike"])


def finding(account, kind):
    return next(finding for finding in account["findings"] if finding["kind"] == kind)


@pytest.mark.parametrize("case", STALLING)
def test_why_and_top_name_the_rank_and_function_of_a_hang(seen, case):
    account = seen.live[case]
    assert without_times(account["verdict"]) == sentences("loss.backward()")[case]
    hang = account["findings"][0]
    assert (hang["ranks"], hang["affected_ranks"], hang["host"]) == ([1], [0, 2], HOST)
    assert [group["ranks"] for group in hang["stacks"]] == [[1], [0, 2]]
    for shown in (seen.text, seen.top):
        assert sentences("loss.backward()")[case] in without_times(shown)
    logged = seen.logged[case]["findings"][0]
    assert (logged["ranks"], logged["place"]["line"]) == ([1], hang["place"]["line"])


def test_the_first_failure_is_told_from_those_that_followed(seen):
    for accounts in (seen.live, seen.logged):
        assert without_times(accounts["exception"]["verdict"]) == (
            f"Rank 1 on H failed with ValueError in {frame('check_batch', 'raise')}, after step 5. "
            "Ranks 0 and 2 on H failed only on losing touch with a peer."
        )
        killed = accounts["killed"]["findings"][0]
        assert killed["sentence"].startswith(
            f"Rank 1 on {HOST} was killed or crashed after step 5."
        )
        assert (killed["ranks"], killed["affected_ranks"]) == ([1], [0, 2])


def test_a_slow_collate_function_is_found_in_its_worker(seen):
    slow = [f for f in seen.logged["collate"]["findings"] if "Step 40 " in f["sentence"]]
    assert [(f["ranks"], f["affected_ranks"]) for f in slow] == [([1], [0, 2])]
    assert f"data loading, in {frame('pad_batch', 'sleep')} of a DataLoader" in slow[0]["sentence"]


def test_a_nan_and_a_spike_are_given_at_their_step_and_on_their_rank(seen):
    nan, spike = (
        finding(seen.logged["nan"], "nonfinite"),
        finding(seen.logged["spike"], "loss_spike"),
    )
    assert (nan["global_step"], nan["ranks"], nan["affected_ranks"]) == (40, [1], [0, 2])
    assert (spike["global_step"], spike["ranks"]) == (40, [1])
    losses = [row["loss"] for row in seen.rows["spike", 1] if row["type"] == "step"]
    evidence = spike["evidence"]
    assert [*evidence["losses_before"], evidence["loss"]] == losses[34:40]
    assert (evidence["batch_shape"], evidence["learning_rates"]) == ([4, 8], {"0": 0.01})


def test_the_metrics_carry_the_kind_and_place(seen):
    def labels(scrape, case):
        return [
            (s.labels["kind"], s.labels.get("place"))
            for s in scrape.select("train_incident_info", run_id=case, rank=1)
        ]

    assert labels(seen.scrape, "sleep") == [("stall", "incidents.py:read_shard")]
    assert labels(seen.scrape, "gil") == [("stall", "incidents.py:tokenize")]
    assert labels(seen.scrape, "exception") == [("crash", "incidents.py:check_batch")]
    assert labels(seen.last_scrape, "killed") == [("crash", None)]
    assert labels(seen.last_scrape, "sleep") == []  # torchrun has stopped it
    roles = seen.scrape.select("train_incident_info", run_id="sleep")
    assert {s.labels["rank"]: s.labels["role"] for s in roles} == {
        "0": "effect",
        "1": "cause",
        "2": "effect",
    }
    stalls = seen.scrape.by_rank("train_incidents_total", run_id="gil", kind="stall")
    assert stalls == {0: 1, 1: 1, 2: 1}
    assert (
        seen.last_scrape.value("train_incidents_total", run_id="killed", kind="crash", rank=1) == 1
    )
    pid = seen.scrape.select("train_run_info", run_id="sleep", rank=1)[0].labels["pid"]
    assert seen.stderr.count(f"otel-train: rank 1 on {HOST} (pid {pid}) is stalled.") == 1


def test_the_endpoint_shows_no_message_or_folder_and_the_log_has_both(seen):
    crashes = [i for i in json.loads(seen.incidents)["incidents"] if i["run_id"] == "exception"]
    assert {"type": "ValueError"} in [i["evidence"].get("exception") for i in crashes]
    for public in (seen.incidents, seen.scrape.text, seen.text):
        assert "patient" not in public
    assert '"/' not in seen.incidents
    assert str(SCRIPT.parent) not in seen.incidents
    [row] = [row for row in seen.rows["exception", 1] if row.get("kind") == "crash"]
    assert row["evidence"]["exception"]["message"] == "patient 4711 has no scan"
    assert (row["type"], row["global_step"], row["place"]["path"]) == ("incident", 5, str(SCRIPT))
    assert row["pid"] == int(seen.rows["exception", 1][0]["info"]["pid"])
    assert "ValueError: patient 4711 has no scan" in seen.logged_text
