"""Parts of the budget that are planted on the stand-in, alone and three at once."""

import pytest

from tests.jobs.cuda_budgets import IDEAL, LOOP, MODEL, PLANTED
from tests.support.cases import selected_cases, slow_except
from tests.support.processes import run_cases
from tests.support.restaging import Staged

pytestmark = pytest.mark.standin

WAITS = {"ddp": "wait_dp", "fsdp2": "wait_dp", "tp": "wait_tp", "pp": "wait_pp"}
ALONE = ("nothing", "recomputation", "optimizer", "data", "other", "starved", "imbalance", "wait")
THREES = (
    "starved+imbalance+wait",
    "recomputation+starved+wait",
    "data+optimizer+other",
    "recomputation+imbalance+data",
)
CASES = [f"{layout}-{parts}" for layout in WAITS for parts in (*ALONE, *THREES)]
FEW = [f"{layout}-{parts}" for layout, parts in zip(WAITS, THREES, strict=True)]
# The finding that each planted part must give, where it is large enough.
KINDS = {"starved": "sync", "data": "data", "recomputation": "recomputation", "other": "other"}


@pytest.fixture(scope="module")
def staged(request):
    return Staged(lambda cases: run_cases("cuda_budgets", 2, cases)[0], selected_cases(request))


def truth_of(case, step_seconds):
    """The waits are what the job's own events leave of the step."""
    layout, planted = case.split("-")[0], case.split("-")[1].split("+")
    truth = {"ideal": IDEAL, "compute": MODEL - IDEAL, "other": LOOP}
    for part in set(planted) - {"nothing", "wait"}:
        truth[part] = truth.get(part, 0.0) + PLANTED
    truth["compute"] += truth.get("imbalance", 0.0)  # the late rank's work, on the mean rank
    return truth | {WAITS[layout]: step_seconds - sum(truth.values())}


@pytest.mark.parametrize("case", slow_except(FEW, CASES))
def test_each_part_is_right_and_they_add_up(staged, case):
    def assertions(ranks):
        step, account = sum(rank["step_seconds"] for rank in ranks) / 2, ranks[0]["account"]
        budget, truth = account["budget"], truth_of(case, step)
        assert sum(budget.values()) == pytest.approx(step, rel=0.01)
        for part in {*budget, *truth}:
            expected = pytest.approx(truth.get(part, 0.0), rel=0.15, abs=0.02 * step)
            assert budget.get(part, 0.0) == expected, f"{part} in {budget}, against {truth}"
        if "wait" in case:
            assert truth[WAITS[case.split("-")[0]]] > 0.05 * step
        found = {finding["kind"]: finding for finding in account["findings"]}
        for part, kind in KINDS.items():
            assert (kind in found) == (part in case), list(found)
        if "starved" in case:
            assert "after the `.item()` in `route`" in found["sync"]["sentence"]
            assert found["sync"]["saving"] == pytest.approx(PLANTED / step, rel=0.2)
        assert "straggler" not in found
        if "imbalance" in case:
            assert ("pipeline_stage" if case.startswith("pp") else "moving_pauses") in found
        if case.endswith("nothing"):
            assert list(found) == ["pipeline_bubble" if case.startswith("pp") else "nothing"]

    staged.check_accusation(case, assertions)
