"""What needs no training loop, on the oldest megatron-core. tests/trainers runs the loop."""

from importlib.util import find_spec

import pytest

from tests.jobs.megatron_core import CASES, DELAY, STEPS
from tests.support.processes import run_cases


@pytest.fixture(scope="module")
def results():
    if find_spec("megatron") is None:
        pytest.skip("megatron-core is not installed")
    results = run_cases("megatron_core", 2, CASES)[0]
    assert not any(any(own["snapshot"]["errors"].values()) for r in results.values() for own in r)
    return results


def test_a_models_own_groups_win_over_the_global_ones(results):
    for rank, own in enumerate(results["own_groups"]):
        now = own["snapshot"]
        assert (now["labels"]["dp_rank"], now["labels"]["tp_rank"]) == ("0", str(rank))
        assert (now["steps"], now["tokens"]) == (STEPS, STEPS * 2 * 64 / 2)
        assert (now["loss"], now["grad_norm"]) == pytest.approx((own["loss"], own["norm"]))
        # A layer of 12 x 32 x 32 weights, a head of 32 x 256, and attention over rows of 32.
        assert now["flops"] == now["tokens"] * (6 * (12_288 + 8_192) + 12 * 32 * 32)


def test_the_layout_needs_no_global_state(results):
    labels = [own["snapshot"]["labels"] for own in results["no_global_state"]]
    assert [(each["dp_rank"], each["pp_rank"]) for each in labels] == [("0", "0"), ("0", "1")]


@pytest.mark.parametrize("case", ["save", "save_in_background"])
def test_a_save_is_checkpoint_time_and_counts_once_it_is_written(results, case):
    for own in results[case]:
        now = own["snapshot"]
        assert (own["saved_at_first"] is None) == (case == "save_in_background")
        assert now["last_checkpoint_time"] is not None
        assert now["phase_seconds"]["checkpoint"] <= own["seconds"]
    assert results[case][0]["snapshot"]["phase_seconds"]["checkpoint"] > DELAY


@pytest.mark.parametrize("case", ["deep_ep", "nccl_ep"])
def test_a_wait_in_a_fused_exchange_is_not_shown_as_busy_time(results, case):
    for own in results[case]:
        assert own["busy_at_first"] is not None
        assert own["snapshot"]["busy_seconds"] is None
