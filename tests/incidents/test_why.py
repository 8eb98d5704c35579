"""The account of logs that are written here from docs/run-log.md and docs/incidents.md."""

import json
import re

import pytest

from otel_train.cli import main
from otel_train.core.incidents import Incident
from otel_train.core.profile import Profile
from otel_train.core.rank_state import RankState
from otel_train.incidents.account import account_of
from otel_train.incidents.run_state import RunState
from tests.support import fleet
from tests.support.incidents import output_of, why
from tests.support.ports import free_port
from tests.support.processes import ROOT
from tests.support.run_logs import START, part, row, write

PLACE = {"file": "data.py", "line": 88, "function": "read_shard"}
LOOP = {"file": "train.py", "line": 40, "function": "main"}


def incident(kind, at, summary="It went wrong.", place=None, ended=None, **evidence):
    made = row("incident", at, global_step=20, summary=summary, pid=7, id=kind)
    ends = {"ended_at": row("", ended)["created_at"]} if ended else {}
    return made | ends | {"kind": kind, "place": place, "evidence": evidence}


def stall(place=LOOP, operation=None, ended=None, group="0", sequence=2105, **evidence):
    call = {
        "operation": operation,
        "group": group,
        "sequence": sequence,
        "is_p2p": False,
        "sizes": [],
    }
    waits = {"waits_for_ranks": bool(operation), "collectives": [call] * bool(operation)}
    return incident("stall", 29, place=place, ended=ended, stack=[place], **waits, **evidence)


WAITS = stall(operation="all_reduce")
FROM_PEER = incident("crash", 30, "The rank failed with RuntimeError.", from_peer=True)


def raised(at):
    error = {"type": "KeyError", "message": "'shard'"}
    return incident("crash", at, "The rank failed with KeyError.", exception=error)


def aborted(at):
    summary = "The rank was aborted by NCCL's watchdog, as on a timeout."
    return incident("crash", at, summary, lost=True, aborted=True, phase=None, resident_bytes=None)


def killed(at, **evidence):
    return incident(
        "crash", at, "The rank died.", lost=True, phase=None, resident_bytes=None, **evidence
    )


def sample(phase="other", at=269):
    return row("sample", at, global_step=20, phase=phase)


def end(state, at=31):
    return row("end", at, state=state, global_step=20)


def job(*endings, **options):
    """Ranks that have ended 20 steps after 29 s, and then go on with their own rows."""
    return [
        part(range(1, 21), lambda _: 1, rank=rank, size=len(endings), end=None, **options) + rows
        for rank, rows in enumerate(endings)
        if rows is not None
    ]


@pytest.mark.parametrize(
    ("ranks", "blamed", "verdict"),
    [
        (
            job(*[[WAITS, sample()]] * 37, [stall(PLACE), sample()], *[[WAITS, sample()]] * 26),
            [37],
            "Rank 37 on h was in `read_shard` (data.py:88) for 4 min. "
            "The other 63 ranks waited for it in all_reduce 2,105.",
        ),
        (
            job(*[[stall(PLACE), sample()]] * 4),
            [0, 1, 2, 3],
            "All 4 ranks were in `read_shard` (data.py:88) for 4 min.",
        ),
        (
            job([stall(behind="device"), sample()], [stall(PLACE, behind="host"), sample()]),
            [1],
            "Rank 1 on h was in `read_shard` (data.py:88) for 4 min. "
            "Rank 0 waited for it in `main` (train.py:40).",
        ),
        (
            job([WAITS, sample()], [WAITS, sample()]),
            [],
            "Both ranks waited for 4 min in all_reduce 2,105. No rank is behind the others.",
        ),
        (
            job([WAITS, sample()], [stall(PLACE, "broadcast"), sample()]),
            [0, 1],
            "Rank 0 on h called all_reduce 2,105 in `main` (train.py:40), while rank 1 called "
            "broadcast 2,105 in `read_shard` (data.py:88). They waited for each other for 4 min.",
        ),
        (
            job([WAITS, sample()], [end("finished")]),
            [1],
            "Rank 1 on h finished early, after step 20. Rank 0 waited for it in all_reduce 2,105.",
        ),
        (
            job([WAITS, sample()], None),
            [],
            "Rank 0 on h waited for 4 min in all_reduce 2,105. Nothing is known of rank 1, so "
            "look there.",
        ),
        (
            job(
                [WAITS, incident("crash", 269, lost=True, phase=None, resident_bytes=None)],
                [stall(PLACE), sample()],
            ),
            [1],
            "Rank 1 on h was in `read_shard` (data.py:88) for 4 min. "
            "Rank 0 waited for it in all_reduce 2,105.",
        ),
        (
            job(
                [FROM_PEER, end("failed")],
                [raised(33), end("failed", 34)],
            ),
            [1],
            "Rank 1 on h failed with KeyError, after step 20. "
            "Rank 0 on h failed only on losing touch with a peer.",
        ),
        (
            job([FROM_PEER, end("failed")], []),
            [1],
            "Rank 1 on h fell silent after step 20. "
            "Rank 0 on h failed on losing touch with a peer.",
        ),
        (
            job(
                [
                    end("finished"),
                    incident("crash", 32, "The rank exited with status 3.", exit_status=3),
                ]
            ),
            [0],
            "The process exited with status 3, after step 20.",
        ),
        (job([], []), [], "The logs break off at step 20, as when a job or its node is killed."),
    ],
)
def test_the_verdict(tmp_path, ranks, blamed, verdict):
    account = why(write(tmp_path, *ranks))["toy"]
    assert (account["verdict"], account["ranks"], account["healthy"]) == (verdict, blamed, False)


def on_device(*endings, device="NVIDIA H100 80GB HBM3"):
    ranks = job(*endings)
    for rows in ranks:
        rows[0]["info"]["device"] = device
    return ranks


def holding_gil(*stack):
    place = stack[-1] if stack else None
    return [incident("stall", 29, place=place, silent="gil", stack=stack), sample()]


FORWARD = {"file": "model.py", "line": 7, "function": "forward"}
MODULE_CALL = {"file": "torch/nn/modules/module.py", "line": 1, "function": "_call_impl"}
IN_LAUNCH = holding_gil(LOOP, MODULE_CALL, FORWARD)
ON_GPU = [stall(behind="device", phase="forward"), sample()]
UNANSWERED = [stall(behind="device", phase="forward", device_is_silent=True), sample()]
WAITING, READING = [WAITS, sample()], [stall(PLACE), sample()]


@pytest.mark.parametrize(
    ("ranks", "blamed", "words"),
    [
        (
            on_device(IN_LAUNCH, READING, WAITING),
            [1],
            "Rank 0 on h was silent, as when a launch waits for room in the GPU's queue.",
        ),
        (on_device(holding_gil(), READING, READING), [1, 2], "were in `read_shard`"),
        (on_device(IN_LAUNCH, ON_GPU, WAITING), [1], "stuck on the GPU"),
        (on_device(IN_LAUNCH, [end("finished")], WAITING), [1], "finished early"),
        (on_device(IN_LAUNCH, holding_gil(LOOP, PLACE), WAITING), [1], "with the GIL held"),
        (
            on_device(IN_LAUNCH, [stall(PLACE, "broadcast"), sample()], WAITING, WAITING),
            [1],
            "called broadcast",
        ),
        # With no other suspect, or only a majority that no hook sees waiting, it is the cause.
        (on_device(IN_LAUNCH, WAITING, WAITING), [0], "with the GIL held"),
        (on_device(IN_LAUNCH, ON_GPU, ON_GPU), [0], "with the GIL held"),
        (on_device(IN_LAUNCH, READING, device="cpu"), [0], "with the GIL held"),
        (on_device(UNANSWERED, [end("finished")]), [1], "finished early"),
        (on_device(UNANSWERED, ON_GPU, WAITING), [1], "stuck on the GPU"),
        (on_device(UNANSWERED, WAITING), [], "Rank 0 on h got no answer from its GPU for 4 min"),
    ],
)
def test_a_rank_whose_launch_queue_may_be_full_is_the_last_suspect(tmp_path, ranks, blamed, words):
    account = why(write(tmp_path, *ranks))["toy"]
    assert (account["ranks"], account["healthy"]) == (blamed, False)
    assert words in account["verdict"]


JUST_STALLED = [WAITS, sample(at=40)]
NOT_YET = [sample(at=39)]


@pytest.mark.parametrize(
    ("ranks", "blamed", "words"),
    [
        (on_device(JUST_STALLED, NOT_YET, NOT_YET), [], "No stall has come from ranks 1 and 2"),
        (on_device([ON_GPU[0], sample(at=40)], NOT_YET), [], "so the cause is not known"),
        (on_device([IN_LAUNCH[0], sample(at=40)], NOT_YET), [], "so the cause is not known"),
        (
            on_device(JUST_STALLED, [stall(PLACE, "broadcast"), sample(at=40)], NOT_YET),
            [],
            "so the cause is not known",
        ),
        # A rank's own evidence can settle it, and so can the time that has passed.
        (on_device([stall(PLACE), sample(at=40)], NOT_YET), [0], "was in `read_shard`"),
        (on_device(WAITING, [sample()]), [1], "Rank 1 on h recorded no stall, so look there."),
        (on_device(WAITING, []), [1], "Rank 1 on h fell silent after step 20"),
        (on_device(IN_LAUNCH, WAITING, None), [], "Nothing is known of rank 2"),
        (on_device([], WAITING, None), [], "Nothing is known of rank 2"),
        (on_device([FROM_PEER, end("failed")], None), [], "Nothing is known of rank 1"),
        (on_device([end("finished")], None), [], "finished at step 20. Nothing is known of rank 1"),
    ],
)
def test_no_rank_is_blamed_or_cleared_before_it_is_heard_from(tmp_path, ranks, blamed, words):
    account = why(write(tmp_path, *ranks))["toy"]
    assert (account["ranks"], account["healthy"]) == (blamed, False)
    assert words in account["verdict"]


def live(ranks, now, *rows):
    """Made-up ranks at an endpoint. The first few have each recorded one of the rows."""
    incidents = [[Incident.from_json(row)] for row in rows] + [[]] * len(ranks)
    states = []
    for rank, own in zip(ranks, incidents, strict=False):
        rank.advance(START + now)
        states.append(RankState(rank.snapshot(START + now), own, seen_at=START + now))
    return RunState("llama", states)


@pytest.mark.parametrize(
    ("behind", "blamed", "words"),
    [(0, (), "No stall has come from ranks 1 and 2 so far"), (1, (2,), "is stuck in backward")],
)
def test_just_after_the_first_stall_only_the_counters_can_name_a_rank(behind, blamed, words):
    ranks = fleet.job(3, START, pp=1)
    live(ranks, 29)
    for rank in ranks:
        rank.held_in = "backward"
    ranks[2].collectives_behind = behind
    verdict = account_of(live(ranks, 40, WAITS)).verdict
    assert (verdict.ranks, verdict.healthy) == (blamed, False)
    assert words in verdict.sentence


@pytest.mark.parametrize(("steps_left", "blamed"), [(0, ()), (1, (0,))])
def test_a_rank_that_holds_the_gil_after_the_runs_last_step_is_not_stuck(steps_left, blamed):
    ranks = fleet.job(2, START, pp=1, first_step=100_000 - 14 - steps_left)
    live(ranks, 29)
    ranks[0].frozen, ranks[0].steps, ranks[1].held_in = True, 13, "other"
    assert account_of(live(ranks, 269, holding_gil(LOOP, PLACE)[0])).verdict.ranks == blamed


def test_a_lost_peer_is_not_put_down_to_the_network_before_the_others_are_heard_from():
    ranks = fleet.job(2, START, pp=1)
    live(ranks, 30)
    ranks[0].state, ranks[1].frozen = "failed", True
    verdict = account_of(live(ranks, 32, FROM_PEER)).verdict
    assert verdict.ranks == () and "Nothing has come from rank 1 since" in verdict.sentence


def with_rank_1_last_heard_at(steps, recorded):
    ranks = fleet.job(2, START, pp=1)
    live(ranks, 40)
    ranks[1].frozen, ranks[1].steps = True, steps
    return account_of(live(ranks, 40, recorded))


@pytest.mark.parametrize(
    ("steps", "blamed", "words"),
    [(18, (), "Nothing has come from rank 1 for the step before"), (19, (0,), "NaN at step 20")],
)
def test_a_nan_is_not_put_down_to_the_rank_that_only_publishes_first(steps, blamed, words):
    verdict = with_rank_1_last_heard_at(steps, incident("nonfinite", 40, loss="NaN")).verdict
    assert (verdict.ranks, verdict.healthy) == (blamed, False)
    assert words in verdict.sentence


@pytest.mark.parametrize(
    ("steps", "blamed", "words"),
    [(19, (), "Nothing has come from rank 1 for that step"), (20, (0,), "had a spike")],
)
def test_a_spike_is_not_put_down_to_the_rank_that_only_publishes_first(steps, blamed, words):
    account = with_rank_1_last_heard_at(steps, incident("loss_spike", 40, figure="loss", loss=9.0))
    [spike] = (finding for finding in account.findings if finding.kind == "loss_spike")
    assert (spike.ranks, spike.advice is None) == (blamed, not blamed)
    assert words in spike.sentence


def bad_step(step, kind="nonfinite", **evidence):
    made = incident(kind, 9 + step, losses_before=[1.0], **evidence) | {"global_step": step}
    return [made, end("finished")]


SHARED_NAN = bad_step(15, figure="grad_norm", loss=1.0, grad_norm="NaN")


@pytest.mark.parametrize(
    ("odd", "blamed", "words"),
    [
        (SHARED_NAN, [], "The ranks share their gradients, so the batch may be any rank's."),
        (bad_step(15, loss="NaN"), [1], "Look at the batch that this rank had at that step."),
        (bad_step(15, figure="grad_norm", suspect="empty_rows"), [1], "Drop empty samples"),
    ],
)
def test_a_gradient_that_all_ranks_share_blames_none_of_them(tmp_path, odd, blamed, words):
    account = why(write(tmp_path, *job(SHARED_NAN, odd, SHARED_NAN)))["toy"]
    assert account["ranks"] == blamed and "NaN at step 15" in account["verdict"]
    assert words in account["findings"][0]["advice"]


def test_the_only_rank_that_takes_the_norm_is_not_blamed_for_it(tmp_path):
    account = why(write(tmp_path, *job(SHARED_NAN, bad_step(16, loss="NaN"))))["toy"]
    assert account["ranks"] == [] and "NaN at step 15" in account["verdict"]


@pytest.mark.parametrize(("kind", "loss"), [("nonfinite", "NaN"), ("loss_spike", 9.0)])
def test_the_indices_of_both_batches_that_may_be_guilty_are_shown(tmp_path, kind, loss):
    batches = {"indices": list(range(100, 140)), "batch_before": {"indices": [7, 3]}}
    rows = bad_step(15, kind, figure="loss", loss=loss, **batches)
    out = output_of("why", write(tmp_path, *job(rows)))
    assert "indices at step 15: 100, 101," in out and "115 and 24 more, which the run log" in out
    assert "indices at step 14: 7 and 3." in out


def test_the_batch_before_is_cleared_where_the_other_ranks_had_a_finite_loss(tmp_path):
    odd = bad_step(15, loss="NaN", indices=[4], batch_before={"indices": [7]})
    out = output_of("why", write(tmp_path, *job(bad_step(16, loss="NaN", indices=[9]), odd)))
    assert [line.strip() for line in out.splitlines() if "indices" in line] == [
        "The data set's indices at step 15 on rank 1: 4."
    ]


def test_with_no_flight_recorder_it_is_not_said_that_no_rank_is_behind(tmp_path):
    waits = incident("stall", 29, place=LOOP, waits_for_ranks=True, collectives=[])
    assert why(write(tmp_path, *job(*[[waits, sample()]] * 2)))["toy"]["verdict"] == (
        "Both ranks waited for 4 min in `main` (train.py:40). "
        "The flight recorder does not show whether they are in the same collective."
    )


@pytest.mark.parametrize(
    ("waits", "behind", "ahead"),
    [
        ([("0", 46), ("0", 45), ("0", 46)], "Rank 1 on h was", "the other 2 ranks"),
        ([("0", 45), ("0", 46), ("0", 45)], "Ranks 0 and 2 on h were", "rank 1"),
        ([("0", 47), ("0", 45), ("0", 46)], "Rank 1 on h was", "the other 2 ranks"),
        ([("1", 9), ("0", 45), ("0", 46)], "Rank 1 on h was", "rank 2"),
    ],
)
def test_a_collective_that_only_some_ranks_have_finished_blames_none(
    tmp_path, waits, behind, ahead
):
    ranks = [[stall(LOOP, "all_reduce", None, *wait), sample()] for wait in waits]
    account = why(write(tmp_path, *job(*ranks)))["toy"]
    assert account["verdict"] == (
        f"{behind} still in all_reduce 45 after 4 min, although {ahead} had finished it."
    )
    assert account["ranks"] == []
    assert account["findings"][0]["advice"].startswith("Look at the network.")


RAISED = [raised(30), end("failed")]


@pytest.mark.parametrize(
    ("ranks", "causes", "effects"),
    [
        (job([WAITS, aborted(90)], RAISED, [WAITS, killed(60)]), [[1]], [0, 2]),
        (job([aborted(30.2)], RAISED, [aborted(33)]), [[1]], [0, 2]),
        (job([aborted(30.2)], [killed(30)]), [[1]], [0]),
        (job([WAITS, aborted(90)], [aborted(30)]), [[1]], [0]),
        (job([aborted(34)], [end("stopped")]), [[1]], [0]),
        (job([aborted(45)], []), [[1]], [0]),
        (job([aborted(30)], [end("stopped")], [end("finished", 28)]), [[0]], [1]),
        (job([aborted(30)], [aborted(30.1)], [end("stopped")]), [[]], [0, 1, 2]),
        (job([killed(32)], RAISED), [[1], [0]], []),
        (job([WAITS, killed(90, killed_for_memory=True)], RAISED), [[1], [0]], []),
    ],
)
def test_a_rank_that_is_ended_for_want_of_a_peer_is_an_effect(tmp_path, ranks, causes, effects):
    account = why(write(tmp_path, *ranks))["toy"]
    crashes = [finding for finding in account["findings"] if finding["kind"] == "crash"]
    assert [finding["ranks"] for finding in crashes] == causes
    assert (account["ranks"], crashes[0]["affected_ranks"]) == (causes[0], effects)


def test_waiting_for_a_rank_that_saves_is_only_a_note(tmp_path):
    ranks = job([end("finished", 99)], [stall(operation="barrier", ended=70), end("finished", 99)])
    for rows in ranks:
        rows[-1]["global_step"] = 30
    account = why(write(tmp_path, *ranks))["toy"]
    assert account["healthy"]
    assert [f["section"] for f in account["findings"] if f["kind"] == "stall"] == ["note"]


def test_what_ended_an_earlier_start_is_told(tmp_path):
    [first] = job([raised(30), end("failed")])
    account = why(write(tmp_path, first + part(range(21, 41), lambda _: 1, at=100)))["toy"]
    assert account["verdict"] == "The run finished at step 40."
    earlier = "Before a restart, the process failed with KeyError, after step 20."
    assert account["findings"][0]["sentence"] == earlier


def paced(*changes, stages=False):
    """Ranks with steps of 1 s. A change is a function of the step that gives its row's figures."""
    ranks = job(*[[end("finished")]] * len(changes))
    for rank, (rows, change) in enumerate(zip(ranks, changes, strict=True)):
        rows[0]["labels"]["pp_rank"] = str(rank * stages)
        for step in rows[2:-1]:
            step |= {"busy_seconds": 1, "phase_seconds": {"forward": 0.4, "backward": 0.6}}
            step |= change(step["global_step"]) if callable(change) else change
    return ranks


def uneven(parity):
    return lambda step: {"tokens": 50, "busy_seconds": 0.5} if step % 2 == parity else {}


def with_profile(**figures):
    [rows] = paced({})
    sums = {"steps": 19, "busy_seconds": 19, "tokens": 0, "padding_tokens": 0, "step_tokens": {}}
    rows[-1]["profile"] = {**sums, "phase_seconds": {"forward": 15, "other": 5}, **figures}
    return [rows]


@pytest.mark.parametrize(
    ("ranks", "kind", "words"),
    [
        (paced({}, {}), "nothing", "Nothing stands out"),
        (paced({"phase_seconds": {"data": 0.4, "forward": 0.6}}), "data", "for 400 ms of a step"),
        (paced({"phase_seconds": {"other": 0.3, "forward": 0.7}}), "other", "spends 300 ms of"),
        (paced({"padding_tokens": 45}), "padding", "Padding makes up 45% of the tokens."),
        (paced(uneven(0), uneven(1)), "uneven_tokens", "has 1.3 times the mean"),
        (
            paced({"busy_seconds": 0.6}, {}, {"busy_seconds": 0.6}),
            "straggler",
            "Rank 1 on h is slow",
        ),
        (
            paced({"busy_seconds": 0.6}, {"busy_seconds": 0.6}, {}, stages=True),
            "pipeline_stage",
            "stage 2 (rank 2) is overloaded. It is busy for 1.0 s of each step, against 600 ms",
        ),
        (paced({"busy_seconds": 0.28}, {"busy_seconds": 0.27}), "waiting", "up for 720 ms of a"),
        (with_profile(gc_seconds=4), "gc", "Garbage collection takes 211 ms of a step"),
    ],
)
def test_what_limits_a_run_whose_log_has_no_parts(tmp_path, ranks, kind, words):
    account = why(write(tmp_path, *ranks))["toy"]
    [finding] = account["findings"]
    assert finding["kind"] == kind
    assert words in finding["sentence"]
    assert bool(finding["saving"]) == (kind != "nothing")
    # These logs have no sampled line, and no setting mends a slow rank.
    assert bool(finding["advice"]) == (kind not in ("nothing", "other", "straggler"))
    assert sum(account["budget"].values()) == pytest.approx(20 / 19 if kind == "gc" else 1)


def test_checkpoints_are_a_note_and_no_limit_on_the_speed(tmp_path):
    ranks = paced({"phase_seconds": {"checkpoint": 0.25, "forward": 1}})
    speed, note = why(write(tmp_path, *ranks))["toy"]["findings"]
    assert (speed["kind"], note["section"], note["saving"]) == ("nothing", "note", None)
    assert note["sentence"] == "Checkpoints take 20% of the time."


@pytest.mark.parametrize("busy", ["busy_seconds", "busy_outside_graphs_seconds"])
def test_time_that_may_be_a_wait_is_not_counted_as_the_scripts_own(tmp_path, busy):
    """Each rank works for 4 s of 20 between its steps. Rank 0 waits there for 12 s more."""
    ranks = paced({}, {})
    for rows, waited in zip(ranks, (12, 0), strict=True):
        phases = {"other": 4 + waited, "data": 12 - waited, "backward": 4}
        replays = 4 * (busy != "busy_seconds")
        profile = {"steps": 19, "phase_seconds": phases, busy: 20 - waited - replays}
        rows[-1] = rows[-1] | {"profile": profile}
    data, own = why(write(tmp_path, *ranks))["toy"]["findings"]
    assert (data["kind"], data["ranks"], data["saving"]) == ("data", [1], 0.6)
    assert (own["kind"], own["ranks"], own["saving"]) == ("other", [0, 1], 0.2)


def slow_step(phase, waited):
    times = {"step_seconds": 5, "usual_seconds": 1, "wait_growth_seconds": waited}
    slow = incident("slow_step", 24, "Step 20 was slow.", phase=phase, **times)
    return [slow | {"steps": [20]}, end("finished")]


@pytest.mark.parametrize(
    ("ranks", "slow", "waiting"),
    [
        ([("backward", None), ("data", 0)], [1], [0]),
        ([("forward", None), ("data", None), ("other", None)], [1], [0, 2]),
        ([("backward", None), ("backward", None)], [0, 1], []),
        ([("backward", 0), ("data", 0)], [0, 1], []),
    ],
)
def test_a_rank_whose_waits_are_not_timed_is_not_blamed_for_anothers_slow_step(
    tmp_path, ranks, slow, waiting
):
    findings = why(write(tmp_path, *job(*(slow_step(*rank) for rank in ranks))))["toy"]["findings"]
    named = [(f["ranks"], f["affected_ranks"]) for f in findings if f["kind"] == "slow_step"]
    assert named == [(slow, waiting)]


@pytest.mark.parametrize(("busy_share", "kinds"), [(0.95, ["nothing"]), (0.75, ["straggler"])])
def test_a_live_run_with_a_slow_rank_is_not_told_that_nothing_stands_out(busy_share, kinds):
    ranks = []
    for rank, share in zip(fleet.job(2, 0.0, pp=1), (busy_share, 0.97), strict=True):
        rank.busy_share = share
        rank.advance(200)
        profile = {"steps": 99, "busy_seconds": rank.busy, "phase_seconds": rank.phases}
        ranks.append(RankState(rank.snapshot(200), profile=Profile(**profile)))
    account = account_of(RunState("llama", ranks))
    assert account.verdict.healthy == (kinds == ["nothing"])
    assert [finding.kind for finding in account.findings] == kinds


def test_what_cannot_be_read_is_named_and_the_rest_is_reported(tmp_path, capsys):
    folder = write(tmp_path / "logs", *job([WAITS, sample()], [stall(PLACE), sample()], [], []))
    (folder / "rank-2.jsonl").write_bytes(b"\x89PNG\n" * 5)
    lines = (folder / "rank-3.jsonl").read_text().splitlines()
    (folder / "rank-3.jsonl").write_text("\n".join([*lines[:4], lines[4][:30], *lines[5:]]))
    dead = f"127.0.0.1:{free_port()}"
    assert main(["why", str(folder), str(tmp_path / "gone"), dead]) == 0
    out, err = capsys.readouterr()
    assert "Rank 1 on h was in `read_shard`" in out
    assert "This account lacks rank 2." in out
    for words in (
        "gone does not exist",
        "rank-2.jsonl is no run log",
        "rank-3.jsonl: line 5",
        dead,
    ):
        assert words in err
    assert main(["why", dead]) == main(["why", str(tmp_path / "gone")]) == 2


@pytest.mark.parametrize(
    "kind", ["stall", "crash", "slow_step", "loss_spike", "nonfinite", "diverged"]
)
@pytest.mark.parametrize("junk", [None, 3, "text", [[]], [{}], {"a": 1}])
def test_evidence_of_the_wrong_shape_raises_nothing(tmp_path, kind, junk):
    names = ("stack", "collectives", "workers", "exception", "cause", "figure", "loss", "lines")
    odd = incident(kind, 29, **dict.fromkeys(names, junk))
    ranks = job([odd, end("failed") | {"profile": junk}], [odd | {"evidence": junk, "place": junk}])
    assert output_of("why", write(tmp_path, *ranks)).startswith("toy  (2 ranks)")


def test_a_logs_text_cannot_drive_the_terminal(tmp_path):
    place = {**PLACE, "function": "[red]\x1b[2J"}
    out = output_of("why", write(tmp_path, *job([stall(place), sample()])))
    assert r"data.py:88 in [red]\x1b[2J" in out
    assert "\x1b" not in out


def test_a_log_of_the_first_release_is_read():
    [account] = json.loads(output_of("why", "--json", ROOT / "tests/data/run-log-format-1"))["runs"]
    assert account["findings"][-1]["kind"] == "old_version"


@pytest.mark.parametrize(
    ("happening", "end"),
    [
        (stall(), None),
        (WAITS, None),
        (stall(silent="gil"), None),
        (FROM_PEER, "failed"),
        (raised(30), "failed"),
        (killed(30), "lost"),
        (aborted(30), "lost"),
    ],
)
def test_a_job_of_one_process_hears_of_no_rank_and_no_network(tmp_path, happening, end):
    rows = [*part(range(1, 21), float, end=None), happening]
    text = output_of("why", write(tmp_path, rows + [row("end", 31, state=end)] * bool(end)))
    assert text.startswith("toy  (one process on h)\nThe process ")
    assert not re.search(r"(?i)\brank|network|peer|launcher", text), text


def test_goodput_is_left_out_where_nothing_was_lost_but_stays_in_the_json(tmp_path):
    assert "oodput" not in output_of("why", write(tmp_path, part(range(1, 61), float)))
    assert why(tmp_path)["toy"]["goodput"]["goodput"] == pytest.approx(60 / 69)
