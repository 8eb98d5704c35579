"""The budget across ranks, on a job that is worked out step by step, with noise in its times."""

import json
import random

import pytest
from pytest import approx

from otel_train.core.profile import CpuUse, Profile
from otel_train.core.rank_state import RankState
from otel_train.core.records import Snapshot, StepRecord
from otel_train.incidents.account import account_of
from otel_train.incidents.profiling.sums import StepSums
from otel_train.incidents.profiling.trend import Trend
from otel_train.incidents.run_state import RunState

H100 = "NVIDIA H100 80GB HBM3"
USUAL = {"compute": 1.0, "wait_dp": 0.05, "tokens": 1000, "document_tokens": 500, "gc": 0}


def job(change=lambda rank, step: {}, ranks=4, steps=400, stages=1, hosts=1, info=(), **profile):
    """Each rank has its parts, and all wait for the last. `change` alters one rank's step."""
    chance = random.Random(0)
    kept = [(StepSums(), Trend()) for _ in range(ranks)]
    for step in range(2, steps + 2):
        figures = [USUAL | change(rank, step) for rank in range(ranks)]
        for own in figures:
            own["compute"] = own["compute"] * chance.uniform(0.99, 1.01) + own["gc"]
        names = ("ideal", "compute", "data", "starved", "recomputation", "optimizer")
        busy = [sum(own.get(name, 0) for name in names) for own in figures]
        last = max(seconds + own.get("eval", 0) for seconds, own in zip(busy, figures, strict=True))
        for own, seconds, (sums, trend) in zip(figures, busy, kept, strict=True):
            parts = {name: s for name, s in own.items() if name in names or "wait" in name}
            parts["wait_dp"] += last - seconds - own.get("eval", 0)
            phases = {"forward": (total := sum(parts.values())), "eval": own.get("eval", 0)}
            given = {n: own[n] for n in ("tokens", "document_tokens", "flops") if n in own}
            record = StepRecord(step, step, 0.0, total, phases, seconds, parts=parts, **given)
            sums.add(record._replace(reductions=own.get("reductions", 1)), own["gc"])
            trend.add(record)
    states = []
    for rank, (sums, trend) in enumerate(kept):
        labels = {"rank": rank, "host": f"n{rank % hosts}", "pp_rank": rank * stages // ranks}
        own = {"world_size": ranks, "device": "cpu", **dict(info)}
        labels, own = ({k: str(v) for k, v in one.items()} for one in (labels, own))
        whole = sums.profile(has_peers=True).revised(course=trend.course(), **profile)
        stored = Profile.from_json(json.loads(json.dumps(whole.to_json())))
        states.append(RankState(Snapshot(labels, own, state="finished"), profile=stored))
    return states


def account(ranks, *earlier):
    return account_of(RunState("job", ranks, earlier, is_going=False)).to_json()


def named(ranks, *earlier):
    found = account(ranks, *earlier)["findings"]
    return [(f["kind"], f["ranks"], f["saving"]) for f in found if f["section"] == "speed"]


def near(share):
    return approx(share, rel=0.15)


def random_work(figure, usual):
    def change(rank, step):
        scale = random.Random(rank * 1000 + step).uniform(0.5, 1.5)
        return {figure: usual * scale, "compute": scale}

    return change


# Of four numbers between 0.5 and 1.5, the largest is 1.3 on average.
UNEVEN = near(0.3 / 1.35)
CAUSES = {
    "nothing": (lambda rank, step: {}, [("nothing", [], 0)]),
    "one bad worker": (
        lambda rank, step: {"compute": 1.3} if rank == 2 else {},
        [("straggler", [2], near(0.3 / 1.35))],
    ),
    "a worker that is slow now and then": (
        lambda rank, step: {"compute": 2} if rank == 2 and step % 3 == 0 else {},
        [("straggler", [2], near(0.33 / 1.38))],
    ),
    "a bad node": (
        lambda rank, step: {"compute": 1.3} if rank >= 2 else {},
        [("straggler", [2, 3], near(0.3 / 1.35))],
    ),
    "uneven tokens": (random_work("tokens", 1000), [("uneven_tokens", [], UNEVEN)]),
    "uneven documents": (random_work("document_tokens", 500), [("uneven_documents", [], UNEVEN)]),
    "one rank has most tokens": (
        lambda rank, step: {"compute": 1.6, "tokens": 1600} if rank == 1 else {},
        [("uneven_tokens", [1], near(0.45 / 1.65))],
    ),
    "a bad worker, with tokens that do not matter": (
        lambda rank, step: {"compute": 1.3, "tokens": 1010} if rank == 2 else {},
        [("straggler", [2], near(0.3 / 1.35))],
    ),
    "collections in turn": (
        lambda rank, step: {"gc": 0.2} if step % 4 == rank else {},
        [("gc", [0, 1, 2, 3], near(0.2 / 1.25))],
    ),
    "rare collections in turn": (
        lambda rank, step: {"gc": 5} if step % 100 == 25 * rank else {},
        [("gc", [0, 1, 2, 3], near(0.2 / 1.25))],
    ),
    "collections at once": (lambda rank, step: {"gc": 0.2 * (step % 4 == 0)}, [("nothing", [], 0)]),
    "slow batches in turn": (
        lambda rank, step: {"data": 0.2} if step % 4 == rank else {},
        [("data", [0, 1, 2, 3], near(0.2 / 1.25))],
    ),
    "other pauses in turn": (
        lambda rank, step: {"compute": 1.4} if step % 4 == rank else {},
        [("moving_pauses", [], near(0.3 / 1.45))],
    ),
    "slow collectives": (lambda *_: {"wait_tp": 0.45}, [("waiting", [], near(0.3))]),
    "rare slow collectives": (
        lambda rank, step: {"wait_dp": 20} if step % 100 == 50 else {},
        [("waiting", [], near(0.2))],
    ),
    "one rank evaluates": (
        lambda rank, step: {"eval": 5} if rank == 0 and step % 20 == 0 else {},
        [("nothing", [], 0)],
    ),
    "no no_sync": (lambda *_: {"wait_dp": 1, "reductions": 8}, [("no_sync", [], near(7 / 16))]),
    "recomputation": (lambda *_: {"recomputation": 0.35}, [("recomputation", [], near(0.25))]),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_each_cause_is_told_from_the_others_and_priced(cause):
    change, expected = CAUSES[cause]
    assert named(job(change)) == expected


def test_causes_that_come_together_are_ranked_by_their_cost():
    def change(rank, step):
        work = random_work("document_tokens", 500)(rank, step)
        return work | {"compute": work["compute"] + 1.5 * (rank == 3), "wait_tp": 0.6}

    assert [(kind, ranks) for kind, ranks, _ in named(job(change))][:2] == [
        ("straggler", [3]),
        ("waiting", []),
    ]


@pytest.mark.parametrize(
    ("slow", "expected"),
    [
        ((2, 3), ("pipeline_stage", [2, 3], near(0.3 / 1.65))),
        ((3,), ("straggler", [3], near(0.36))),
    ],
)
def test_a_heavy_stage_is_told_from_one_bad_worker_in_it(slow, expected):
    ranks = job(lambda rank, _: {"compute": 1.6} if rank in slow else {}, stages=2)
    assert named(ranks) == [expected]


@pytest.mark.parametrize("seed", range(20))
def test_ranks_that_are_late_at_random_are_not_blamed(seed):
    def change(rank, step):
        return {"compute": 2} if random.Random(seed * 100 + step).randrange(2) == rank else {}

    assert [kind for kind, _, _ in named(job(change, ranks=2, steps=24))] == ["moving_pauses"]


def test_the_parts_add_up_and_lateness_is_no_wait_on_an_axis():
    def change(rank, step):
        return {"ideal": 0.5, "starved": 0.2, "wait_tp": 0.3, "compute": 1 + (step % 4 == rank)}

    parts = {"ideal": 0.5, "compute": 1.25, "starved": 0.2, "imbalance": 0.75}
    assert account(job(change))["budget"] == approx(parts | {"wait_dp": 0.05, "wait_tp": 0.3}, 0.02)


def test_a_rare_wait_stays_on_its_own_axis():
    budget = account(job(lambda _, step: {"wait_other": 30 * (step == 111)}))["budget"]
    assert (budget["wait_other"], budget["wait_dp"]) == approx((30 / 400, 0.05), rel=0.15)


@pytest.mark.parametrize(("hosts", "known", "said"), [(2, 4, True), (1, 4, False), (2, 3, False)])
def test_the_network_is_named_only_where_all_ranks_wait_on_several_hosts(hosts, known, said):
    ranks = job(lambda *_: {"wait_dp": 0.5}, hosts=hosts)[:known]
    [finding] = [f for f in account(ranks)["findings"] if f["kind"] == "waiting"]
    assert ("network" in finding["advice"]) == said
    assert any("wait for rank 3" in detail for detail in finding["details"]) == (known == 3)


@pytest.mark.parametrize(
    ("dtype", "flops", "kinds"),
    [("float32", 40e12, ["fp32"]), ("float32", 1e12, ["nothing"]), ("tf32", 40e12, ["nothing"])],
)
def test_fp32_is_named_where_its_products_take_time(dtype, flops, kinds):
    ranks = job(lambda *_: {"flops": flops}, info={"dtype": dtype, "device": H100})
    assert [kind for kind, _, _ in named(ranks)] == kinds


@pytest.mark.parametrize(
    ("use", "kind", "words"),
    [
        ({"threads": 8}, "threads", "4 ranks on n0 each run 8 on 8 cores"),
        ({"threads": 8, "waiting_seconds": 1}, "nothing", ""),
        ({"cores": 2}, "cpu_contended", "4 ranks on n0 share 2 cores"),
        ({}, "cpu_contended", "Other work competes"),
        ({"throttled_seconds": 50, "quota_cores": 2.5}, "cpu_throttled", "a quota of 2.5 CPUs"),
        ({"throttled_seconds": 50, "quota_cores": 2, "threads": 8}, "threads", "runs 8 on a quota"),
    ],
)
def test_why_a_thread_waits_for_a_core(use, kind, words):
    times = {"step_seconds": 100, "running_seconds": 50, "waiting_seconds": 50}
    [finding] = account(job(cpu=CpuUse(**{**times, "threads": 1, "cores": 8, **use})))["findings"]
    assert (finding["kind"], words in finding["sentence"]) == (kind, True)


def from_step(first, change, only=None):
    return lambda rank, step: change if step >= first and only in (None, rank) else {}


@pytest.mark.parametrize(
    ("change", "steps", "words"),
    [
        (from_step(200, {"compute": 1.11}), 400, "stayed up. What grew most is the forward"),
        (from_step(19_700, {"data": 0.11}), 20_000, "What grew most is data loading, by 110 ms"),
        (from_step(200, {"compute": 1.11}, only=2), 400, "backward on rank 2 on n0, by"),
        (from_step(200, {"wait_dp": 0.16}), 400, "is the wait for data-parallel collectives"),
        (lambda _, step: {"optimizer": step / 2000}, 400, "crept up"),
        (lambda r, step: {"compute": 1 + step / 2000 * (r == 1)}, 400, "on rank 1 on n0, by"),
        (from_step(200, {"compute": 2, "tokens": 2000}), 400, None),
        (from_step(200, {"compute": 1.3, "document_tokens": 2000}), 400, None),
        (lambda _, step: {"compute": 1 + step / 400, "tokens": 1000 + 2.5 * step}, 400, None),
        (from_step(390, {"compute": 1.3}), 400, None),
        (lambda _, step: {"compute": 1.3} if 100 < step < 300 else {}, 400, None),
        (lambda _, step: {"compute": 1.3} if step < 100 else {}, 400, None),
    ],
)
def test_a_slowdown_that_lasts_or_creeps_is_found_and_a_planned_one_is_not(change, steps, words):
    findings = account(job(change, steps=steps, ranks=3))["findings"]
    found = [finding["sentence"] for finding in findings if finding["kind"] == "slowdown"]
    assert [words in sentence for sentence in found] == [True] * bool(words), found
    assert not any("network" in json.dumps(finding) for finding in findings)


def test_a_slowdown_is_found_among_batches_of_uneven_size():
    def change(rank, step):
        return random_work("tokens", 1000)(rank, step) | {"wait_tp": 0.3 * (step > 1000)}

    assert "slowdown" in [kind for kind, _, _ in named(job(change, steps=2000, ranks=8))]


@pytest.mark.parametrize("figure", ["tokens", "document_tokens", "gc", "data"])
def test_no_rank_is_blamed_for_what_the_kept_steps_happen_to_hold(figure):
    def pause(rank, step):
        return {figure: random.Random(rank * 10_000 + step).random()}

    change = pause if figure in ("gc", "data") else random_work(figure, 1000)
    [(kind, _, _)] = named(job(change, steps=1000, ranks=16))
    assert kind == {"tokens": "uneven_tokens", "document_tokens": "uneven_documents"}.get(
        figure, figure
    )


@pytest.mark.parametrize("seed", range(20))
def test_steps_that_vary_at_random_are_no_slowdown(seed):
    def change(_, step):
        return {"compute": random.Random(seed * 1000 + step).uniform(0.5, 1.5)}

    assert [kind for kind, _, _ in named(job(change, ranks=1, steps=200))] == ["nothing"]


def test_the_step_of_a_slowdown_is_placed_within_its_span():
    findings = account(job(from_step(1500, {"compute": 1.2}), steps=4000, ranks=2))["findings"]
    step = int(findings[0]["sentence"].split()[3].replace(",", ""))
    assert step == approx(1500, abs=100)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"wait_tp": 0.2}, "What grew most is the wait for tensor-parallel collectives, by 200 ms"),
        ({"compute": 0.8}, "What shrank most is the forward and backward, by 200 ms"),
        ({"compute": 2, "tokens": 2000}, None),
        ({"compute": 1.03}, None),
    ],
)
def test_across_a_restart_the_part_that_changed_is_named(change, said):
    findings = account(job(lambda *_: change), job())["findings"]
    found = [f["sentence"] for f in findings if f["kind"].startswith("restart")]
    assert [said in sentence for sentence in found] == [True] * bool(said), found
