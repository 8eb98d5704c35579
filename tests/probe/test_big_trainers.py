"""Four ranks of each library, against its own loss, norm and parallel state."""

from importlib.util import find_spec

import pytest

from tests.support.processes import run_cases

# Each case's tokens in all, and FLOPs per token.
CASES = {
    "fairscale": (3 * 2 * 64, 6 * 2 * 16 * 64),
    "nanotron": (3 * 4 * 2 * 64, 6 * 16 * 256),
}


@pytest.fixture(scope="module")
def results():
    installed = [case for case in CASES if find_spec(case)]
    return run_cases("big_trainers", 4, installed)[0]


@pytest.mark.parametrize("case", CASES)
def test_the_one_call_agrees_with_the_library(results, case):
    if case not in results:
        pytest.skip(f"{case} is not installed")
    snapshots = [own["snapshot"] for own in results[case]]
    for own, now in zip(results[case], snapshots, strict=True):
        assert (now["steps"], sum(now["errors"].values())) == (3, 0)
        assert {axis: int(now["labels"][f"{axis}_rank"]) for axis in own["axes"]} == own["axes"]
        assert now["grad_norm"] == pytest.approx(own.get("norm"))
        assert now["loss"] == pytest.approx(own["loss"])
    tokens, token_flops = CASES[case]
    assert sum(now["tokens"] for now in snapshots) == tokens
    assert sum(now["flops"] for now in snapshots) == tokens * token_flops
