"""torchtitan's own Trainer, loader and models, against the figures that it logs itself."""

import re
from dataclasses import replace
from statistics import fmean

import pytest
from pytest import approx

from tests.support.cases import slow
from tests.support.cuda import mfu_of
from tests.support.incidents import why
from tests.support.manual import blocks
from tests.support.processes import ROOT
from tests.support.run_logs import last_settings
from tests.trainers.titan_cases import Case, run_cases

(GUIDE,) = (code for code in blocks("docs/guides/large-trainers.md") if "model_parts" in code)
ROUTES = {"instrument": GUIDE, "run": None}
GIB = 2**30

FLEX = {"attn_backend": "flex"}
SAVES = {"checkpoints": "async", "save_seconds": 1.0, "data_seconds": 0.2, "validates": True}
DEEPSEEK = {"family": "deepseek_v3", "recipe": "deepseek_v3_debugmodel"}
ON_CPU = {
    "fsdp2": Case(dp=2, **SAVES),
    "resumed": Case(dp=2, steps=5, checkpoints="disabled", outputs="../fsdp2/outputs"),
    "tp": Case("qwen3", "qwen3_debugmodel", tp=2),
    "pp": Case(pp=2, layers=4, schedule="Interleaved1F1B", validates=True),
    "tp_pp": Case(tp=2, pp=2),
    "cp": Case(cp=2, options=FLEX, length=256, layers=1),
    "ulysses": Case(dp=2, cp=2),
    "ep": Case(**DEEPSEEK, dp=2, ep=2),
    "tp_ep": Case(**DEEPSEEK, tp=2, ep=2),
    "dynamo": Case(options=FLEX, length=256, layers=1, compiler="eager"),
    "mtp": Case("deepseek_v3", "deepseek_v3_debugmodel_mtp"),
    "qwen3_moe": Case("qwen3", "qwen3_moe_debug", layers=1),
    "deepseek_v4": Case("deepseek_v4", "deepseek_v4_debugmodel", length=128, rows=1, layers=None),
    "gpt_oss": Case("gpt_oss", "gpt_oss_debugmodel", length=256, rows=1),
    "muse_glimmer": Case("muse_glimmer", "muse_glimmer_debugmodel", length=256, rows=1, layers=4),
}
# These have kernels that run on no CPU. Those that also read images are given only text.
HYBRID = {"text_only": True, "layers": 4, "length": 256, "graphs": False}
ON_STANDIN = {
    "graphs": Case(dp=2, steps=6),
    "inductor": Case(steps=6, compiler="inductor"),
    "muse_spark": Case("muse_spark", "muse_spark_debugmodel", length=512, rows=1, layers=4),
    "kimi_k2": Case("kimi_k2_7", "kimi_k2_5_debugmodel", dp=2, text_only=True, length=256),
    "kimi_k3": Case("kimi_k3", "kimi_k3_debugmodel", FLEX, **HYBRID),
    "qwen3_5": Case("qwen3_5", "qwen35_debugmodel", **HYBRID),
    "qwen3_6": Case("qwen3_6", "qwen36_debugmodel", **HYBRID),
    "qwen3_8": Case("qwen3_8", "qwen38_debugmodel", **HYBRID),
}


def total(ranks, name):
    return sum(rank.now[name] for rank in ranks)


def trained_tokens(case, ranks):
    """torchtitan's count goes on from its checkpoint."""
    seen = ranks[-1].logged("n_tokens_seen")
    return seen[-1] * len(seen) / case.steps


def check_progress(case, ranks):
    for rank in ranks:
        own, now = rank.own, rank.now
        assert not any(now["errors"].values())
        assert now["steps"] == len(rank.logged("grad_norm"))
        assert now["global_step"] == now["target_steps"] == own["steps"] == case.steps
        assert {axis: int(now["labels"][f"{axis}_rank"]) for axis in own["axes"]} == own["axes"]
    assert total(ranks, "tokens") == trained_tokens(case, ranks)


def check_flops(case, ranks):
    theirs = trained_tokens(case, ranks) * ranks[0].own["token_flops"]
    assert total(ranks, "flops") == approx(theirs, rel=0.01)
    assert {rank.now["info"]["flops_source"] for rank in ranks} == {"observed"}


def check_parameters(case, ranks):
    stages = {(rank.own["axes"].get("pp"), rank.now["parameters"]) for rank in ranks}
    (theirs,) = set(re.findall(r"size: ([\d,]+) total parameters", ranks[0].output))
    assert sum(size for _, size in stages) == int(theirs.replace(",", ""))


def check_values(case, ranks):
    theirs = ranks[-1].logged("loss_metrics/global_avg_loss")[-1]
    assert 5 < theirs < 15
    assert fmean(r.now["loss"] for r in ranks if r.own["has_loss"]) == approx(theirs, rel=1e-5)
    for rank in ranks:
        assert (rank.now["loss"] is not None) == rank.own["has_loss"]
        assert 0.1 < rank.now["grad_norm"] == approx(rank.logged("grad_norm")[-1], rel=1e-5)


def check_scalars(case, ranks):
    for rank in ranks:
        logged = {name: value for row in rank.own["logged"] for name, value in row.items()}
        losses = {"loss_metrics/global_max_loss", "validation_metrics/loss"}
        names = {n for n in logged if n.endswith("/mean") or (n in losses and rank.own["has_loss"])}
        assert rank.now["custom"] == {name: logged[name] for name in names}
        assert ("validation_metrics/loss" in logged) == case.validates


def check_times(case, ranks):
    """A busy machine may pause a rank between its clock and ours, so ours may be the longer."""
    for rank in ranks:
        seconds, saving = rank.now["phase_seconds"], rank.own["save_seconds"]
        # The first step's data is a part of the start-up.
        loading = sum(rank.logged("time_metrics/data_loading(s)")[1:]) * case.microbatches
        assert 0.99 * loading - 0.01 < seconds["data"] < 1.01 * loading + 0.2
        assert loading >= (rank.now["steps"] - 1) * case.data_seconds
        assert 0.99 * saving - 0.2 < seconds["checkpoint"] < 1.01 * saving + 0.2
        assert saving >= 2 * case.save_seconds
        assert (rank.now["last_checkpoint_time"] is not None) == bool(case.checkpoints)
        assert (seconds["eval"] > 0) == case.validates


def check_device(case, ranks):
    for rank in ranks:
        for kind in ("active", "reserved"):
            theirs = max(rank.logged(f"memory/max_{kind}(GiB)")) * GIB
            assert rank.now[f"peak_{kind}_bytes"] == approx(theirs, rel=0.01)
        assert rank.now["info"]["dtype"] == "bfloat16"
        assert rank.now["mfu"] == approx(mfu_of(rank.now), rel=0.01)


def check_waits(case, ranks):
    """The recipes checkpoint their layers' activations."""
    axes = {axis for axis in ("dp", "tp", "pp", "cp", "ep") if getattr(case, axis) > 1}
    for rank in ranks:
        now = rank.now
        assert now["wait_seconds"].keys() == axes
        assert now["part_seconds"]["recomputation"] < now["phase_seconds"]["backward"]


def check_settings(case, ranks):
    (log,) = ranks[0].folder.glob("logs/*/rank-0.jsonl")
    settings = last_settings(log.parent)
    assert settings["trainer"]["training"]["steps"] == case.steps
    assert "AdamW" in [optimizer["class"] for optimizer in settings["optimizers"]]
    assert settings["versions"]["torchtitan"].startswith("0.")


COMMON = (check_progress, check_flops, check_parameters, check_settings)
ON_CPU_CHECKS = (*COMMON, check_values, check_scalars, check_times, check_waits)


def figures(case, ranks):
    """Ours and torchtitan's, for the status page. `pytest -rP` shows them."""
    last, tokens = ranks[-1], trained_tokens(case, ranks)
    loading = sum(last.logged("time_metrics/data_loading(s)")[1:]) * case.microbatches
    return {
        "tokens": (total(ranks, "tokens"), tokens),
        "flops": total(ranks, "flops") / (tokens * last.own["token_flops"]),
        "data": (last.now["phase_seconds"]["data"], loading),
        "checkpoint": (last.now["phase_seconds"]["checkpoint"], last.own["save_seconds"]),
    }


def compare(subtests, cases, results, checks):
    for name, ranks in results.items():
        print(name, figures(cases[name], ranks))
        for check in checks:
            with subtests.test(f"{name}: {check.__name__}"):
                check(cases[name], ranks)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("route", "names"),
    [
        ("instrument", "fsdp2 resumed tp cp ep"),
        slow("instrument", "pp tp_pp ulysses tp_ep dynamo"),
        slow("run", "fsdp2 resumed tp cp ep pp tp_pp ulysses tp_ep"),
        *(slow(route, "mtp qwen3_moe deepseek_v4 gpt_oss muse_glimmer") for route in ROUTES),
    ],
)
def test_on_cpu_ranks_our_figures_are_torchtitans(node, subtests, route, names):
    cases = {name: ON_CPU[name] for name in names.split()}
    results = run_cases(node, cases, on_cpu=True, guide=ROUTES[route])
    compare(subtests, cases, results, ON_CPU_CHECKS)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("route", "names"),
    [
        ("run", "graphs inductor qwen3_5"),
        slow("run", "muse_spark kimi_k2 kimi_k3 qwen3_6 qwen3_8"),
        slow("instrument", " ".join(ON_STANDIN)),
    ],
)
def test_on_the_stand_in_our_figures_are_torchtitans(node, subtests, route, names):
    cases = {name: ON_STANDIN[name] for name in names.split()}
    results = run_cases(node, cases, on_cpu=False, guide=ROUTES[route])
    compare(subtests, cases, results, (*COMMON, check_device))


def test_in_its_cuda_graph_documents_are_counted_and_a_straggler_is_named(node, subtests):
    packed = Case(steps=8, length=256, rows=1, words_in_a_document=60)
    cases = {
        "packed": packed,
        "straggler": Case(dp=2, steps=14, layers=1, data_seconds=0.7, slow_rank=1),
        "unknown": replace(packed, unknown_kernel=True),
    }
    results = run_cases(node, cases, on_cpu=False, guide=GUIDE)
    with subtests.test("packed"):
        (rank,) = results["packed"]
        tokens, documents = rank.now["tokens"], rank.own["documents"]
        assert (sum(documents), len(set(documents)) > 3) == (tokens, True)
        # Two layers, 256 wide. torchtitan charges each token for its whole row.
        spared = 12 * 2 * 256 * (tokens * packed.length - sum(size**2 for size in documents))
        theirs = tokens * rank.own["token_flops"]
        assert rank.now["flops"] == approx(theirs - spared, rel=0.001)
        guide = (ROOT / "docs/guides/large-trainers.md").read_text()
        assert f"{1 - rank.now['flops'] / theirs:.0%} below torchtitan's" in guide
    with subtests.test("straggler"):
        ranks = results["straggler"]
        assert [rank.now["busy_seconds"] for rank in ranks] == [None, None]
        assert "inside a CUDA graph cannot be timed" in ranks[0].output
        (account,) = why(ranks[0].folder / "logs").values()
        # A busy machine is truly short of cores.
        findings = [f for f in account["findings"] if not f["kind"].startswith("cpu_")]
        speed = [finding for finding in findings if finding["section"] == "speed"]
        assert (speed[0]["kind"], speed[0]["ranks"]) == ("data", [1]), speed
        # On a busy machine rank 0's own work may be worth a word. Its wait for rank 1 is not.
        work = ranks[0].now["busy_outside_graphs_seconds"] / (13 * 0.7)
        for finding in (finding for finding in findings if 0 in finding["ranks"]):
            assert finding["cost"] <= work, finding
        assert ranks[1].now["busy_outside_graphs_seconds"] > 13 * 0.7
    with subtests.test("unknown"):
        (rank,) = results["unknown"]
        assert rank.now["flops"] == rank.now["tokens"] * rank.own["token_flops"]
        assert rank.now["info"]["flops_source"] == "trainer"
        assert "FLOPs and MFU are the trainer's own" in rank.output


@pytest.mark.parametrize("route", ["instrument", slow("run")])
def test_our_figures_are_those_of_torchtitan_0_3(node, subtests, route):
    cases = {
        "tp_pp": Case(tp=2, pp=2, steps=2),
        "saving": Case(checkpoints="async", save_seconds=1.0),
    }
    older = {"python": ROOT / ".venv-cuda/bin/python", "script": "titan_03_job.py"}
    guide = ROUTES[route] and GUIDE.replace("trainer.engine.", "trainer.")
    results = run_cases(node, cases, on_cpu=True, guide=guide, **older)
    compare(subtests, cases, results, ON_CPU_CHECKS)
