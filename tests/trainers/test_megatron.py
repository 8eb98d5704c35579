"""Megatron's own training loop on the stand-in, with true values, against its own figures."""

import re
from statistics import fmean

import pytest
from pytest import approx

from tests.support.cases import slow
from tests.support.cuda import mfu_of
from tests.support.manual import blocks
from tests.support.processes import ROOT
from tests.support.run_logs import tensorboard_scalars
from tests.trainers.forked_jobs import Job, run_jobs

LENGTH, WIDTH = 16, 32
ROW_SECONDS, SAVE_SECONDS = 0.02, 1.0
COMMON = f"""
    --num-layers 2 --hidden-size {WIDTH} --num-attention-heads 4 --vocab-size 128
    --seq-length {LENGTH} --max-position-embeddings {LENGTH} --tokenizer-type NullTokenizer
    --micro-batch-size 2 --global-batch-size 8 --num-workers 0 --lr 0.01 --lr-decay-style constant
    --train-iters 4 --eval-interval 3 --eval-iters 1 --save saved --save-interval 2
    --log-interval 1 --log-params-norm --tensorboard-dir events --no-one-logger
    --transformer-impl local --no-masked-softmax-fusion --no-rope-fusion
    --no-persist-layer-norm --no-gradient-accumulation-fusion
"""
INTERLEAVED = """
    --num-layers 4 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1
    --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
"""
TP = " --tensor-model-parallel-size 2 "
RECOMPUTED = " --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
EXPERTS = """
    --num-experts 4 --expert-model-parallel-size 2 --moe-token-dispatcher-type alltoall
    --moe-router-topk 2 --moe-aux-loss-coeff 0.01 --disable-bias-linear
    --swiglu --no-bias-swiglu-fusion --ffn-hidden-size 128
"""
# The number of ranks, and Megatron's arguments.
LAYOUTS = {
    "dp": (2, ""),
    "interleaved": (4, "--bf16 --global-batch-size 4 --sequence-parallel" + TP + INTERLEAVED),
    "moe": (2, "--bf16" + EXPERTS),
    # It goes on from the checkpoint of "dp", and passes over one step.
    "resumed": (
        2,
        "--load ../dp/saved --train-iters 8 --iterations-to-skip 5 --eval-interval 7"
        " --override-opt-param-scheduler" + RECOMPUTED,
    ),
    "moe_tp": (4, "--bf16 --sequence-parallel --expert-tensor-parallel-size 1" + TP + EXPERTS),
    "per_token_loss": (4, "--bf16 --calculate-per-token-loss" + TP),
    "untied": (2, "--untie-embeddings-and-output-weights --pipeline-model-parallel-size 2"),
    "overlapped": (4, "--bf16 --overlap-moe-expert-parallel-comm" + EXPERTS + INTERLEAVED),
}
# With two axes, its timers and its gradient norm wait on groups that span both, which is `other`.
WAITS = {
    "dp": "dp",
    "interleaved": "pp tp other",
    "moe": "dp ep",
    "resumed": "dp",
    "moe_tp": "dp tp ep other",
    "per_token_loss": "dp tp other",
    "untied": "pp",
}
PAGE = "docs/guides/large-trainers.md"
(GUIDE,) = (code for code in blocks(PAGE) if "pretrain(" in code)


def job(layout, route, more="", **variables):
    ranks, arguments = LAYOUTS[layout]
    variables |= {"ROW_SECONDS": ROW_SECONDS, "SAVE_SECONDS": SAVE_SECONDS}
    variables.setdefault("OTEL_TRAIN_ATTENTION", "causal")  # Megatron charges half of attention
    if route == "instrument":
        variables["GUIDE"] = GUIDE
    return Job(ranks, f"{COMMON} {arguments} {more}", variables)


def train(node, route, jobs, **options):
    options |= {"automatic": route == "run", "CUDA_DEVICE_MAX_CONNECTIONS": 1}
    return run_jobs(node, "megatron_job.py", "megatron.training", jobs, **options)


def total(ranks, name):
    return sum(rank.now[name] for rank in ranks)


def check_progress(ranks):
    for rank in ranks:
        own, now = rank.own, rank.now
        assert not any(now["errors"].values())
        assert list(rank.by_step("loss")) == list(own["norms"])
        assert (now["steps"], now["skipped_steps"]) == (len(own["norms"]), own["skipped"])
        assert now["global_step"] == own["last_step"]
        # The target was known during the run, and not only once the loop had returned.
        assert rank.rows("run")[0]["target_steps"] == now["target_steps"] == own["target"]
        assert {axis: int(now["labels"][f"{axis}_rank"]) for axis in own["axes"]} == own["axes"]
    samples = ranks[0].own["samples"]
    assert (total(ranks, "samples"), total(ranks, "tokens")) == (samples, samples * LENGTH)


def check_values(ranks):
    last_stage = [rank for rank in ranks if rank.own["losses"]]
    for step, loss in last_stage[0].own["losses"].items():
        assert 1 < loss < 10
        assert fmean(rank.by_step("loss")[step] for rank in last_stage) == approx(loss, rel=1e-5)
    for rank in ranks:
        assert (rank.now["loss"] is not None) == bool(rank.own["losses"])
        assert all(0.01 < norm < 100 for norm in rank.own["norms"].values())
        assert rank.by_step("grad_norm") == approx(rank.own["norms"], rel=1e-5)


def check_sizes(ranks):
    weights = ranks[0].own["weights"]
    stages = {rank.own["axes"]["pp"]: rank.now["parameters"] for rank in ranks}
    # The last stage of a pipeline has its own copy of a tied embedding.
    has_copy = len(stages) > 1 and "output_layer.weight" not in weights
    copy = weights["embedding.word_embeddings.weight"] if has_copy else 0
    assert sum(stages.values()) == sum(weights.values()) + copy
    for rank in ranks:
        assert rank.now["peak_allocated_bytes"] == approx(rank.own["peak_bytes"], rel=0.01)


def check_flops(ranks):
    """Megatron leaves out the routers' products, which are under 1% of these models' work."""
    assert total(ranks, "flops") == approx(ranks[0].own["flops"], rel=0.01)
    assert [rank.now["mfu"] for rank in ranks] == [approx(mfu_of(r.now), rel=0.01) for r in ranks]


def check_times(ranks):
    """A busy machine may pause a rank between two clocks, so each time is held between two."""
    for rank in ranks:
        own, seconds = rank.own, rank.now["phase_seconds"]
        assert own["save_seconds"] > 2 * SAVE_SECONDS
        assert 0.99 * own["save_seconds"] < seconds["checkpoint"] < 1.01 * own["around_saves"]
        assert 0.99 * own["eval_seconds"] < seconds["eval"] < 1.01 * own["around_evals"]
        assert 0.99 * own["rows_read"] * ROW_SECONDS < seconds["data"] < 1.01 * own["data_seconds"]
        assert rank.now["last_checkpoint_time"] is not None
        assert not rank.now["incidents"]["stall"]


def check_scalars(ranks):
    """Megatron's last rank writes the same values to TensorBoard."""
    rank, ours = ranks[-1], {}
    for row in rank.rows("scalars"):
        for name, value in row.get("values", {}).items():
            ours.setdefault(name, []).append(value)
    tags = {"lm loss validation": "lm loss validation", "params norm": "params-norm"}
    if any("experts" in name for name in rank.own["weights"]):
        tags["load_balancing_loss"] = "load_balancing_loss"
    assert ours.keys() == rank.now["custom"].keys() == {*tags, "lm loss test"}
    ours["lm loss validation"] += ours["lm loss test"]  # Megatron gives both the one name
    for name, tag in tags.items():
        theirs = [value for _, value in tensorboard_scalars(rank.folder / "events", tag)]
        assert ours[name] == approx(theirs, rel=1e-4)


def check_waits(layout, ranks):
    for rank in ranks:
        parts = rank.now["part_seconds"]
        assert rank.now["wait_seconds"].keys() == set(WAITS[layout].split())
        # The stand-in's kernels are so brief that the device may starve through all of it.
        assert ("recomputation" in parts) == (layout == "resumed")
        assert parts.get("recomputation", 0) < rank.now["phase_seconds"]["backward"]


CHECKS = (check_progress, check_values, check_sizes, check_times, check_scalars)


@pytest.mark.parametrize(
    ("route", "layouts"),
    [
        ("instrument", "dp resumed moe"),
        ("run", "interleaved"),
        slow("run", "dp resumed moe"),
        slow("instrument", "interleaved"),
        slow("instrument", "moe_tp per_token_loss untied"),
        slow("run", "moe_tp per_token_loss untied"),
    ],
)
def test_our_figures_are_megatrons(node, subtests, route, layouts):
    jobs = {layout: job(layout, route) for layout in layouts.split()}
    for layout, ranks in train(node, route, jobs).items():
        for check in (*CHECKS, check_flops):
            with subtests.test(f"{layout}: {check.__name__}"):
                check(ranks)
        with subtests.test(f"{layout}: check_waits"):
            check_waits(layout, ranks)


@pytest.mark.parametrize("route", [slow("instrument"), slow("run")])
def test_a_schedule_that_never_calls_forward_lacks_only_flops(node, subtests, route):
    jobs = {"overlapped": job("overlapped", route)}
    ranks = train(node, route, jobs)["overlapped"]
    for check in CHECKS:
        with subtests.test(check.__name__):
            check(ranks)
    assert [(rank.now["flops"], rank.now["mfu"]) for rank in ranks] == [(None, None)] * 4
    assert "No FLOPs or MFU: Megatron's overlap_moe_expert_parallel_comm" in ranks[0].output
    for rank in ranks:
        seconds = rank.now["phase_seconds"]
        assert min(seconds["forward"], seconds["backward"]) > seconds["other"] / 20


@pytest.mark.slow
def test_given_its_flops_that_schedule_has_an_mfu(node):
    jobs = {"overlapped": job("overlapped", "run", OTEL_TRAIN_FLOPS_PER_TOKEN=1000)}
    ranks = train(node, "run", jobs)["overlapped"]
    assert total(ranks, "flops") == 1000 * LENGTH * ranks[0].own["samples"]
    assert [rank.now["mfu"] for rank in ranks] == [approx(mfu_of(r.now), rel=0.01) for r in ranks]
    assert "No FLOPs" not in ranks[0].output


@pytest.mark.slow
def test_with_its_compiled_fusions_training_is_bit_identical_and_compiles_no_more(node):
    jobs = {"alone": job("moe", None), "watched": job("moe", "instrument")}
    alone, watched = train(node, None, jobs, TORCHDYNAMO_DISABLE=None).values()
    assert alone[0].now is None and alone[0].own["compiled_graphs"] > 0
    for name in ("losses", "norms", "compiled_graphs"):
        assert alone[0].own[name] == watched[0].own[name]
    for check in (*CHECKS, check_flops):
        check(watched)


@pytest.mark.slow
def test_the_guides_differences_on_packed_rows(node):
    """Rows of four documents, with and without attention="causal"."""
    more = """
        --bf16 --seq-length 64 --max-position-embeddings 64 --micro-batch-size 1 --train-iters 2
        --no-check-for-nan-in-loss-and-grad --rerun-mode disabled
    """
    rows = {
        "No mask between documents": {},
        "`--reset-position-ids --reset-attention-mask`": {"DOCUMENTS": 4},
        "`packed_seq_params` (THD)": {"DOCUMENTS": 4, "THD": 1},
    }
    jobs = {
        f"{index}-{attention}": job("dp", "run", more, OTEL_TRAIN_ATTENTION=attention, **variables)
        for index, variables in enumerate(rows.values())
        for attention in ("full", "causal")
    }
    results = train(node, "run", jobs).values()
    cells = [f"{total(ranks, 'flops') / ranks[0].own['flops'] - 1:+.0%}" for ranks in results]
    page = (ROOT / PAGE).read_text()
    for name, default, causal in zip(rows, cells[::2], cells[1::2], strict=True):
        assert re.search(rf"(?m)^\| {re.escape(name)} \|.*", page)[0].endswith(
            f"| {default} | {causal} |".replace("+0%", "0")
        )


@pytest.mark.slow
def test_steps_that_overflow_in_fp16_are_skipped(node):
    more = "--fp16 --initial-loss-scale 2097152 --hysteresis 1 --train-iters 8"
    (rank,) = train(node, "run", {"fp16": Job(1, f"{COMMON} {more}")})["fp16"]
    assert 0 < rank.own["skipped"] < 8
    check_progress([rank])
    assert rank.by_step("loss") == approx(rank.own["losses"], rel=1e-5)
    assert rank.by_step("grad_norm") == approx(rank.own["norms"])
