"""The interpreter, on lists of events. Nothing here needs torch."""

from collections import deque

import pytest

from otel_train.core import events as e
from otel_train.core.events import DeviceMark, Forward, Late, Update
from otel_train.core.facts import FactSheet
from otel_train.core.faults import Faults
from otel_train.core.records import Facts, Layout, Placement
from otel_train.core.settings import Settings
from otel_train.interpret.interpreter import Interpreter


def interpreter(events, **facts):
    sheet = FactSheet(Facts(Placement("host"), "Model", "2", Layout("single"), **facts))
    return Interpreter(deque(events), sheet, Settings(), Faults(), 0.0)


def records(events, now=1e9, **facts):
    return list(interpreter(events, **facts).records(now))


def step(number, at=float):
    """Step 1 takes from 0 to 10 s: 1 s of data, 2 of forward, 4 of backward, 1 of the optimizer."""
    began, ended, forward = 10 * (number - 1), at(10 * number), Forward()
    forward.tokens = 64
    return [
        (e.ZERO_GRAD, None, (True, True)),
        (e.ENTER, at(began + 1), "data"),
        (e.LEAVE, at(began + 2), "data"),
        (e.ENTER, at(began + 2), forward),
        (e.LEAVE, at(began + 4), forward),
        (e.LOSS_SCALE, None, 8.0),
        (e.BACKWARD_BEGIN, at(began + 4), None),
        (e.GRADIENT, None, forward),
        (e.WAIT_BEGIN, at(began + 5), None),
        (e.WAIT_END, at(began + 8), None),
        (e.BACKWARD_END, at(began + 8), ((8.0 * number, 1.0),)),
        (e.NORM, None, (e.WHOLE_MODEL, 0.5)),
        (e.OPTIMIZER_BEGIN, at(began + 9), None),
        (e.OPTIMIZER_END, ended, Update({"0": 0.1})),
        (e.STEP_END, ended, number),
    ]


def assert_is_whole(record, number):
    phases = {"other": 2, "data": 1, "forward": 2, "backward": 4, "optimizer": 1}
    assert (record.ended_at, record.phase_seconds) == (10 * number, phases)
    assert (record.step_seconds, record.busy_seconds, record.tokens) == (10, 7, 64)
    assert (record.loss, record.grad_norm, record.learning_rates) == (number, 0.5, {"0": 0.1})


def test_a_step_and_its_warm_up():
    first, second = records(step(1) + step(2))
    assert (first.phase_seconds, first.step_seconds, first.loss) == ({"startup": 10}, None, 1)
    assert_is_whole(second, 2)


@pytest.mark.parametrize("lost", range(len(step(1))))
@pytest.mark.parametrize("rest_too", [False, True], ids=["alone", "with the rest of its step"])
def test_a_lost_event_spoils_one_step_at_most(lost, rest_too):
    damaged = step(2)[:lost] + ([] if rest_too else step(2)[lost + 1 :])
    found = records(step(1) + damaged + step(3) + step(4))
    assert len(found) >= 3
    assert_is_whole(found[-1], 4)
    # Where the damaged step has an end, the one after it is whole too.
    if len(found) == 4:
        assert_is_whole(found[2], 3)


@pytest.mark.parametrize(
    "unended",
    [
        (e.HOLD, 10.0, "checkpoint"),
        (e.PARTIAL_LOSSES, None, True),
        (e.ENTER, 10.0, "optimizer"),
        (e.TRAINER_LOSS, None, ((), True)),
    ],
)
def test_what_never_ends_lasts_until_the_end_of_its_step(unended):
    assert_is_whole(records([*step(1), unended, *step(2), *step(3)])[-1], 3)


def on_device(lag, passed):
    """Makes marks that the device reaches `lag` after the host. It has got as far as `passed`."""

    def at(time):
        mark = DeviceMark()
        mark.host_time = time - lag
        mark.time = float(time) if time <= passed else None
        return mark

    return at


@pytest.mark.parametrize(
    ("passed", "phase", "busy"), [(22, "forward", 7 + 2 + 30), (25, "backward", 7 + 5)]
)
def test_the_present_is_where_the_device_is(passed, phase, busy):
    at = on_device(lag=1, passed=passed)
    reader = interpreter([event for n in (1, 2, 3, 4) for event in step(n, at)])
    now = passed + 30
    assert [record.number for record in reader.records(now)] == [1, 2]
    progress = reader.progress(now, asked_at=now, training=True)
    assert (progress.phase, progress.busy_seconds) == (phase, busy)
    assert (sum(progress.phase_seconds.values()), progress.open_step_seconds) == (now, now - 20)
    assert reader.steps.global_step == 4


def test_time_since_the_device_was_last_asked_is_not_yet_busy():
    reader = interpreter([event for n in (1, 2, 3) for event in step(n, on_device(1, 22))])
    list(reader.records(30))
    assert reader.progress(30, asked_at=23, training=True).busy_seconds == 7 + 3


class Never(Late):
    def read(self):
        return None


def test_a_value_that_never_arrives_holds_later_steps_up_only_briefly():
    events = [*step(1), (e.LOG, 10.0, ({"lost": Never()}, None)), *step(2)]
    assert len(records(events, now=21, has_late_values=True)) == 1
    assert len(records(events, now=30, has_late_values=True)) == 3
