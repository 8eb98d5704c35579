"""Interrupts, other threads, other models and other libraries spoil one step at most."""

import copy
import gc
import pickle
import sys
import threading
import time
import weakref

import pytest
import torch
import torch.ao.quantization as quantization
from torch import nn
from torch.nn import functional

import otel_train
from otel_train.probe.analysis import batches
from otel_train.probe.compat import private
from tests.support.models import Gpt, clean, gpt_flops, ids, loss_of, our_calls, sgd, train
from tests.support.trial import Training


def modes():
    return torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize("steps_before", [3, 8, 12], ids=["watched", "planned", "light"])
def test_an_exception_on_entering_any_of_our_functions_spoils_one_step(error, steps_before):
    def attempt(target):
        """Gives the functions of ours that a step enters."""
        model, entered = nn.Sequential(nn.Embedding(32, 4), nn.Linear(4, 4)), []
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")

        def step():
            optimizer.zero_grad()
            with run.phase("data"):
                batch = ids()
            scaler.scale(loss := loss_of(model(batch))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1e9)
            try:
                scaler.step(optimizer)
            finally:
                scaler._per_optimizer_states.clear()  # as `update` would
            return loss.item()

        def interrupt(frame, event, _):
            if event == "call" and frame.f_globals.get("__name__", "").startswith("otel_train"):
                entered.append((frame.f_code, frame.f_back.f_code, frame.f_back.f_lasti))
                if entered[-1] == target:
                    raise error

        with otel_train.instrument(model) as run:
            for _ in range(steps_before):
                step()
            sys.setprofile(interrupt)
            try:
                step()
            except error:
                pass
            finally:
                sys.setprofile(None)
            step()
            before, loss, now = run.snapshot(), step(), run.snapshot()
            assert (now.steps - before.steps, now.tokens - before.tokens) == (1, 64), target
            assert (now.loss, now.phase, modes()) == (pytest.approx(loss), "other", []), target
        return dict.fromkeys(entered)

    places = attempt(None)
    assert len(places) > 40
    for place in places:
        attempt(place)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_counting_is_switched_off_as_an_interrupt_leaves_the_forward(error):
    def interrupt(*_):
        assert modes()
        raise error

    otel_train.instrument(model := Gpt())
    model.head.register_forward_hook(interrupt)
    with pytest.raises(error):
        model(ids())
    assert modes() == []
    assert "Exception" not in vars(torch.nn.modules.module)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.l1_loss(x, 2 * x.detach(), weight=(x > 0).float()),
        lambda x: functional.l1_loss(x, 2 * x.detach(), None, None, "sum", (x > 0).float()),
    ],
)
def test_counting_changes_no_function_that_hides_an_argument_from_a_mode(function):
    class WithLoss(nn.Linear):
        def forward(self, x):
            return function(super().forward(x))

    model, batch = WithLoss(4, 4), torch.randn(8, 4)
    expected = model(batch)
    otel_train.instrument(model)
    assert torch.equal(model(batch), expected)


def test_an_optimizer_that_raises_leaves_nothing_of_its_batch_in_the_next_loss():
    run, optimizer = otel_train.instrument(model := Gpt()), sgd(model)
    hook = optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(model, optimizer=optimizer)
    hook.remove()
    optimizer.zero_grad()
    (loss,) = train(model, optimizer=optimizer)
    assert (clean(run).steps, clean(run).loss) == (1, loss)


def in_a_thread(function):
    (thread := threading.Thread(target=function)).start()
    thread.join()


def test_other_threads_at_every_point_of_a_step_change_no_number():
    model, other = Gpt(), Training()

    def disturb(*_):
        if threading.current_thread() is threading.main_thread():
            in_a_thread(other.epoch)
            in_a_thread(lambda: model(ids(3, 5)))  # an eval with gradients on

    optimizer = sgd(model)
    model.blocks[0].register_forward_hook(disturb)
    model.head.weight.register_hook(disturb)
    optimizer.register_step_pre_hook(disturb)
    run = otel_train.instrument(model)
    for step in range(1, 4):
        disturb()
        (loss,) = train(model, optimizer=optimizer)
        now = clean(run)
        assert (now.steps, now.tokens, now.flops) == (step, 64 * step, gpt_flops() * step)
        assert (now.loss, now.grad_norm, now.loss_scale, modes()) == (loss, None, None, [])
    assert [now.phase_seconds[phase] for phase in ("data", "eval", "checkpoint")] == [0] * 3


def test_each_step_may_run_on_a_new_thread():
    run, losses = otel_train.instrument(model := Gpt()), []
    for _ in range(3):
        in_a_thread(lambda: losses.extend(train(model)))
    assert (clean(run).steps, clean(run).tokens, clean(run).loss) == (3, 192, losses[-1])


def test_a_compile_on_another_thread_hides_no_forward():
    run = otel_train.instrument(model := Gpt())
    has_begun, may_end = threading.Event(), threading.Event()

    def backend(graph, _):
        has_begun.set()
        may_end.wait(120)
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=backend)
    (thread := threading.Thread(target=compiled, args=(torch.zeros(1),))).start()
    assert has_begun.wait(120)
    output = model(ids())
    may_end.set()
    thread.join()
    loss_of(output).backward()
    sgd(model).step()
    assert clean(run).tokens == 64


@pytest.mark.parametrize("setting", [gc.freeze, gc.disable])
def test_another_models_optimizer_is_told_from_ours_whatever_the_collector_is_set_to(setting):
    model, other = Gpt(), Gpt()
    setting()
    try:
        run = otel_train.instrument(model)
        (loss := loss_of(model(ids()))).backward()
        train(other, optimizer=sgd(other, lr=0.5))
        sgd(model).step()
    finally:
        gc.enable()  # and no `unfreeze`, which would thaw the libraries too
    now = clean(run)
    assert (now.steps, now.loss, now.learning_rates) == (1, loss.item(), {"0": 0.01})


class Layered(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.r, self.b = nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)

    def forward(self, x):
        return self.b(self.r(self.a(x)))


def prepare_qat(model):
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)


def clear(*tables):
    return lambda model: [getattr(m, table).clear() for m in model.modules() for table in tables]


def renew_tables(model):
    for module in model.modules():
        for table in private.HOOK_TABLES:
            setattr(module, table, type(getattr(module, table))())


def register_anew(model):
    hooks = list(model._forward_pre_hooks.values())
    model._forward_pre_hooks.clear()
    for hook in hooks:
        model.register_forward_pre_hook(hook)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "change",
    [
        prepare_qat,
        lambda model: quantization.fuse_modules_qat(model, [["a", "r"]], inplace=True),
        clear("_forward_hooks"),
        clear("_forward_pre_hooks"),
        clear(*private.HOOK_TABLES),
        renew_tables,
        register_anew,
    ],
)
def test_hooks_that_a_library_copies_clears_or_moves_cost_one_batch_at_most(change):
    def batch():
        return torch.ones(5, 4)

    run = otel_train.instrument(model := Layered())
    train(model, 2, batch)
    change(model)
    losses = train(model, 4, batch)
    now = clean(run)
    assert (now.steps, now.loss, now.samples in (25, 30), modes()) == (6, losses[-1], True, [])
    assert now.flops == now.samples * (4 * 16 + 6 * 8)
    run.close()
    hooks = [
        h for m in model.modules() for t in private.HOOK_TABLES for h in getattr(m, t).values()
    ]
    assert "otel_train" not in repr(hooks)


def test_a_stray_copy_of_our_hooks_is_saved_as_hooks_that_do_nothing():
    otel_train.instrument(model := Layered())
    other = nn.Linear(4, 4)
    other.register_forward_pre_hook(*model.a._forward_pre_hooks.values())
    other.register_forward_hook(*model.a._forward_hooks.values())
    saved = pickle.dumps(other)
    assert b"otel_train" not in saved
    for twin in (pickle.loads(saved), copy.deepcopy(other)):
        assert torch.equal(twin(torch.ones(4)), other(torch.ones(4)))


def test_a_run_ends_when_its_model_is_freed_and_what_is_logged_afterwards_is_kept():
    run = otel_train.instrument(model := Gpt(), run_id="first")
    train(model)
    assert run.snapshot().state == "running"
    del model
    gc.collect()
    run.log({"test loss": 2})
    assert (run.snapshot().state, run.snapshot().custom) == ("finished", {"test loss": 2})


def test_a_sweep_that_never_closes_keeps_one_run_open():
    threads, first = threading.active_count(), None
    for trial in range(20):
        model = nn.Linear(4, 4)
        run = otel_train.instrument(model, run_id=f"trial-{trial}")
        first = first or weakref.ref(run)
        train(model, 2, lambda: torch.ones(2, 4))
    gc.collect()
    # The open run has its background thread and its sampler.
    assert (threading.active_count() <= threads + 2, first()) == (True, None)


@pytest.mark.parametrize(
    "extra",
    [
        lambda size: [[1] * size for _ in range(size)],
        lambda size: [{"text": ["word"] * size, "n": 1} for _ in range(size)],
        lambda size: {str(row): {str(n): [n] for n in range(size)} for row in range(size)},
    ],
)
def test_our_time_does_not_grow_with_a_batchs_python_objects(extra):
    def cost(size):
        batch = {"extra": extra(size), "attention_mask": torch.ones(2, 4)}
        assert [name for name, _ in batches.tensors_in(batch)] == ["attention_mask"]
        return our_calls(lambda: batches.signature((batch,), {}))

    assert cost(1000) <= cost(250) < 2000


def test_our_time_grows_no_faster_than_the_number_of_parameters():
    class Many(nn.Module):
        def __init__(self, count):
            super().__init__()
            self.all = nn.ParameterList(torch.ones(2) for _ in range(count))

        def forward(self, x):
            return x * self.all[0]

    def cost(count):
        model, optimizers = Many(count), [sgd(nn.Linear(2, 2)) for _ in range(count // 20)]

        def first_step():
            with otel_train.instrument(model):
                train(model, 1, lambda: torch.ones(2))
                for optimizer in optimizers:
                    optimizer.step()

        return our_calls(first_step)

    assert cost(4000) < 6 * cost(1000)


def test_a_full_queue_is_emptied_by_the_training_thread_if_ours_is_stuck(monkeypatch):
    monkeypatch.setattr("otel_train.probe.recorder.LONG_QUEUE", 20)
    monkeypatch.setattr("otel_train.runtime.monitor.MAX_QUEUE", 50)
    monkeypatch.setattr("otel_train.runtime.monitor.Monitor._run", lambda _: time.sleep(0))
    run = otel_train.instrument(model := Gpt(layers=1))
    train(model, 40)
    assert (len(run._session.probe.recorder.queue) < 70, clean(run).steps) == (True, 40)


def test_next_on_a_tracked_iterator_never_asks_for_its_length():
    class Endless:
        def __iter__(self):
            return self

        def __next__(self):
            return 1

        def __len__(self):
            raise TypeError

    items = otel_train.instrument(Gpt()).track(Endless())
    assert [next(items), next(items)] == [1, 1]
