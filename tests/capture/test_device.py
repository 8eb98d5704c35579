"""The accelerator's path, on the simulated device."""

import time

import pytest
import torch

import otel_train
from otel_train.capture import backlog
from tests.support.models import Gpt, clean, gpt_flops, ids, loss_of, model_t, sgd, train
from tests.support.simulated import GIB, SimulatedDevice


@pytest.fixture
def device(monkeypatch):
    device = SimulatedDevice().install(monkeypatch)
    with device.forbidding_blocking_reads():
        yield device
    assert device.violations == []


def test_memory_is_read_as_a_forward_ends(device):
    model = Gpt()
    model.head.register_forward_hook(lambda *_: device.allocate(5 * GIB))
    model.head.weight.register_hook(lambda _: device.allocate(-5 * GIB))
    device.allocate(7 * GIB)
    device.allocate(-6 * GIB)
    run = otel_train.instrument(model)
    train(model, 3)
    now = clean(run)
    assert (now.allocated_bytes, now.reserved_bytes, now.capacity_bytes) == (
        6 * GIB,
        7 * GIB,
        80 * GIB,
    )
    peaks = now.peak_allocated_bytes, now.peak_active_bytes, now.peak_reserved_bytes
    assert peaks == (7 * GIB, 7 * GIB + 1, 8 * GIB)
    assert (now.ooms, now.alloc_retries) == (0, 0)
    assert (now.info["device"], now.info["gpu_uuid"]) == (device.name, device.uuid)


def test_the_peak_is_true_when_the_script_resets_it_at_every_step(device):
    model = Gpt()
    run = otel_train.instrument(model)
    for step in range(20):
        torch.cuda.reset_peak_memory_stats(0)
        train(model)
        spike = (9 if step == 7 else 2) * GIB
        device.allocate(spike)
        device.allocate(-spike)
    assert clean(run).peak_allocated_bytes == 9 * GIB


def test_counts_survive_a_reset_that_falls_between_two_readings(device):
    model = Gpt()
    with otel_train.instrument(model) as run:
        train(model)
        for count in (2, 3):
            device.ooms, device.retries = count, 2 * count
            torch.cuda.reset_accumulated_memory_stats(0)
        device.ooms = 1
    assert (clean(run).ooms, clean(run).alloc_retries) == (6, 10)


def test_values_are_read_only_once_they_have_arrived_and_each_belongs_to_its_step(device):
    device.lagging = True
    model = Gpt()
    run, optimizer, steps = otel_train.instrument(model), sgd(model), []
    for step in range(1, 13):
        loss = loss_of(model(ids()))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        run.log({"twice": 2 * loss})
        steps.append((step, loss.item(), norm.item(), {"twice": 2 * loss.item()}))
        loss.detach().zero_()  # as a CUDA graph overwrites its outputs
        if step % 4 == 0:
            device.catch_up()
        now = clean(run)
        expected = steps[step // 4 * 4 - 1] if step >= 4 else (0, None, None, {})
        assert (now.steps, now.loss, now.grad_norm, now.custom) == expected


def test_the_simulation_catches_a_blocking_read(device):
    exec("tensor.item()", {"__name__": "otel_train.anything", "tensor": torch.ones(2)[0]})
    assert device.violations.pop() == "otel_train.anything called item"


def test_statistics_are_read_about_once_a_second_and_events_are_pooled(device):
    model = Gpt(layers=1)
    started, run = time.perf_counter(), otel_train.instrument(model)
    train(model, 200)
    assert 1 <= device.statistics_calls <= 2 + 2 * (time.perf_counter() - started)
    assert (clean(run).steps, device.events_made < 20) == (200, True)


def test_padding_labels_rates_and_skipped_steps_are_read_late_too(device):
    device.lagging = True
    model = model_t()
    run, scaler = otel_train.instrument(model), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.5), fused=True)
    for real in (10, 20, 30):
        mask = (torch.arange(64) < real).view(2, 32)
        loss = model(ids(), mask, labels=ids().masked_fill(~mask, -100)).loss
        scaler.scale(loss).backward()
        if real == 20:
            model.lm_head.weight.grad[0] = float("inf")
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"].mul_(0.5)
    assert clean(run).steps == 0
    device.catch_up()
    now = clean(run)
    assert (now.padding_tokens, now.label_tokens, now.skipped_steps) == (132, 60, 1)
    assert (now.loss, now.loss_scale, now.learning_rates) == (loss.item(), 4, {"0": 0.125})


def test_times_are_the_devices_when_the_host_runs_ahead(device):
    device.lagging = True
    model = Gpt()
    optimizer = sgd(model)
    model.head.register_forward_hook(lambda *_: device.launch(1.0))
    model.head.weight.register_hook(lambda _: device.launch(2.0))
    optimizer.register_step_pre_hook(lambda *_: device.launch(0.5))
    run = otel_train.instrument(model)
    recorder = run._session.recorder
    for step in range(6):
        loss_of(model(ids())).backward()
        recorder.begin_wait()  # as around an NCCL collective, which returns at once
        device.launch(4.0)
        recorder.end_wait()
        optimizer.step()
        if step == 3:
            with run.phase("eval"):
                device.launch(30.0)
    device.catch_up()
    now = clean(run)
    assert (now.steps, now.step_seconds, now.max_step_seconds) == (6, 7.5, 7.5)
    assert now.tokens_per_second == 64 / 7.5
    assert now.busy_seconds == pytest.approx(5 * 3.5, abs=0.3)
    # The published phases add up to the wall time, which the simulated clock does not take.
    phases = run._session.reader._total.seconds
    assert [phases[p] for p in ("forward", "backward", "optimizer", "other", "eval")] == [
        5,
        10,
        2.5,
        20,
        30,
    ]
    assert now.last_step_time <= time.time()


def test_the_backlog_is_bounded_and_loses_no_step_or_token(device, monkeypatch, caplog):
    monkeypatch.setattr(backlog, "MAX_WAITING", 8)
    device.lagging = True
    model = Gpt(layers=1)
    run = otel_train.instrument(model)
    losses = train(model, 30)
    now = run.snapshot()
    assert (now.steps, now.tokens, now.loss, now.step_seconds) == (22, 22 * 64, None, None)
    device.catch_up()
    now = run.snapshot()
    assert (now.steps, now.loss, now.errors["device"]) == (30, losses[-1], 22)
    assert sum("too far behind" in message for message in caplog.messages) == 1


def test_a_device_that_never_answers_does_not_hold_up_close(device):
    device.lagging = True
    model = Gpt()
    with otel_train.instrument(model) as run:
        train(model, 2)
    assert (run.snapshot().steps, run.snapshot().loss) == (2, None)


@pytest.mark.parametrize("with_optimizer", [True, False])
def test_a_captured_step_counts_at_each_replay_and_not_as_it_is_captured(device, with_optimizer):
    model = Gpt()
    run, optimizer, graph = otel_train.instrument(model), sgd(model), torch.cuda.CUDAGraph()
    train(model, 2, optimizer=optimizer)
    graph.capture_begin()
    loss = loss_of(model(ids()))
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    if with_optimizer:
        optimizer.step()
    assert clean(run).steps == 2
    graph.capture_end()
    for step in (3, 4, 5):
        loss.detach().fill_(step), norm.fill_(-step)  # what the replay writes
        graph.replay()
        if not with_optimizer:
            optimizer.step()
        now = clean(run)
        assert (now.steps, now.tokens, now.loss, now.grad_norm) == (step, 64 * step, step, step)
    assert now.flops == 5 * gpt_flops()


def test_a_caught_oom_and_a_retry_are_counted_with_one_warning_that_has_the_figures(device, caplog):
    model = Gpt()
    device.allocate(79 * GIB)
    with otel_train.instrument(model) as run:
        train(model)
        device.ooms, device.retries = 1, 1
        train(model)
    assert (clean(run).ooms, clean(run).alloc_retries) == (1, 1)
    (warning,) = [message for message in caplog.messages if "out of memory" in message]
    assert "allocated 79.00 GiB" in warning
    assert "capacity 80.00 GiB" in warning


@pytest.mark.parametrize("allocator", ["counts it", "misses it", "is unreadable"])
def test_a_fatal_oom_counts_once(device, monkeypatch, allocator):
    model = Gpt()
    with pytest.raises(torch.OutOfMemoryError), otel_train.instrument(model) as run:
        train(model)
        device.ooms += allocator == "counts it"
        if allocator == "is unreadable":
            monkeypatch.setattr(device, "allocator_statistics", lambda: 1 / 0)
        raise torch.OutOfMemoryError
    assert (run.snapshot().state, run.snapshot().ooms) == ("failed", 1)
