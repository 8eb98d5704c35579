"""Labels, shares and losses under real torchrun with gloo."""

import pytest
import torch

from otel_train.core.catalogue import METRICS
from otel_train.demo.model import ByteTransformer
from tests.jobs.layouts import two_blocks
from tests.support.models import needs_torch, torch_flops
from tests.support.processes import run_cases

DP4 = {"dp": [0, 1, 2, 3]}
DP2_TP2 = {"dp": [0, 0, 1, 1], "tp": [0, 1, 0, 1]}
# Each case's axis ranks, by global rank.
LAYOUTS = {
    "ddp": DP4,
    "ddp_wrapped_afterwards": DP4,
    "fsdp1": DP4,
    "fsdp1_original_parameters": DP4,
    "fsdp2_on_an_axis_named_model": DP4,
    "hsdp": DP4,
    "fsdp1_hybrid": DP4,
    "compiled_ddp": DP4,
    "tp4_on_an_unnamed_mesh": {"tp": [0, 1, 2, 3]},
    "dp2_tp2_with_compiled_blocks": DP2_TP2,
    "pp4_cut_by_the_tracer": {"pp": [0, 1, 2, 3]},
    "dp2_tp2": DP2_TP2,
    "tp2_dp2_given_as_a_mesh": {"dp": [0, 1, 0, 1], "tp": [0, 0, 1, 1]},
    "dp2_tp2_given_as_groups_and_pairs": DP2_TP2,
    "dp2_sequence_parallel2": DP2_TP2,
    "dp2_cp2": {"dp": [0, 0, 1, 1], "cp": [0, 1, 0, 1]},
    **{
        name: {"dp": [0, 0, 1, 1], "pp": [0, 1, 0, 1]}
        for name in ("gpipe", "1f1b", "interleaved", "zbv")
    },
    "pp2_sequence_parallel2": {"pp": [0, 0, 1, 1], "tp": [0, 1, 0, 1]},
}
# A case waits on each of its axes, but for these, which never exchange gradients.
WAITS = {
    "tp2_dp2_given_as_a_mesh": {"tp"},
    "dp2_tp2_given_as_groups_and_pairs": set(),
    "dp2_sequence_parallel2": {"tp"},
}
UNKNOWN = ["nothing_to_go_by", "an_axis_of_unknown_role"]
VISION = ["vision_cut_by_hand", "vision_cut_by_the_tracer"]


@pytest.fixture(scope="module")
def job():
    cases = [*LAYOUTS, *UNKNOWN, *VISION, "summed_gradients", "experts", "with_and_without"]
    return run_cases("layouts", 4, cases, ["transformers.models.mixtral.modeling_mixtral"])


def check(case, axes, results, scrape):
    snapshots = [result["snapshot"] for result in results]
    model = ByteTransformer() if "pp" in axes else two_blocks()
    for rank, snapshot in enumerate(snapshots):
        expected = {f"{axis}_rank": "0" for axis in ("dp", "pp", "tp")}
        expected |= {f"{axis}_rank": str(ranks[rank]) for axis, ranks in axes.items()}
        assert {k: v for k, v in snapshot["labels"].items() if k.endswith("_rank")} == expected
        assert (snapshot["labels"]["rank"], snapshot["steps"]) == (str(rank), 10)
        assert not any(snapshot["errors"].values())
        assert snapshot["loss"] == pytest.approx(results[rank]["loss"])
        assert snapshot["grad_norm"] == pytest.approx(results[rank].get("norm"))
        assert snapshot["wait_seconds"].keys() == WAITS.get(case, axes.keys())
    batches = 10 * len(set(axes.get("dp", [0])))
    assert sum(s["tokens"] for s in snapshots) == 64 * batches
    assert sum(s["samples"] for s in snapshots) == 2 * batches
    flops = torch_flops(model, torch.zeros(2, 32, dtype=torch.long))
    assert sum(s["flops"] for s in snapshots) == pytest.approx(flops * batches)
    stages = {s["labels"]["pp_rank"]: s["parameters"] for s in snapshots}
    assert sum(stages.values()) == sum(p.numel() for p in model.parameters())
    for metric in METRICS:
        if metric.by is None and metric.field not in ("info", "age_seconds"):
            own = {
                r: s[metric.field] for r, s in enumerate(snapshots) if s[metric.field] is not None
            }
            assert scrape.by_rank(metric.prometheus_name, run_id=case) == own, metric.name


@pytest.mark.parametrize("case", LAYOUTS)
def test_labels_totals_and_loss_are_right_and_the_scrape_agrees(job, case):
    results, scrapes, _ = job
    check(case, LAYOUTS[case], results[case], scrapes[case])


@pytest.mark.parametrize("case", UNKNOWN)
def test_an_unknown_layout_gives_no_shares_and_one_line_points_to_parallel(job, case):
    results, scrapes, stderr = job
    scrape = scrapes[case]
    assert scrape.by_rank("train_loss", run_id=case) == {
        r: x["loss"] for r, x in enumerate(results[case])
    }
    assert not scrape.select("train_tokens_total", run_id=case)
    assert not scrape.select("train_flops_total", run_id=case)
    assert "dp_rank" not in scrape.select("train_loss", run_id=case)[0].labels
    (line,) = [line for line in stderr.splitlines() if f"run {case} " in line]
    assert "Pass parallel=" in line


@pytest.mark.parametrize("case", VISION)
def test_no_stage_of_a_vision_model_reports_tokens(job, case):
    snapshots = [result["snapshot"] for result in job[0][case]]
    assert [snapshot["tokens"] for snapshot in snapshots] == [None] * 4
    assert sum(snapshot["samples"] for snapshot in snapshots) == 10 * 2
    # Forward and the weights' gradient in the convolution, and the inputs' gradient too after it.
    per_patch = 2 * (2 * 12 * 8) + 4 * 3 * (2 * 8 * 8)
    assert sum(snapshot["flops"] for snapshot in snapshots) == 10 * 2 * 16 * per_patch


def test_eight_ranks_on_three_axes():
    results, scrapes, _ = run_cases("layouts", 8, [case := "dp2_pp2_tp2"])
    axes = {"pp": [0] * 4 + [1] * 4, "dp": [0, 0, 1, 1] * 2, "tp": [0, 1] * 4}
    check(case, axes, results[case], scrapes[case])


@pytest.mark.parametrize(
    ("case", "holders"), [("1f1b", {1, 3}), ("interleaved", {1, 3}), ("zbv", {0, 2})]
)
def test_a_pipeline_shows_its_loss_only_where_it_is_computed(job, case, holders):
    scrape = job[1][case]
    assert set(scrape.by_rank("train_loss", run_id=case)) == holders
    needs_torch("2.9", "a schedule's eval")
    assert case == "zbv" or (
        min(scrape.by_rank("train_phase_time_seconds_total", run_id=case, phase="eval").values())
        > 0
    )


def test_with_summed_gradients_the_mean_over_ranks_is_the_loss_on_one_rank(job):
    results = job[0]["summed_gradients"]
    mean = sum(result["snapshot"]["loss"] for result in results) / 4
    assert mean == pytest.approx(results[0]["loss"])


def test_experts_overlap_data_parallelism_and_only_the_active_ones_count(job):
    snapshots = [result["snapshot"] for result in job[0]["experts"]]
    assert [(s["labels"]["dp_rank"], s["labels"]["ep_rank"]) for s in snapshots] == list(
        zip("0123", "0101", strict=True)
    )
    assert [s["wait_seconds"].keys() for s in snapshots] == [{"ep"}] * 4
    # The small Mixtral's 940,032, with a router of 4 experts and not 8.
    assert sum(s["flops"] for s in snapshots) == 2560 * (940_032 - 6 * 2 * 4 * 64)


def test_sequence_numbers_graphs_and_results_are_the_same_without_us(job):
    for wrappers in job[0]["with_and_without"]:
        for without, with_us in wrappers:
            assert with_us == without
            assert without[0] >= 10
