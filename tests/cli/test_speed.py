"""What `why` says of the speed of real jobs under torchrun."""

import pytest

from tests.support.processes import run_cases
from tests.support.restaging import Staged

# The kind of finding that each must give, with its ranks and the share that mending it saves.
FOUND = {
    "tokens": ("uneven_tokens", [], 1 / 3),
    "documents": ("uneven_documents", [], 1 / 3),
    "worker": ("straggler", [1], 1 / 2),
    "gc": ("gc", [0, 1], 1 / 2),
    "sync_each_time": ("no_sync", [], 1 / 3),
    "slowdown": ("slowdown", [1], 2 / 7),
}
NOT_FOUND = {"no_sync": {"no_sync"}, "gc_afterwards": {"gc"}, "planned": {"slowdown", "slow_step"}}
ON_IMBALANCE = {"uneven_tokens", "uneven_documents", "straggler", "moving_pauses"}


@pytest.fixture(scope="module")
def staged():
    return Staged(lambda cases: run_cases("speed", 2, cases)[0], [*FOUND, *NOT_FOUND])


@pytest.mark.parametrize("case", FOUND)
def test_the_cause_is_named_and_priced(staged, case):
    def assertions(ranks):
        found = {finding["kind"]: finding for finding in ranks[0]["findings"]}
        kind, blamed, saving = FOUND[case]
        assert kind in found, ranks[0]
        assert found[kind]["ranks"] == blamed
        assert found[kind]["saving"] == pytest.approx(saving, rel=0.25)
        assert found.keys() & ON_IMBALANCE <= {kind, *["straggler"] * (case == "slowdown")}

    staged.check_accusation(case, assertions)


@pytest.mark.parametrize("case", NOT_FOUND)
def test_what_costs_the_steps_nothing_is_not_named(staged, case):
    def assertions(ranks):
        assert not NOT_FOUND[case] & {finding["kind"] for finding in ranks[0]["findings"]}
        assert ranks[0]["budget"]["compute"] > 0.05

    # A machine that becomes busy makes a true slowdown.
    staged.check_accusation(case, assertions) if case == "planned" else assertions(
        staged.results[case]
    )
