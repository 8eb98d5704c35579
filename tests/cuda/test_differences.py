"""What made the ranks differ, on NCCL, where a host goes on past the collective that hangs."""

import pytest

from tests.support.cases import selected_cases, slow_except
from tests.support.differences import DIFFERENCES, accounts_of, check

pytestmark = pytest.mark.standin


@pytest.fixture(scope="module")
def accounts(request):
    return accounts_of(selected_cases(request), ON_GPU=1, STANDIN_MATCH_COLLECTIVES=1)


@pytest.mark.parametrize("case", slow_except(["fsdp1", "fsdp2", "nan"], DIFFERENCES))
def test_a_hang_is_traced_to_what_the_odd_rank_did(accounts, case):
    check(case, accounts[case])
