"""What the product is for: torchtitan under DP, PP and TP, from `otel-train run` to PromQL."""

import json

import pytest
from pytest import approx

from tests.support.cases import slow
from tests.support.processes import eventually
from tests.trainers.titan_cases import HERE, Case, run_cases, write_assets


def under_torchrun(node, case):
    write_assets(folder := node.directory / "job", case.words_in_a_document)
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "HF_HOME": folder, "cwd": folder}
    job = node.torchrun(8, "-m", "otel_train", "run", HERE / "titan_job.py", case, **on_cpu)
    job.finish(seconds=1000)


def forked(node, case):
    """The ranks share one import of torchtitan, which saves a minute."""
    run_cases(node, {"job": case}, on_cpu=True, exporter="prometheus")


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("launch", [forked, slow(under_torchrun)])
def test_promql_gives_torchtitans_own_figures_with_each_ranks_labels(node, launch):
    prometheus = node.prometheus()
    launch(node, Case(dp=2, pp=2, tp=2))
    eventually(lambda: len(prometheus('train_run_state{state="finished"} == 1')) == 8)

    theirs = [json.loads((node.directory / f"job/{rank}.json").read_text()) for rank in range(8)]
    logged = theirs[-1]["logged"][-1]
    tokens = logged["n_tokens_seen"]
    assert prometheus("sum(train_tokens_total)") == {None: tokens}
    flops = tokens * theirs[0]["token_flops"]
    assert prometheus("sum(train_flops_total)") == {None: approx(flops, rel=0.01)}
    loss = logged["loss_metrics/global_avg_loss"]
    assert prometheus("avg(train_loss)") == {None: approx(loss, rel=1e-5)}
    assert prometheus("count(train_loss{pp_rank='1'}) / count(train_loss)") == {None: 1}
    rows = prometheus.query("train_tokens_total")
    assert len(rows) == 8
    for labels, value in rows:
        axes = theirs[int(labels["rank"])]["axes"]
        assert axes.keys() == {"dp", "pp", "tp"}
        assert ({axis: int(labels[f"{axis}_rank"]) for axis in axes}, value) == (axes, tokens / 8)
