"""What is read from optimizers and trainers arrives with no wait for the device."""

import pytest
import torch

import otel_train
from otel_train.probe.reporter import Reporter
from tests.support.cuda import Net, calls, device_held, ids, plant, settled, train

pytestmark = pytest.mark.standin


def scalar(value):
    return plant(torch.empty((), device="cuda"), value)


def test_a_resumed_step_on_the_device_numbers_the_steps_behind_it():
    model, batch = Net().cuda(), ids()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(batch).sum().backward()
    optimizer.step()
    for state in optimizer.state.values():
        plant(state["step"], 40)
    run = otel_train.instrument(model)
    with device_held():
        syncs = calls("sync")
        for _ in range(3):
            model(batch).sum().backward()
            optimizer.step()
            assert not run.snapshot().steps
        assert calls("sync") == syncs
    assert (settled(run).steps, settled(run).global_step) == (3, 43)


class Adaptive(torch.optim.SGD):
    """Keeps its estimate `d` on the device, and replaces it in each step."""

    def __init__(self, parameters):
        super().__init__([{"params": list(parameters), "d": scalar(2), "d0": 1e-6}], lr=0.25)
        self.next_d = 2

    def step(self):
        self.next_d *= 2
        plant(self.param_groups[0]["d"], self.next_d)


def test_a_rate_is_worked_out_from_the_value_that_the_device_had_at_the_step():
    model, batch = Net().cuda(), ids()
    run, optimizer = otel_train.instrument(model), Adaptive(model.parameters())
    with device_held():
        for _ in range(3):
            model(batch).sum().backward()
            optimizer.step()
    assert settled(run).learning_rates == {"0": 0.25 * 8}


def test_a_scaled_norm_is_divided_on_the_host():
    model, batch, scaler = Net().cuda(), ids(), torch.amp.GradScaler()
    scaler.scale(scalar(0))
    plant(scaler._scale, 1024)
    run, optimizer = otel_train.instrument(model), torch.optim.SGD(model.parameters(), fused=True)
    with device_held():
        scaler.scale(model(batch).sum()).backward()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.linalg, "vector_norm", lambda *_, **__: scalar(3072))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
    assert settled(run).grad_norm == 3


def test_a_trainers_metric_on_the_device_is_read_late():
    run = otel_train.instrument(model := Net().cuda())
    train(model, 2)
    with device_held():
        Reporter(run._session.probe).metrics({"val_loss": scalar(1.5)})
        assert run.snapshot().custom == {}
    assert settled(run).custom == {"val_loss": 1.5}
