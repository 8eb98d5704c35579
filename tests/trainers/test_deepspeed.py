"""DeepSpeed's ZeRO-3 on the stand-in, with true values, against its own figures."""

import pytest
from pytest import approx

from tests.support.cases import slow
from tests.support.cuda import mfu_of
from tests.trainers.forked_jobs import Job, run_jobs

LENGTH = 32
ROW_SECONDS, SAVE_SECONDS = 0.02, 0.5


def train(node, route):
    variables = {"ROW_SECONDS": ROW_SECONDS, "SAVE_SECONDS": SAVE_SECONDS}
    if route == "instrument":
        variables["GUIDE"] = "import otel_train; otel_train.instrument(engine)"
    jobs = {
        "fresh": Job(2, "2", variables),
        "resumed": Job(2, "4 ../fresh/saved", variables),
    }
    # A folder with no nvcc in it, whatever this machine has.
    options = {"automatic": route == "run", "CUDA_HOME": node.directory, "DS_ACCELERATOR": "cuda"}
    return run_jobs(node, "deepspeed_job.py", "deepspeed", jobs, **options)


def check(ranks):
    for rank in ranks:
        own, now = rank.own, rank.now
        assert not any(now["errors"].values())
        assert (now["steps"], now["skipped_steps"]) == (2, own["skipped"])
        assert now["labels"]["dp_rank"] == str(own["dp"])
        assert all(value > 0.01 for value in (*own["losses"].values(), *own["norms"].values()))
        assert rank.by_step("loss") == approx(own["losses"], rel=1e-5)
        assert rank.by_step("grad_norm") == approx(own["norms"], rel=1e-5)
        assert now["parameters"] == own["parameters"]
        assert now["peak_allocated_bytes"] == approx(own["peak_bytes"], rel=0.01)
        # A busy machine may pause a rank between two clocks, so each time is held between two.
        seconds = now["phase_seconds"]
        assert 0.99 * own["rows_read"] * ROW_SECONDS < seconds["data"] < 1.01 * own["data_seconds"]
        assert 2 * SAVE_SECONDS < seconds["checkpoint"] < 1.01 * own["save_seconds"]
        assert now["wait_seconds"].keys() == {"dp"}
        assert now["mfu"] == approx(mfu_of(now), rel=0.01)
    own = ranks[0].own
    assert sum(rank.now["tokens"] for rank in ranks) == own["samples"] * LENGTH
    # Its profiler counts a forward's multiply-adds. A backward has twice as many.
    flops = sum(rank.now["flops"] for rank in ranks)
    assert flops == approx(own["samples"] * 6 * own["row_macs"], rel=0.01)


@pytest.mark.parametrize("route", ["run", slow("instrument")])
def test_our_figures_are_deepspeeds(node, subtests, route):
    for name, ranks in train(node, route).items():
        with subtests.test(name):
            check(ranks)
