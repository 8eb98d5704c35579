from importlib.util import find_spec

import pytest

from tests.support.models import Gpt, gpt_flops
from tests.support.processes import run_cases

CASES = ["plain", "zero1_bf16", "zero2_fp16", "zero3"]


@pytest.fixture(scope="module")
def results():
    if find_spec("deepspeed") is None:
        pytest.skip("deepspeed is not installed")
    return run_cases("deepspeed_cpu", 2, [*CASES, "guide"], ["deepspeed"])[0]


@pytest.mark.parametrize("case", CASES)
def test_deepspeed_on_two_cpu_ranks(results, case):
    for rank, own in enumerate(results[case]):
        now = own["snapshot"]
        assert not any(now["errors"].values())
        assert (now["steps"], now["skipped_steps"]) == (5, own["skipped"])
        assert own["skipped"] == ("fp16" in case)
        assert now["loss"] == pytest.approx(own["loss"])
        assert own["norm"] is None or now["grad_norm"] == pytest.approx(own["norm"])
        assert (now["tokens"], now["flops"], now["labels"]["dp_rank"]) == (
            640,
            10 * gpt_flops(),
            str(rank),
        )
        assert now["parameters"] == sum(p.numel() for p in Gpt().parameters())
        assert now["learning_rates"] == {"0": 0.01}


def test_the_guides_example(results):
    assert [(now["steps"], now["tokens"]) for now in results["guide"]] == [(3, 192)] * 2
