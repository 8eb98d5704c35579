"""Real torchrun jobs in which rank 2 loses a fifth of a step."""

import pytest

from otel_train import Snapshot
from otel_train.cli.diagnosis import diagnose
from tests.support.processes import run_cases

PLACES = ("data", "forward", "backward", "optimizer", "between")
SLOW = [f"slow-{layout}-{place}" for layout in ("ddp", "fsdp2", "tp") for place in PLACES]
SLOW += ["slow-compiled_ddp-between"]
HEALTHY = [f"slow-{layout}-nowhere" for layout in ("ddp", "fsdp2", "tp", "pp")]


@pytest.fixture(scope="module")
def ranks():
    results, _, _ = run_cases("troubles", 4, SLOW + HEALTHY)
    return {case: [Snapshot(**rank["running"]) for rank in results[case]] for case in results}


@pytest.mark.parametrize("case", SLOW)
def test_the_slow_rank_is_first_in_busy_time_and_is_named(ranks, case):
    busy = [snapshot.busy_seconds for snapshot in ranks[case]]
    assert busy.index(max(busy)) == 2, busy
    verdict = diagnose(ranks[case])
    assert verdict.ranks == (2,), busy
    assert verdict.sentence.startswith(f"Rank 2 on {ranks[case][2].labels['host']} is slow")
    assert ("waits for data" in verdict.sentence) == case.endswith("data")


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_run_or_a_heavier_last_stage_accuses_nobody(ranks, case):
    busy = [snapshot.busy_seconds for snapshot in ranks[case]]
    assert diagnose(ranks[case]).healthy, busy
    assert "pp" not in case or min(busy[2:]) > 1.3 * max(busy[:2])
