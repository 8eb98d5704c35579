"""The step clock, as its subscribers see it on the training thread."""

import threading

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import otel_train
from otel_train.core.events import Late
from otel_train.interpret.interpreter import Interpreter
from tests.support.models import Gpt, clean, ids, loss_of, sgd, train


def clock_of(run):
    return run._session.probe.clock


def test_subscribers_hear_of_each_moment_in_order_with_the_last_steps_number():
    clock, heard = clock_of(otel_train.instrument(model := Gpt(layers=1), start_step=10)), []
    moments = ["before_forward", "after_forward", "before_backward", "after_backward"]
    moments += ["before_change", "after_first_update", "after_update"]
    for name in moments:
        getattr(clock, name).add(lambda name=name: heard.append((name, clock.global_step)))
    train(model, 2)
    with torch.no_grad():
        model.eval()(ids())
    second = [name for name in moments if name != "after_first_update"]
    assert heard == [(name, 10) for name in moments] + [(name, 11) for name in second]


def test_layer_statistics_do_not_run_the_interpreter_on_the_training_thread(monkeypatch):
    readers, read = set(), Interpreter._read_events

    def noting(self, **options):
        readers.add(threading.current_thread())
        return read(self, **options)

    monkeypatch.setattr(Interpreter, "_read_events", noting)
    run = otel_train.instrument(model := Gpt(layers=1), layer_stats_every=2)
    optimizer = sgd(model)
    for _ in range(5):
        loss_of(model(ids())).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert threading.current_thread() not in readers
    assert (clean(run).layers_step, threading.current_thread() in readers) == (4, True)


class OnItsWay(Late):
    value = None

    def read(self):
        return self.value


@pytest.mark.parametrize("arrives", [True, False])
def test_steps_wait_for_a_resumed_step_that_is_on_its_way(arrives, capfd):
    run, count = otel_train.instrument(model := Gpt(layers=1)), OnItsWay()
    clock_of(run).note_earlier_steps(count)
    train(model, 2)
    assert (clock_of(run).global_step, run.snapshot().steps or 0) == (None, 0)
    count.value = 7.0 if arrives else None
    run.close()
    assert clock_of(run).global_step == (9 if arrives else None)
    assert (clean(run).steps, clean(run).global_step) == (2, 9 if arrives else 2)
    assert ("No resumed step" in capfd.readouterr().err) != arrives
