"""Which waits the device's clock reads and which it estimates, on a device with a set timetable.

tests/cuda/test_timing.py has the same on real CUDA torch, where a busy machine blurs the counts.
"""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from otel_train.probe.device import clock

WAITS = 10
STEADY = 7  # readings, which a job's first 8 steps give if the first of them is unlike the rest
IN_FULL = 3 + WAITS


class Timetable:
    """Stands for a device's events. One that is recorded is passed at the time that was set."""

    def __init__(self):
        self.now = self.work_ends_at = 0.0
        self.reads = 0
        self.create, self.current_index, self.current_stream = SimpleNamespace, int, int

    def record_here(self, event, _):
        event.at = self.work_ends_at

    def has_passed(self, event):
        return event.at <= self.now

    def seconds_between(self, first, last):
        self.reads += 1
        return last.at - first.at if self.has_passed(last) else None


class Trainer:
    def __init__(self, monkeypatch):
        self.device = device = Timetable()
        monkeypatch.setattr(clock, "TorchEvents", lambda _: device)
        monkeypatch.setattr(clock, "perf_counter", lambda: device.now)
        monkeypatch.setattr(clock, "_pools", clock.defaultdict(list))
        card = SimpleNamespace(place=torch.device("cuda", 0), is_nvidia=False, capturing=bool)
        card.current_stream, card.selected = lambda: (0,), contextlib.nullcontext
        self.clock = clock.DeviceClock(card)
        self.end = self.clock.mark()

    def queue(self, *, light, work=0.004, waits=(0.001,) * WAITS, cut_after=None):
        self.end.before_light_step, pairs = light, []
        for seconds in waits:
            self.device.work_ends_at += work
            begin = self.clock.mark()
            self.device.work_ends_at += seconds
            begin.wait_end = self.clock.mark()
            pairs.append(begin)
            if len(pairs) == cut_after:
                self.clock.mark()  # as a recomputation does
        self.end = self.clock.mark()
        return pairs

    def step(self, **plan):
        """Gives how long the step waited, and how many times were read."""
        began, pairs, reads = self.end, self.queue(**plan), self.device.reads
        seconds, self.device.now = (
            self.device.work_ends_at - self.device.now,
            self.device.work_ends_at,
        )
        # The last mark stays unread, so that it can still say what kind of step follows it.
        self.device.work_ends_at += 1e-9
        last, self.end = self.end, self.clock.mark()
        self.clock.poll()
        assert last.time - began.time == pytest.approx(seconds, abs=1e-6)
        waited = sum(begin.wait_end.time - begin.time for begin in pairs)
        return pytest.approx(waited, abs=1e-6), self.device.reads - reads


@pytest.fixture
def trainer(monkeypatch):
    trainer = Trainer(monkeypatch)
    trainer.step(light=False, waits=[0.1] * (WAITS + 1))
    for _ in range(STEADY):
        trainer.step(light=False)
    return trainer


def test_a_light_step_of_the_usual_length_gets_the_usual_share_of_waiting(trainer):
    assert trainer.step(light=True) == (0.01, 3)
    # It is 2% longer, and none of that was in fact waiting.
    assert trainer.step(light=True, work=0.0041) == (0.0102, 3)


@pytest.mark.parametrize(
    ("plan", "waited", "readings"),
    [
        ({"light": False}, 0.01, 1),
        ({"light": False, "work": 0.003, "waits": [0.002] * WAITS}, 0.02, STEADY),
        ({"light": True, "waits": [0.001] * (WAITS - 1) + [0.005]}, 0.014, STEADY),
        ({"light": True, "work": 0.0044}, 0.01, 1),
        ({"light": True, "work": 0.0036}, 0.01, 1),
        ({"light": True, "waits": [0.0] * (WAITS + 2), "work": 0.05 / (WAITS + 2)}, 0.0, STEADY),
    ],
    ids=["detailed", "work into waits", "a longer wait", "more work", "less work", "more waits"],
)
def test_any_other_step_is_read_in_full_and_becomes_the_usual_one_once_its_waits_are_steady(
    trainer, plan, waited, readings
):
    found = [
        trainer.step(**plan),
        *(trainer.step(**plan | {"light": True}) for _ in range(readings)),
    ]
    assert found == [(waited, 3 + len(plan.get("waits", range(WAITS))))] * readings + [(waited, 3)]


def test_one_slow_step_costs_only_its_own_reading(trainer):
    assert trainer.step(light=True, waits=[0.003] * WAITS) == (0.03, IN_FULL)
    assert trainer.step(light=True) == (0.01, 3)


@pytest.mark.parametrize("ranks", [2, 4, 7])
def test_a_rank_that_is_late_in_its_turn_is_not_taken_to_be_late_in_every_step(monkeypatch, ranks):
    trainer = Trainer(monkeypatch)
    for step in range(1, 71):
        wait = 0.0 if step % ranks == 8 % ranks else 0.002
        found = trainer.step(light=step > 8 and step != 64, work=0.005 - wait, waits=[wait] * WAITS)
        assert found[0] == wait * WAITS, step


@pytest.mark.parametrize("cut_after", [2, 5])
@pytest.mark.parametrize(("wait", "readings"), [(0.001, 1), (0.002, STEADY)])
def test_a_stretch_that_a_detailed_step_cuts_up_is_read_in_the_next_step(
    trainer, cut_after, wait, readings
):
    trainer.step(light=True, work=0.005), trainer.step(light=True)  # both are read in full
    plan = {"work": 0.005 - wait, "waits": [wait] * WAITS}
    assert trainer.step(light=False, cut_after=cut_after, **plan)[0] == wait * WAITS
    found = [trainer.step(light=True, **plan) for _ in range(readings + 1)]
    assert found == [(wait * WAITS, IN_FULL)] * readings + [(wait * WAITS, 3)]


@pytest.mark.parametrize("plan", [{"work": 0.02}, {"waits": [0.001] * 7}], ids=["long", "few"])
def test_waits_that_cost_little_to_read_are_always_read(trainer, plan):
    reads = [trainer.step(light=True, **plan)[1] for _ in range(STEADY + 2)]
    assert reads == [3 + len(plan.get("waits", range(WAITS)))] * (STEADY + 2)


@pytest.mark.parametrize(("work", "wait", "is_waiting"), [(0.004, 99, True), (99, 0.001, False)])
def test_a_light_step_that_is_overdue_shows_whether_the_device_waits(
    trainer, work, wait, is_waiting
):
    first, *_ = trainer.queue(light=True, work=work, waits=[wait] * WAITS)
    trainer.device.now += 0.06
    trainer.clock.poll()
    assert (first.time is not None, first.wait_end.time) == (is_waiting, None)
