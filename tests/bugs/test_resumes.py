"""A run that stops at a checkpoint, and a second start that restores more or less of it."""

import contextlib
import copy
import json

import pytest
import torch
from torch.optim import lr_scheduler

import otel_train
from otel_train.runlog import earlier_start
from tests.bugs.loops import adam, loss_on, mlp, outcome_in, train
from tests.support.models import clean

pytestmark = pytest.mark.filterwarnings("ignore")
SAVED_AT = 60
SCHEDULES = {
    "warm-up": lambda o: lr_scheduler.LambdaLR(o, lambda step: min((step + 1) / 20, 1.0)),
    "halving": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.5 ** (step // 25)),
    "linear": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 - step / 100),
    "constant": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1.0),
    "decay at the checkpoint": lambda o: lr_scheduler.MultiStepLR(o, [SAVED_AT]),
    "back to the warm-up": lambda o: lr_scheduler.LambdaLR(
        o, lambda step: 1.0 if 15 <= step < SAVED_AT else 0.1
    ),
    "first restart": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, SAVED_AT),
    "restart from a floor": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(
        o, SAVED_AT, eta_min=0.003
    ),
    "later restart": lambda o: lr_scheduler.LambdaLR(o, lambda step: 0.5 ** (step % 20 // 10)),
    "linear to its end": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 - step / SAVED_AT),
}


def parts(schedule, rate=0.03):
    optimizer = adam(model := mlp(), lr=rate)
    return {"model": model, "optimizer": optimizer, "scheduler": SCHEDULES[schedule](optimizer)}


def go_on(own, steps, loss=loss_on):
    train(own["model"], own["optimizer"], steps, scheduler=own["scheduler"], loss=loss)


def resumed(
    schedule, forgets=(), *, logs=None, beyond=0, first=(), second=(), first_rate=0.03, **changes
):
    """Gives the second start's count of bugs. With no `logs` it loads the run's state."""
    own, given = parts(schedule, first_rate), {"run_id": "job", "log_dir": logs}
    with (
        contextlib.suppress(KeyboardInterrupt),
        otel_train.instrument(own["model"], **given, **dict(first)) as run,
    ):
        go_on(own, SAVED_AT)
        saved = {name: copy.deepcopy(part.state_dict()) for name, part in own.items()}
        state = json.loads(json.dumps(run.state_dict()))
        go_on(own, beyond)
        if changes.get("is_interrupted"):
            raise KeyboardInterrupt
    start = SAVED_AT - changes.get("skipped", 0)
    own = parts(schedule, changes.get("rate", first_rate))
    for name in [name for name in own if name not in forgets]:
        own[name].load_state_dict(saved[name])
    with otel_train.instrument(own["model"], **given, start_step=start, **dict(second)) as run:
        if logs is None:
            run.load_state_dict(state)
        go_on(own, 10, changes.get("loss", loss_on))
    return clean(run).incidents["bug"]


def on_other_data(model):
    return loss_on(model, 4 * torch.randn(64, 8))


@pytest.mark.accuses("bug", "diverged")
@pytest.mark.parametrize(
    ("schedule", "forgets", "beyond", "form", "words"),
    [
        ("warm-up", ["scheduler"], 0, "schedule", "it was 0.03, and its schedule began again at"),
        ("halving", ["scheduler", "optimizer"], 0, "schedule", "it was 0.0075, and its schedule"),
        ("linear", ["scheduler"], 0, "schedule", "scheduler's state was not restored"),
        ("linear", ["scheduler"], 15, "schedule", "after the resume from step 60"),
        ("constant", ["model"], 0, "weights", "weights seem not to have been restored"),
    ],
)
def test_what_was_not_restored_is_found_by_the_log_and_by_the_state(
    tmp_path, schedule, forgets, beyond, form, words
):
    assert resumed(schedule, forgets) == 1
    assert resumed(schedule, forgets, logs=tmp_path, beyond=beyond) == 1
    outcome = outcome_in(tmp_path)
    assert outcome.forms == [("resume_mismatch", form)]
    assert outcome.account["verdict"] == outcome.bugs[0]["summary"]
    assert words in outcome.text


@pytest.mark.accuses("bug", "diverged")
def test_a_loss_that_leaps_under_a_new_optimizer_is_put_down_to_its_state(tmp_path):
    resumed("constant", ["optimizer"], logs=tmp_path, first_rate=0.1)
    assert outcome_in(tmp_path).forms == [("resume_mismatch", "optimizer")]


@pytest.mark.accuses("bug", "diverged")
def test_a_loss_above_that_of_the_same_steps_before_is_found(tmp_path):
    resumed("constant", logs=tmp_path, beyond=10, loss=on_other_data)
    assert outcome_in(tmp_path).forms == [("resume_mismatch", "loss")]


@pytest.mark.accuses("bug")
def test_the_two_ends_of_a_long_log_are_enough(tmp_path, monkeypatch):
    monkeypatch.setattr(earlier_start, "_HEAD_BYTES", 7000)
    monkeypatch.setattr(earlier_start, "_TAIL_BYTES", 14000)
    assert resumed("warm-up", ["scheduler"], logs=tmp_path) == 1
    assert (tmp_path / "job/rank-0.jsonl").stat().st_size > 25000


@pytest.mark.parametrize("schedule", list(SCHEDULES)[:-1])
def test_a_whole_resume_is_no_bug_whatever_the_schedule_does_there(tmp_path, schedule):
    assert resumed(schedule) == resumed(schedule, logs=tmp_path, beyond=5) == 0


@pytest.mark.parametrize("schedule", ["first restart", "restart from a floor", "later restart"])
def test_a_warm_restart_is_no_bug_if_the_count_lacks_the_skipped_steps(tmp_path, schedule):
    assert resumed(schedule, logs=tmp_path, skipped=5) == 0


NEW = ["scheduler", "optimizer"]


@pytest.mark.accuses("diverged")
@pytest.mark.parametrize(
    ("schedule", "forgets", "options"),
    [
        ("warm-up", NEW, {}),
        ("warm-up", NEW, {"beyond": 10}),
        ("warm-up", NEW, {"first": {"total_steps": SAVED_AT}}),
        ("warm-up", NEW, {"second": {"config": {"stage": 2}}}),
        ("warm-up", NEW, {"rate": 0.001}),
        ("linear to its end", NEW, {}),
        ("constant", NEW, {"loss": on_other_data}),
        ("constant", NEW, {"rate": 0.003, "beyond": 10}),
    ],
)
def test_a_new_stage_is_no_bug(tmp_path, schedule, forgets, options):
    assert resumed(schedule, forgets, **options) == 0
    assert resumed(schedule, forgets, logs=tmp_path, **options) == 0


@pytest.mark.accuses("bug")
@pytest.mark.parametrize("how", [{"is_interrupted": True}, {"first": {"total_steps": 500}}])
def test_a_new_warm_up_is_a_bug_if_the_start_before_had_not_done_its_work(tmp_path, how):
    resumed("warm-up", NEW, logs=tmp_path, **how)
    assert outcome_in(tmp_path).forms == [("resume_mismatch", "schedule")]


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("OTEL_TRAIN_DISABLE", "resume_mismatch")
    assert resumed("warm-up", ["scheduler"]) == 0


@pytest.mark.parametrize("past", [None, "{", "[]", '{"step": 60, "rates": "none"}'])
def test_a_damaged_past_is_passed_over(past):
    with otel_train.instrument(model := mlp()) as run:
        train(model, adam(model))
        state = run.state_dict() | {"past": past, "global_step": SAVED_AT}
    with otel_train.instrument(model) as run:
        run.load_state_dict(state)
        train(model, adam(model))
    assert clean(run).global_step == SAVED_AT + 24
