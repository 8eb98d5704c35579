"""CUDA graphs, made by hand and by Inductor."""

import threading
import time

import pytest
import torch
from torch.cuda import make_graphed_callables

import otel_train
from tests.support.cuda import (
    NET_FLOPS,
    ON_STANDIN,
    TOKENS,
    Net,
    calls,
    gpu_work,
    ids,
    plant,
    settled,
    train,
)
from tests.support.models import clean, sgd


def warm_up(model, steps=2):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(model, steps)
    torch.cuda.current_stream().wait_stream(side)


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_a_captured_step_counts_at_each_replay_and_not_as_it_is_captured(with_optimizer):
    model, batch, graph = Net().cuda(), ids(), torch.cuda.CUDAGraph()
    run, optimizer = otel_train.instrument(model), sgd(model)
    value, norm = torch.empty((), device="cuda"), torch.empty((), device="cuda")
    warm_up(model)
    with torch.cuda.graph(graph):
        loss = model(batch).sum()
        loss.data.copy_(value)
        loss.backward()
        torch.nn.utils.clip_grads_with_norm_(list(model.parameters()), 1.0, norm)
        run.log({"inside": value})
        if with_optimizer:
            optimizer.step()
        assert clean(run).steps <= 2
    for step in (3, 4, 5):
        plant(value, step), plant(norm, 10 * step)
        graph.replay()
        if not with_optimizer:
            optimizer.step()
        now = settled(run)
        assert (now.steps, now.tokens, now.custom) == (step, TOKENS * step, {"inside": step})
        assert (now.loss, now.grad_norm) == (step, 10 * step)
    assert now.flops == 5 * NET_FLOPS


def test_a_replay_is_timed_on_its_own_stream_and_not_on_that_of_the_warm_up():
    model, batch, graph = Net().cuda(), ids(), torch.cuda.CUDAGraph()
    run = otel_train.instrument(model)
    warm_up(model)
    with torch.cuda.graph(graph):
        train(model, 1, batch)
        gpu_work(0.3)
    for _ in range(5):
        graph.replay()
    assert settled(run).phase_seconds["backward"] > 0.9 * 5 * 0.3


@pytest.mark.skipif(not hasattr(torch.accelerator, "Graph"), reason="this torch is too old")
def test_a_graph_of_torch_accelerator_is_followed(monkeypatch):
    """This torch has that class only for other devices, so one over CUDA's bindings stands in."""

    class Graph(torch.cuda.CUDAGraph.__base__):
        def capture_begin(self):
            super().capture_begin(None, "global")

        def capture_end(self):
            super().capture_end()

        def replay(self):
            super().replay()

    assert {"capture_begin", "capture_end", "replay"} <= set(vars(torch.accelerator.Graph))
    monkeypatch.setattr(torch.accelerator.graphs, "Graph", Graph)
    model, batch, graph = Net().cuda(), ids(), Graph()
    with otel_train.instrument(model) as run:
        warm_up(model)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            train(model, 1, batch)
            graph.capture_end()
        for _ in range(3):
            graph.replay()
    assert (clean(run).steps, clean(run).tokens) == (5, 5 * TOKENS)


def test_no_thread_of_ours_or_call_of_log_spoils_a_capture():
    model, batch, graph = Net().cuda(), ids(), torch.cuda.CUDAGraph()
    run, value = otel_train.instrument(model), plant(torch.empty((), device="cuda"), 4)
    warm_up(model)
    torch.cuda.synchronize()
    gpu_work(2)
    train(model)  # whose marks are still due during the capture
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        train(model, 1, batch)
        thread = threading.Thread(target=lambda: (run.log({"beside": value}), run.snapshot()))
        thread.start(), thread.join()
        time.sleep(2.5)
        graph.capture_end()
    assert not ON_STANDIN or not calls("spoiled_capture")
    assert (settled(run).steps, run.snapshot().custom) == (3, {"beside": 4})


@pytest.mark.filterwarnings("ignore:The AccumulateGrad node")
def test_a_graphed_callable_counts_as_its_model():
    """The function was imported by name before `instrument`."""
    run = otel_train.instrument(model := Net().cuda())
    train(make_graphed_callables(model, (ids(),)), 4)
    now = settled(run)
    assert (now.steps, now.tokens, now.flops) == (4, 4 * TOKENS, 4 * NET_FLOPS)


def test_under_reduce_overhead_a_value_is_read_before_the_next_step_overwrites_it(monkeypatch):
    torch._dynamo.reset()
    model, batch, value = Net(layers=1).cuda(), ids(), torch.empty((), device="cuda")
    run, optimizer, logged, losses = otel_train.instrument(model), sgd(model), [], []
    aggregator = run._monitor._aggregator
    monkeypatch.setattr(aggregator, "_add_custom", lambda _, number: logged.append(number))

    @torch.compile(mode="reduce-overhead")
    def evaluate(value):
        doubled = 2 * value
        run.log({"doubled": doubled})
        return doubled

    forward = torch.compile(lambda batch: model(batch).sum(), mode="reduce-overhead")
    for step in range(1, 7):
        losses.append(step)
        plant(forward(batch), step).backward()
        optimizer.step()
        optimizer.zero_grad()
    for step in range(1, 7):  # with no hook of ours between one call and the next
        plant(evaluate(value), step)
    run.snapshot()  # which starts the copy of the last value
    now = settled(run)
    assert (now.steps, now.tokens, now.loss, now.loss_mean) == (6, 6 * TOKENS, 6, 3.5)
    assert logged == losses
