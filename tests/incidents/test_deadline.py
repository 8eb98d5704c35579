"""When `abort_after` ends a job, on made-up ranks that each have a node of their own."""

import pytest

from otel_train.core.evidence import Stall
from otel_train.core.incidents import Incident
from otel_train.core.records import Progress, Snapshot
from otel_train.incidents.deadline import CLOSED, Deadline

LABELS = {"run_id": "r", "rank": "0"}
WAITS = {"is_waiting": True}


def first_exit(*ranks, seconds=60, has_store=True, closes_at=3600, neighbour=None):
    """The second at which the first rank leaves, if one does in an hour with no step."""
    count = [0]

    def add_to_count(amount):
        count[0] += amount
        return None if not has_store else count[0] if now < closes_at else CLOSED

    def node_ranks():
        return [Snapshot(LABELS, phase=neighbour, age_seconds=now)] if neighbour else []

    deadlines = [Deadline(seconds, add_to_count, node_ranks) for _ in ranks]
    for now in range(1, 3600):
        for deadline, rank in zip(deadlines, ranks, strict=True):
            if deadline.wait(1) and deadline.has_passed(*reading(now, **rank)):
                return now
    return None


def reading(
    now, phase="other", moves_until=0, is_waiting=False, compiles=False, stalls_at=10, **snapshot
):
    progress = Progress(phase, {}, now, 0, last_event_at=min(now, moves_until))
    evidence = Stall(waits_for_ranks=is_waiting, is_compiling=compiles)
    stall = Incident("stall", 5, "", 0, evidence) if now >= stalls_at else None
    return Snapshot(LABELS, global_step=5, phase=phase, **snapshot), progress, stall


@pytest.mark.parametrize(
    ("other", "earliest"),
    [
        ({}, 60),
        (WAITS, 60),
        ({"state": "failed"}, 60),
        ({"target_steps": 6}, 60),
        *(({"phase": phase}, 600) for phase in ("startup", "eval", "generate", "checkpoint")),
        ({"phase": "eval", "moves_until": 2000}, 2600),
        ({"compiles": True}, 600),
        ({"moves_until": 100}, 160),
        ({"moves_until": 3600}, 600),
        ({"max_step_seconds": 100, "stalls_at": 300}, 300),
    ],
)
def test_a_rank_that_waits_leaves_when_the_other_ranks_time_is_up(other, earliest):
    # The ranks hear of each other every 15 s.
    assert earliest - 15 <= first_exit(WAITS, other) <= earliest + 30


@pytest.mark.parametrize(
    "other",
    [
        {"target_steps": 5},
        {"target_steps": 4},
        {"phase": "idle"},
        {"state": "finished"},
        {"phase": "eval", "moves_until": 3600},
    ],
)
def test_nobody_leaves_while_a_rank_owes_no_step(other):
    assert first_exit(WAITS, other) is None
    assert first_exit({}, other) is None  # as when it waits by polling for a file


def test_a_rank_that_cannot_hear_the_others_takes_them_to_be_saving():
    assert first_exit(WAITS, has_store=False) == 600


@pytest.mark.parametrize(
    ("other", "closes_at", "earliest"),
    [({}, 58, 60), ({}, 40, 60), ({}, 20, 600), ({"state": "finished"}, 100, 660)],
)
def test_a_store_that_closes_delays_no_rank_whose_time_was_nearly_up(other, closes_at, earliest):
    assert earliest <= first_exit(WAITS, other, closes_at=closes_at) <= earliest + 30


@pytest.mark.parametrize(("phase", "earliest"), [("checkpoint", 585), ("forward", 60)])
def test_a_neighbour_that_has_fallen_silent_has_the_time_of_its_last_phase(phase, earliest):
    assert earliest <= first_exit(WAITS, neighbour=phase) <= earliest + 30


def test_no_rank_leaves_before_the_stall_has_been_recorded():
    assert first_exit({}, seconds=10) == 14
    assert first_exit({"stalls_at": 3600}) is None
