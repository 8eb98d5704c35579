"""Real torchrun jobs on NCCL, in which rank 2 is slow on its host or on its GPU."""

import pytest

from otel_train import Snapshot
from tests.jobs.cuda_troubles import CULPRIT, DELAY_SECONDS
from tests.support.accounts import diagnose
from tests.support.cases import selected_cases, slow_except
from tests.support.processes import run_cases
from tests.support.restaging import Staged

pytestmark = pytest.mark.standin

LAYOUTS = ("ddp", "fsdp1", "fsdp2", "hsdp", "tp", "dp_tp", "pp_dp")
SLOW = [f"slow-{layout}-{place}" for layout in LAYOUTS for place in ("host", "gpu")]
SLOW += [f"slow-{layout}-host" for layout in ("offload", "compiled_tp", "side")]
# Only the other ranks of its stage tell whether a stage is slow. Here each rank is a stage.
BUSIEST = ["slow-pp-host", "slow-pp-gpu", "slow-gather-host", "slow-backend-gpu"]
HEALTHY = [f"slow-{layout}-nowhere" for layout in ("ddp", "fsdp2")]
# The other layouts wait only on dp.
AXES = {
    "tp": {"tp"},
    "compiled_tp": {"tp"},
    "dp_tp": {"dp", "tp"},
    "pp": {"pp"},
    "pp_dp": {"pp", "dp"},
}
FEW = ("slow-ddp-gpu", "slow-fsdp2-host", "slow-pp_dp-gpu", "slow-side-host", "slow-fsdp2-nowhere")


@pytest.fixture(scope="module")
def staged(request):
    cases = selected_cases(request)
    return Staged(lambda cases: run_cases("cuda_troubles", 4, cases)[0], cases)


@pytest.mark.parametrize("case", slow_except(FEW, SLOW + BUSIEST))
def test_waiting_for_the_slow_rank_is_no_busy_time(staged, case):
    def assertions(results):
        ranks = [Snapshot(**rank) for rank in results]
        busy = [snapshot.busy_seconds for snapshot in ranks]
        assert busy[CULPRIT] - sorted(busy)[-2] > 0.5 * 8 * DELAY_SECONDS, busy
        if case in SLOW:
            assert diagnose(ranks).ranks == (CULPRIT,), busy

    assert not any(count for rank in staged.results[case] for count in rank["errors"].values())
    axes = AXES.get(case.split("-")[1], {"dp"})
    assert [rank["wait_seconds"].keys() for rank in staged.results[case]] == [axes] * 4
    staged.check_accusation(case, assertions)


@pytest.mark.parametrize("case", slow_except(FEW, HEALTHY))
def test_a_healthy_run_accuses_nobody(staged, case):
    ranks = [Snapshot(**rank) for rank in staged.results[case]]
    assert diagnose(ranks).healthy, [snapshot.busy_seconds for snapshot in ranks]


@pytest.mark.parametrize(("case", "blamed"), [("replay-host", (CULPRIT,)), ("replay-gpu", ())])
def test_with_waits_in_a_graph_only_a_rank_that_is_slow_outside_it_is_named(staged, case, blamed):
    def assertions(results):
        verdict = diagnose([Snapshot(**rank) for rank in results])
        assert verdict.ranks == blamed, [rank["busy_outside_graphs_seconds"] for rank in results]
        assert ("outside its CUDA graph" in verdict.sentence) == bool(blamed)

    for rank in staged.results[case]:
        assert (rank["steps"], rank["busy_seconds"]) == (9, None)
        assert "CUDA graph" in rank["info"]["busy"]
    if blamed:
        staged.check_accusation(case, assertions)
    else:
        assertions(staged.results[case])
