"""Light steps against the same loops with every step detailed, by what their run logs hold."""

import contextlib
import copy
import random
import threading
import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import otel_train
from otel_train.probe import light_steps, step_clock
from otel_train.probe.analysis import changes
from tests.support.models import clean, loss_of, our_calls, train
from tests.support.run_logs import strict_rows

# After this many plain steps, the next one is light.
CALM_STEPS = 12


class Staged(Exception):
    pass


class Model(nn.Module):
    """What it does can change while its arguments stay the same."""

    def __init__(self):
        super().__init__()
        self.wte, self.head = nn.Embedding(32, 8), nn.Linear(8, 32)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.length, self.depth, self.inside = None, None, lambda x: x

    def forward(self, ids):
        x = self.inside(self.wte(ids[:, : self.length]))
        for block in self.blocks[: self.depth]:
            x = block(x).tanh()
        return self.head(x)


class Loop:
    """Each of its public methods takes one step, in a way of its own."""

    def __init__(self, **options):
        self._model, self._other, self._shape, self._accumulation = Model(), Model(), (2, 6), 1
        self._optimizer = torch.optim.SGD(self._model.parameters(), lr=0.01, momentum=0.5)
        self._earlier = []  # a new parameter with a freed one's id would take its group's label
        self._run = otel_train.instrument(self._model, **options)

    def _loss(self, model=None):
        return loss_of((model or self._model)(torch.randint(32, self._shape)))

    def _update(self):
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _step(self, after_forward=lambda: None, after_backward=lambda: None):
        for _ in range(self._accumulation):
            loss = self._loss()
            after_forward()
            loss.backward()
        after_backward()
        self._update()

    @contextlib.contextmanager
    def _changed(self, **attributes):
        before = {name: getattr(self._model, name) for name in attributes}
        vars(self._model).update(attributes)
        try:
            yield
        finally:
            vars(self._model).update(before)

    def _evaluate(self, gradients=False):
        with torch.set_grad_enabled(gradients), self._changed(training=False):
            self._loss()

    def _fail_inside(self, error):
        def fail(_):
            raise error

        with self._changed(inside=fail), pytest.raises(error):
            self._loss()

    def plain(self):
        self._step()

    # What lasts.

    def new_shape(self):
        self._shape = self._shape[0] % 3 + 1, self._shape[1] % 9 + 2
        self._step()

    def new_accumulation(self):
        self._accumulation = self._accumulation % 3 + 1
        self._step()

    def new_rate(self):
        self._optimizer.param_groups[0]["lr"] *= 0.5
        self._step()

    def new_group(self):
        self._optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 0.3})
        self._step()

    def new_optimizer(self):
        self._earlier.append(self._optimizer)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=0.002)
        self._step()

    def new_layer(self):
        self._model.blocks[0] = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 8))
        self.new_optimizer()

    def loaded_state(self):
        state = copy.deepcopy(self._optimizer.state_dict())
        for values in state["state"].values():
            values["step"] = values.get("step", torch.zeros(())) + 500
        self._optimizer.load_state_dict(state)
        self._step()

    # In the forward.

    def shorter_inside(self):
        with self._changed(length=1):
            self._step()

    def shallower(self):
        with self._changed(depth=1):
            self._step()

    def second_lookup(self):
        with self._changed(inside=lambda x: x + self._model.wte(torch.ones(1, 1).long())):
            self._step()

    def lookup_without_gradients(self):
        lookup = torch.no_grad()(self._model.wte)
        with self._changed(inside=lambda x: x + lookup(torch.ones(1, 1).long())):
            self._step()

    def backward_inside(self):
        with self._changed(inside=lambda x: x.sum().backward(retain_graph=True) or x):
            self._step()

    def autocast(self):
        with torch.autocast("cpu"):
            self._step()

    def eval_mode(self):
        with self._changed(training=False):
            self._step()

    def bypassed(self):
        self._loss(self._model.forward).backward()
        self._update()

    def recomputed(self):
        self._loss(lambda x: checkpoint(self._model, x, use_reentrant=False)).backward()
        self._update()

    def error_in_forward(self):
        self._fail_inside(Staged)
        self._step()

    def interrupt_in_forward(self):
        self._fail_inside(KeyboardInterrupt)
        self._step()

    # Between the forward and the backward.

    def dropped_batch(self):
        self._loss()
        self._step()

    def no_backward(self):
        self._loss()
        self._update()
        self._step()

    def two_forwards(self):
        (self._loss() + self._loss()).backward()
        self._update()

    def eval_before_backward(self):
        self._step(after_forward=self._evaluate)

    def other_model_before_backward(self):
        self._step(after_forward=lambda: self._loss(self._other).backward())

    def long_loss(self):
        sum([self._loss()] * 40).backward()
        self._update()

    # In the backward.

    def weighted_backward(self):
        self._loss().backward(torch.tensor(0.25))
        self._update()

    def backward_to_inputs(self):
        extra = torch.ones((), requires_grad=True)
        (self._loss() * extra).backward(inputs=[extra])
        self._step()

    def two_backwards(self):
        (loss := self._loss()).backward(retain_graph=True)
        (2 * loss).backward()
        self._update()

    def gradient_penalty(self):
        loss = self._loss()
        [gradient] = torch.autograd.grad(loss, self._model.head.weight, create_graph=True)
        (loss + gradient.square().sum()).backward()
        self._update()

    def error_in_backward(self):
        with self._model.wte.weight.register_hook(_fail), pytest.raises(Staged):
            self._loss().backward()
        self._step()

    # Around the update.

    def clipped(self):
        self._step(after_backward=lambda: nn.utils.clip_grad_norm_(self._model.parameters(), 1))

    def gradients_dropped(self):
        self._loss().backward()
        self._optimizer.zero_grad()
        self._step()

    def closure(self):
        self._loss().backward()
        self._optimizer.step(lambda: self._loss().backward())

    def error_in_update(self):
        self._loss().backward()
        with self._optimizer.register_step_pre_hook(_fail), pytest.raises(Staged):
            self._optimizer.step()
        self._step()

    def tensor_rate(self):
        group = self._optimizer.param_groups[0]
        rate, group["lr"] = group["lr"], torch.tensor(0.125)
        self._step()
        group["lr"] = rate

    def other_optimizer(self):
        self._step(after_backward=torch.optim.SGD(self._other.parameters()).step)

    def two_updates(self):
        self._step()
        self._update()

    def skipped(self):
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(self._loss()).backward()
        self._model.head.bias.grad[0] = torch.inf
        scaler.step(self._optimizer)
        self._optimizer.zero_grad()

    # Between steps.

    def evaluated(self):
        self._evaluate()
        self._step()

    def evaluated_with_gradients(self):
        self._step(after_backward=lambda: self._evaluate(gradients=True))

    def loaded_and_logged(self):
        for _ in DataLoader([0]):
            self._run.log({"accuracy": 0.5})
        self._step()

    def saved(self):
        with self._run.phase("checkpoint"):
            pass
        self._step()

    def called_by_another_thread(self):
        (thread := threading.Thread(target=self._loss)).start()
        thread.join()
        self._step()


def _fail(*_):
    raise Staged


SURPRISES = [name for name in vars(Loop) if not name.startswith("_") and name != "plain"]


@pytest.fixture(autouse=True)
def _a_look_at_the_model_in_every_call(monkeypatch):
    """Or the clock would decide when a change is noticed."""
    monkeypatch.setattr(changes, "CHECK_SHARE", 1e9)


def logged(steps, folder, monkeypatch, *, disabled):
    """The rows of a loop's steps without their times, and how many steps ended as light ones."""
    torch.manual_seed(0)
    ends, end = [], step_clock.StepClock.end_light_step
    with monkeypatch.context() as patch:
        patch.setenv("OTEL_TRAIN_DISABLE", disabled)
        patch.setattr(step_clock.StepClock, "end_light_step", lambda *a: ends.append(end(*a)))
        loop = Loop(log_dir=folder, peak_flops=1e12)
        with loop._run:
            for step in steps:
                getattr(loop, step)()
            totals = clean(loop._run)
    [path] = folder.rglob("*.jsonl")
    rows = [row for row in strict_rows(path) if row["type"] in ("step", "scalars")]
    for row in rows:
        row["phase_seconds"] = sorted(row.get("phase_seconds", ()))
        row["is_timed"] = row.pop("step_seconds", None) is not None
        for name in ("created_at", "busy_seconds"):
            row.pop(name, None)
    figures = totals.steps, totals.tokens, totals.samples, totals.flops, totals.parameters
    return [*rows, figures], len(ends)


def light_steps_in_equal_logs(steps, tmp_path, monkeypatch):
    light, count = logged(steps, tmp_path / "light", monkeypatch, disabled="")
    detailed, none = logged(steps, tmp_path / "detailed", monkeypatch, disabled="light_steps")
    for row, expected in zip(light, detailed, strict=True):
        assert row == expected
    assert (len(light) > len(steps), none) == (True, 0)
    return count


@pytest.mark.parametrize("surprise", SURPRISES)
def test_a_surprise_in_a_light_step_changes_no_figure(surprise, tmp_path, monkeypatch):
    calm = ["plain"] * CALM_STEPS
    assert light_steps_in_equal_logs([*calm, surprise, *calm], tmp_path, monkeypatch) >= 2


@pytest.mark.parametrize("seed", range(8))
def test_long_random_loops_give_the_same_log(seed, tmp_path, monkeypatch):
    draw, steps = random.Random(seed), []
    while len(steps) < 400:
        steps += ["plain"] * draw.randint(1, 25) + draw.choices(SURPRISES, k=draw.randint(1, 2))
    assert light_steps_in_equal_logs(steps, tmp_path, monkeypatch) > 50


@pytest.mark.parametrize("calm_steps", [1, CALM_STEPS])
def test_a_second_backward_through_one_forward_counts_however_plain_the_loop_was(calm_steps):
    model = Model()
    optimizer = torch.optim.SGD(model.parameters())
    with otel_train.instrument(model) as run:
        train(model, calm_steps, optimizer=optimizer)
        loss = loss_of(model(torch.zeros(2, 6, dtype=torch.long)))
        torch.autograd.grad(loss, model.head.weight, retain_graph=True)
        loss.backward(retain_graph=True)
        (2 * loss).backward()
        optimizer.step()
    assert clean(run).loss == pytest.approx(3 * loss.item())


def test_the_steps_that_are_detailed_go_by_the_global_step():
    model, calls = Model(), {}
    optimizer = torch.optim.SGD(model.parameters())
    with otel_train.instrument(model, start_step=1000):
        train(model, CALM_STEPS, optimizer=optimizer)
        for step in range(1001 + CALM_STEPS, 1100):
            calls[step] = our_calls(lambda: train(model, optimizer=optimizer))
    least = min(calls.values())
    # The FLOPs are counted again in the 32nd call, and the next call shows that they held.
    assert {step for step, count in calls.items() if count > 1.3 * least} - {1032, 1033} == {
        1024,
        1088,
    }


def test_a_light_step_has_its_own_times(tmp_path):
    loop = Loop(log_dir=tmp_path)
    with loop._run:
        for _ in range(CALM_STEPS):
            loop.plain()
        began = time.perf_counter()
        with loop._changed(inside=lambda x: time.sleep(0.05) or x):
            loop.plain()
        assert loop._run._session.probe.recorder.threads.state.light is not None
        loop.plain()
        both = time.perf_counter() - began
    [path] = tmp_path.rglob("*.jsonl")
    *_, slow, last = (row for row in strict_rows(path) if row["type"] == "step")
    assert 0.05 < slow["phase_seconds"]["forward"] < slow["step_seconds"]
    assert slow["phase_seconds"]["forward"] + last["step_seconds"] < both


@pytest.mark.parametrize("name", ["signature", "_new_tuple"])
def test_an_error_in_a_light_step_stays_out_of_the_loop_and_ends_them(name, monkeypatch):
    monkeypatch.setattr(light_steps, name, _fail)
    model = Model()
    with otel_train.instrument(model) as run:
        train(model, 100)
        now = run.snapshot()
    assert (now.steps, now.tokens, now.errors["capture"]) == (100, 100 * 64, 1)


def test_a_light_step_keeps_none_of_the_batch():
    model, batch = Model(), torch.zeros(2, 6, dtype=torch.long)
    with otel_train.instrument(model):
        train(model, CALM_STEPS + 1, lambda: batch)
        kept, batch = torch.multiprocessing.reductions.StorageWeakRef(batch.untyped_storage()), None
        assert kept.expired()
