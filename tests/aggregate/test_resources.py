"""Which histories of a host's resources give a time left. The readings are made up."""

import random

import pytest

from otel_train.aggregate.resources import ResourceTotals
from otel_train.core.resources import (
    DiskRecord,
    FirstPassRecord,
    HolderRecord,
    HostRecord,
    Save,
    Use,
)

MIB, GIB = 2**20, 2**30
LIMIT = 64 * GIB
POLL = 2.4


def nothing(*_):
    return 0


def history(
    process=nothing,
    workers=nothing,
    other=nothing,
    seconds=600,
    first_pass=0,
    steps=int,
    is_sized=True,
):
    """The figures after each reading, by its time. The arguments give bytes for a time."""
    totals, draw, found = ResourceTotals(), random.Random(0), {}
    for at in (n * POLL for n in range(int(seconds / POLL) + 1)):
        own = {"process": GIB + int(process(at, draw)), "workers": int(workers(at, draw))}
        used = min(sum(own.values()) + int(other(at, draw)), LIMIT)
        records = [HolderRecord(at, holder, size) for holder, size in own.items()]
        records.append(HostRecord(at, {"memory": Use(used, LIMIT)}))
        if at < first_pass:
            records.append(FirstPassRecord(at, first_pass - at if is_sized else None, 0.1))
        for record in records:
            totals.add(record, 10 + steps(at))
        found[at] = totals.values(at, "running")
    return found


def warned_at(found):
    return [at for at, values in found.items() if values["resource_seconds_left"]]


def steady(at, _):
    return 10 * MIB * at


@pytest.mark.parametrize(
    ("holder", "size", "within"),
    [
        ("process", steady, 25),
        ("workers", steady, 25),
        ("process", lambda at, draw: 10 * MIB * at + draw.randrange(300 * MIB), 400),
        ("process", lambda at, _: 300 * MIB * (at // 30), 400),
    ],
    ids=["steady", "in the workers", "under batches of changing size", "in leaps"],
)
def test_a_leak_gives_its_holder_and_the_time_left(holder, size, within):
    found = history(**{holder: size})
    assert warned_at(found)[0] <= within
    assert found[600]["host_memory_growth"] == {holder: pytest.approx(10 * MIB, rel=0.25)}
    left = (LIMIT - GIB) / (10 * MIB) - 600
    assert found[600]["resource_seconds_left"] == {"memory": pytest.approx(left, rel=0.25)}


def neighbours(at, draw):
    """Programs that grow for 40 s and end, on a machine that is half full."""
    return 32 * GIB + at % 40 * 50 * MIB + draw.randrange(20 * MIB)


HEALTHY = {
    "a warm-up": {"process": lambda at, _: 50 * MIB * min(at, 15)},
    "an allocator that settles": {"process": lambda at, _: GIB * (1 - 0.7**at)},
    "small buffers that fill": {"process": lambda at, _: 100_000 * min(at, 120)},
    "a long compilation": {
        "process": lambda at, _: 10 * MIB * min(at, 200),
        "steps": lambda at: int(max(at - 200, 0)),
    },
    "eight compilations": {
        "process": lambda at, _: 10 * MIB * min(at, 160),
        "steps": lambda at: int(max(at / 20, at - 152)),
    },
    "a cache that fills in the first pass": {
        "process": lambda at, _: 50 * MIB * min(at, 300) + 1000 * at,
        "first_pass": 300,
    },
    "a cache behind a data set of unknown length": {
        "process": lambda at, _: 150 * MIB * min(at, 300),
        "first_pass": 300,
        "is_sized": False,
    },
    "workers that begin anew in each pass": {
        "workers": lambda at, _: 20 * MIB * (at % 100),
        "first_pass": 100,
    },
    "batches of changing size": {"process": lambda _, draw: draw.randrange(GIB)},
    "neighbours that come and go": {"other": neighbours},
    "a neighbour that grows on an empty machine": {"other": steady},
}


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_memory_never_has_a_time_left(case):
    assert warned_at(history(**HEALTHY[case])) == []


def test_a_leak_outlasts_a_dip():
    times = warned_at(history(lambda at, _: 10 * MIB * (at - 3 * (at > 40)), seconds=96))
    assert times == [n * POLL for n in range(9, 41)]


def test_growth_that_levels_off_is_withdrawn_within_seconds():
    times = warned_at(history(lambda at, _: 50 * MIB * min(at, 400) + 1000 * at))
    assert 400 < times[-1] < 412


def test_the_first_pass_excuses_only_what_fits_and_only_until_it_ends():
    found = history(steady, first_pass=240)
    assert found[120]["first_pass_seconds_left"] == 120
    assert 240 < warned_at(found)[0] < 265
    assert warned_at(history(steady, first_pass=9000))[0] <= 25


def test_a_leak_in_an_endless_pass_has_a_time_left_once_three_quarters_are_in_use():
    found = history(lambda at, _: GIB * at / 10, first_pass=10**6, is_sized=False)
    assert found[240]["host_memory_growth"] == {"process": pytest.approx(GIB / 10)}
    assert "first_pass_seconds_left" not in found[240]
    assert 470 <= warned_at(found)[0] <= 470 + POLL
    assert found[480]["resource_seconds_left"] == {"memory": pytest.approx(150)}


def test_a_leak_is_found_among_neighbours_and_theirs_is_not_the_ranks():
    found = history(steady, other=neighbours)
    assert all("process" in found[at]["host_memory_growth"] for at in found if at > 25)
    theirs = history(other=lambda at, _: 40 * GIB + 10 * MIB * at)[600]
    assert theirs["host_memory_growth"] == {"other": pytest.approx(10 * MIB)}


@pytest.mark.parametrize(
    ("state", "last", "is_kept"),
    [("failed", 30, True), ("running", 256, True), ("running", 30, False), ("finished", 30, False)],
)
def test_the_growth_that_led_to_the_limit_is_kept_there_and_after_a_failure(state, last, is_kept):
    totals = ResourceTotals()
    for at, count in enumerate([*range(16, 257, 8), last, last]):
        totals.add(HolderRecord(at, "process", files=Use(count, 256)), 10 + at)
        values = totals.values(at, "running")
    values = totals.values(at, state)
    assert values.get("open_files_growth") == ({"process": 8} if is_kept else None)
    assert values["resource_used_ratios"] == {"open_files": 1 if is_kept else 0.1172}


def test_a_figure_that_is_no_longer_read_is_absent():
    totals = ResourceTotals()
    totals.add(DiskRecord(0, Use(1, 4), 1, Save(1, ("/a",), 0), 1), 1)
    assert totals.values(0, "running")["resource_used_ratios"] == {"checkpoint_disk": 0.25}
    assert totals.values(60, "running") == {"resource_used_ratios": {}, "resource_seconds_left": {}}


def saving(count, room, keep=10**6, others=0.0, size=GIB, name="{}"):
    """The figures at each reading, with a checkpoint of 1 GiB every 100 s. `room` is in GiB."""
    totals, found = ResourceTotals(), []
    for number in range(1, count + 1):
        save = Save(100 * number, (name.format(number),), 100.0 * number)
        # An old one is deleted only after the first reading.
        for delay, held in ((1, keep + 1), (2, keep), (50, keep), (99, keep)):
            at = save.ended_at + delay
            use = Use(int(min(number, held) * GIB + others * at), int(room * GIB))
            has_deleted = bool(size) and delay == 2 and number > keep
            totals.add(DiskRecord(at, use, 1, save, size, has_deleted), int(at))
            found.append(totals.values(at, "running"))
    return found


@pytest.mark.parametrize("size", [GIB, 0], ids=["in place", "renamed"])
@pytest.mark.parametrize(("count", "room"), [(4, 4.5), (11, 12.5), (91, 100.5)])
def test_checkpoints_that_pile_up_give_the_time_of_the_first_that_will_not_fit(count, room, size):
    halfway = saving(count, room, size=size)[-2]
    fitting = int(room) - count
    assert halfway["resource_seconds_left"] == {"checkpoint_disk": 100 * fitting + 50}
    assert halfway["disk_growth"] == {"checkpoints": GIB / 100}
    assert halfway.get("checkpoint_room") == (fitting if size else None)


@pytest.mark.parametrize(
    "how",
    [
        {"keep": 3, "room": 4.5},
        {"keep": 5, "room": 20},
        {"keep": 10, "room": 200},
        {"keep": 10, "room": 30},
        {"keep": 10, "room": 11.5},
        {"keep": 30, "room": 35},
        {"keep": 30, "room": 35, "size": 0},
        {"keep": 2, "room": 500, "others": GIB / 50},
        {"keep": 1, "room": 500, "others": GIB / 50, "size": 0, "name": "new.tmp"},
    ],
    ids=str,
)
def test_checkpoints_that_rotate_give_no_time_left(how):
    assert not any(values["resource_seconds_left"] for values in saving(40, **how))


def test_a_checkpoint_needs_no_room_if_it_overwrites_the_last():
    assert saving(1, 1.5)[-1]["checkpoint_room"] == 0
    assert "checkpoint_room" not in saving(2, 1.5, keep=1, name="last.pt")[-1]
