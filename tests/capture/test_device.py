"""The accelerator's path, on the simulated device."""

import pytest
import torch

import otel_train
from tests.support.models import Gpt, clean, ids, loss_of, sgd, train
from tests.support.simulated import GIB, SimulatedDevice


@pytest.fixture
def device(monkeypatch):
    device = SimulatedDevice().install(monkeypatch)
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
