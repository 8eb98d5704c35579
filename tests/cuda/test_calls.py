"""How many CUDA calls we add to a step. They are counts, which a busy machine does not change."""

import pytest

from tests.support.processes import run_cases

pytestmark = pytest.mark.standin


@pytest.mark.parametrize(
    ("case", "ranks", "most"), [("plain-32-host", 1, 25), ("fsdp2-32-host", 3, 400)]
)
def test_the_calls_are_few_and_none_is_a_kernel_or_a_sync(case, ranks, most):
    for rank in run_cases("cuda_calls", ranks, [case])[0][case]:
        added = rank["calls"]
        assert (added["kernel"], added["sync"] <= 0, added["copy"]) == (0, True, 1)
        assert 10 < sum(added.values()) <= most, added
