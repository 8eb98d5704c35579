"""Several real trainers on one model, one after another, and trainers that stop early."""

import time

import lightning
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState

import otel_train
from otel_train.core import criteria
from tests.support.accounts import diagnose
from tests.support.models import clean
from tests.support.processes import eventually
from tests.support.run_logs import as_csv, column

pytestmark = pytest.mark.filterwarnings("ignore")


class Net(lightning.LightningModule):
    rate, stop_at = 0.1, None

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def forward(self, x):
        return {"loss": self.layer(x).square().mean()}

    def training_step(self, batch, _):
        self.trainer.should_stop = self.global_step + 1 == self.stop_at
        return self(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.rate)


ROWS = [{"x": torch.ones(4)}] * 400


def with_lightning(model, folder, steps, resume=False):
    options = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False}
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        folder, "{step}", every_n_train_steps=2, save_top_k=-1
    )
    lightning.Trainer(max_steps=steps, callbacks=[saver], **options).fit(
        model,
        torch.utils.data.DataLoader(ROWS, 4),
        ckpt_path=folder / "step=2.ckpt" if resume else None,
    )


def with_transformers(model, folder, steps, resume=False):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == model.stop_at

    arguments = transformers.TrainingArguments(
        folder,
        learning_rate=model.rate,
        lr_scheduler_type="constant",
        max_steps=steps,
        save_steps=2,
        report_to="none",
        use_cpu=True,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=ROWS, callbacks=[Stop()])
    trainer.train(str(folder / "checkpoint-2") if resume else None)
    AcceleratorState._reset_state(reset_partial_state=True)


both = pytest.mark.parametrize("fit", [with_lightning, with_transformers])


@both
@pytest.mark.parametrize("start", [None, 100])
def test_a_second_trainer_counts_on_and_its_own_resume_goes_back(tmp_path, fit, start):
    with otel_train.instrument(model := Net(), log_dir=tmp_path / "logs", start_step=start) as run:
        fit(model, tmp_path / "first", 5)
        model.rate = 0.01
        fit(model, tmp_path / "second", 3)
        if start is None:
            fit(model, tmp_path / "second", 4, resume=True)
    rates = column(as_csv(tmp_path / "logs", tmp_path), "learning_rate/0")
    expected = [0.1] * 5 + [0.01] * (3 if start else 4)
    assert rates == dict(enumerate(expected, (start or 0) + 1))
    assert clean(run).global_step == clean(run).target_steps == max(rates)


@both
def test_a_later_trainers_target_is_a_global_step(tmp_path, fit):
    run, targets = otel_train.instrument(model := Net()), []
    fit(model, tmp_path / "first", 5)
    model.layer.weight.register_hook(lambda _: targets.append(run.snapshot().target_steps))
    fit(model, tmp_path / "second", 3)
    assert targets == [8] * 3


@pytest.mark.parametrize(("fit", "total_steps"), [(with_lightning, None), (with_transformers, 50)])
def test_after_an_early_stop_only_further_training_can_stall(
    tmp_path, monkeypatch, fit, total_steps
):
    run = otel_train.instrument(model := Net(), total_steps=total_steps)
    model.stop_at = 4
    fit(model, tmp_path / "first", 50)
    monkeypatch.setattr(criteria, "STALL_SECONDS", 3.0)
    monkeypatch.setattr(criteria, "STALL_STEPS", 0)
    time.sleep(6)
    now = clean(run)
    assert (now.global_step, now.target_steps, now.incidents["stall"]) == (4, 4, 0)
    assert diagnose([now]) == ("The run has taken its last step.", True, ())

    optimizer = model.configure_optimizers()
    model(torch.ones(4))["loss"].backward()
    optimizer.step()
    later = clean(run)
    assert (later.target_steps, later.max_step_seconds) == (total_steps, now.max_step_seconds)
    eventually(lambda: run.snapshot().incidents["stall"])
