"""Sleeps give lower bounds that hold on a busy machine. Upper bounds come from the test's clock."""

import gc
import io
import threading
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader

import otel_train
from tests.support.models import Gpt, clean, ids, loss_of, model_t, sgd, train
from tests.support.processes import eventually

NAP = 0.03


def nap(*_):
    time.sleep(NAP)


class SlowData:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        nap()
        return ids()[0]


def test_each_wait_lands_in_its_phase_and_the_phases_add_up():
    model = Gpt()
    optimizer = sgd(model)
    model.head.register_forward_hook(lambda *_: time.sleep(2 * NAP))
    model.head.weight.register_hook(lambda _: time.sleep(3 * NAP))
    optimizer.register_step_pre_hook(lambda *_: time.sleep(4 * NAP))
    before = time.perf_counter()
    run = otel_train.instrument(model)
    started = time.perf_counter()
    for batch in DataLoader(SlowData()):
        time.sleep(5 * NAP)
        loss_of(model(batch)).backward()
        optimizer.step()
    ended = time.perf_counter()
    now = clean(run)

    naps = {"data": 3, "forward": 6, "backward": 9, "optimizer": 12, "other": 15, "startup": 15}
    assert all(now.phase_seconds[phase] >= 0.99 * count * NAP for phase, count in naps.items())
    assert ended - started <= sum(now.phase_seconds.values()) <= time.perf_counter() - before
    assert 15 * NAP <= now.step_seconds <= (ended - started - 15 * NAP) / 3


def evaluate(model, run, path, grad=False):
    model.eval()
    with torch.set_grad_enabled(grad):
        model(ids())
        time.sleep(0.5)
        model(ids())
    model.train()


class SlowToPickle:
    def __reduce__(self):
        time.sleep(0.5)
        return int, ()


def by_hand(name):
    def pause(model, run, path):
        with run.phase(name):
            time.sleep(0.5)

    return pause


def generate(model, run, path):
    slow = model.lm_head.register_forward_hook(lambda *_: time.sleep(0.25))
    model.generate(ids(), max_new_tokens=2, min_new_tokens=2)
    slow.remove()


PAUSES = {
    "eval": ("eval", evaluate),
    "eval with gradients": ("eval", lambda *args: evaluate(*args, grad=True)),
    "eval by hand": ("eval", by_hand("eval")),
    "generate": ("generate", generate),
    "torch.save": ("checkpoint", lambda m, _, path: torch.save([SlowToPickle()], path / "a.pt")),
    "dcp": ("checkpoint", lambda m, _, path: dcp.save({"a": SlowToPickle()}, checkpoint_id=path)),
    "checkpoint by hand": ("checkpoint", by_hand("checkpoint")),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("case", PAUSES)
def test_a_pause_goes_to_its_phase_and_stays_out_of_tokens_and_rates(case, tmp_path):
    phase, pause = PAUSES[case]
    model = model_t()
    run = otel_train.instrument(model)
    started = time.perf_counter()
    train(model, 2)
    pause(model, run, tmp_path)
    train(model, 2)
    elapsed = time.perf_counter() - started
    # Time that was published under a first guess is made up for from here.
    eventually(lambda: run.snapshot().phase_seconds[phase] >= 0.49, 20)
    now = clean(run)
    assert 3 * now.step_seconds <= elapsed - 0.5
    assert (now.tokens, now.flops) == (256, 256 * 638_976)
    assert (now.last_checkpoint_time is not None) == (phase == "checkpoint")


def agent():
    return torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in ("actor", "critic")})


@pytest.mark.parametrize("by_parts", [False, True])
def test_a_rollout_in_training_mode_is_generation(by_parts):
    model = agent() if by_parts else torch.nn.Linear(2, 2)
    parts = [*model.children()] or [model]
    optimizer, run = sgd(model), otel_train.instrument(model)
    started, acting = time.perf_counter(), 0.0
    for turns in (0, 20, 20):
        with torch.no_grad():
            for turn in range(turns):
                began = time.perf_counter()
                time.sleep(0.005)  # the environment
                if turn:  # between two forwards
                    acting += time.perf_counter() - began
                for part in parts:
                    part(torch.ones(4, 2))
        sum(part(torch.ones(80, 2)).sum() for part in parts[::-1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    elapsed = time.perf_counter() - started
    now = clean(run)
    assert now.phase_seconds["generate"] >= acting
    assert 2 * now.step_seconds <= elapsed - acting
    assert (now.steps, now.samples) == (3, 240)


@pytest.mark.parametrize(
    ("part", "rows", "calls"),
    [("actor", 8, 40), ("critic", 4, 40), ("actor", 4, 15)],
    ids=["gradient caching", "a frozen encoder", "a few actions"],
)
def test_passes_without_gradients_that_a_step_needs_stay_in_it(part, rows, calls):
    model = agent()
    optimizer, run = sgd(model), otel_train.instrument(model)
    for _ in range(3):
        with torch.no_grad():
            for _ in range(calls):
                model[part](torch.ones(rows, 2))
        model["actor"](torch.ones(8, 2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    now = clean(run)
    assert (now.steps, now.phase_seconds["generate"]) == (3, 0)


def test_a_long_eval_is_handed_over_in_pieces_and_none_of_it_counts_as_step_time():
    model = torch.nn.Linear(2, 2)
    run = otel_train.instrument(model)
    train(model, 2, lambda: torch.ones(1, 2))
    started = time.perf_counter()
    with torch.no_grad():
        for _ in range(3000):
            model.eval()(torch.ones(1, 2))
    spent = time.perf_counter() - started
    run.snapshot()
    assert len(run._session.interpreter.steps.step.stretches) < 1100
    train(model.train(), 1, lambda: torch.ones(1, 2))
    assert clean(run).phase_seconds["eval"] > 0.5 * spent


def test_buffers_lone_tensors_and_failed_saves_are_no_checkpoints(tmp_path):
    model = Gpt()
    run = otel_train.instrument(model)
    torch.save(model.state_dict(), io.BytesIO())
    torch.save(torch.ones(1), tmp_path / "debug.pt")
    with pytest.raises((OSError, RuntimeError)):
        torch.save(model.state_dict(), tmp_path / "missing" / "model.pt")
    assert clean(run).last_checkpoint_time is None


def test_a_prefetching_threads_wait_is_not_data_time():
    model = Gpt()
    run = otel_train.instrument(model)
    train(model)
    thread = threading.Thread(target=lambda: list(DataLoader(SlowData())))
    thread.start()
    thread.join()
    assert clean(run).phase_seconds["data"] == 0


def test_the_phase_in_progress_is_visible_from_another_thread():
    model, seen = Gpt(), []
    run = otel_train.instrument(model)

    def look(*_):
        thread = threading.Thread(target=lambda: seen.append(run.snapshot().phase))
        thread.start()
        thread.join()

    model.head.register_forward_hook(look)
    model.head.weight.register_hook(look)
    train(model, 2)
    look()
    with torch.no_grad():
        model.eval()(ids())
    look()
    model.train()
    look()
    assert seen == ["startup", "startup", "forward", "backward", "other", "eval", "eval", "other"]


def test_garbage_collection_is_timed():
    run = otel_train.instrument(Gpt())
    before, started = clean(run).gc_seconds, time.perf_counter()
    gc.collect()
    spent = time.perf_counter() - started
    assert clean(run).gc_seconds - before > 0.5 * spent
