"""What Hugging Face's Trainer and Lightning log, against their own records of it."""

import lightning
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

import otel_train
from tests.support.models import Gpt, clean, ids, loss_of, model_t
from tests.support.run_logs import last_settings, strict_rows

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(model, folder, **options):
    rows = [{"input_ids": row, "labels": row} for row in ids(8, 8)]
    settings = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        max_steps=4,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=rows, eval_dataset=rows)
    try:
        trainer.train()
        trainer.log({"rewards/margins": 0.5, "note": "text", "mine": 1.0})
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    return trainer.state.log_history


def test_the_trainers_numbers_become_custom_scalars_at_their_steps(tmp_path):
    with otel_train.instrument(model := model_t(), log_dir=tmp_path, run_id="r") as run:
        run.log({"mine": 7})
        options = {"learning_rate": 0.003, "warmup_steps": 9, "hub_token": "swordfish"}
        history = fit(model, tmp_path / "trainer", **options)
    custom = clean(run).custom
    assert (custom["rewards/margins"], custom["mine"]) == (0.5, 7)
    assert not custom.keys() & {"note", "loss", "grad_norm", "learning_rate", "train_loss"}
    rows = strict_rows(tmp_path / "r" / "rank-0.jsonl")
    logged = [row for row in rows if "eval_loss" in row.get("values", ())]
    assert [(row["global_step"], row["values"]["eval_loss"]) for row in logged] == [
        (row["step"], pytest.approx(row["eval_loss"])) for row in history if "eval_loss" in row
    ]
    assert len(logged) == 2
    settings = last_settings(tmp_path / "r")
    assert settings["trainer"].items() >= (options | {"hub_token": "***"}).items()
    assert settings["optimizers"][0]["lr"] == 0.003
    assert settings["versions"]["transformers"] == transformers.__version__


@pytest.mark.parametrize("case", ["turned off", "another model's trainer"])
def test_none_are_taken(tmp_path, case):
    run = otel_train.instrument(model := model_t(), trainer_metrics=case != "turned off")
    fit(model if case == "turned off" else model_t(), tmp_path)
    assert clean(run).custom == {}


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_lomo_under_the_trainer_keeps_the_trainers_count(tmp_path, micro_batches):
    run = otel_train.instrument(model := model_t())
    history = fit(model, tmp_path, optim="lomo", gradient_accumulation_steps=micro_batches)
    last, now = [row for row in history if "loss" in row][-1], clean(run)
    assert (now.global_step, now.tokens) == (4, 4 * 16 * micro_batches)
    assert now.loss == pytest.approx(last["loss"], rel=1e-4)


class Task(lightning.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        self.save_hyperparameters()
        self.net = Gpt()

    def training_step(self, batch):
        self.log_dict({"loss": (loss := loss_of(self.net(batch))), "reward": 10 + self.global_step})
        return loss

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.net(batch)))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize("every", [1, 50])
def test_lightnings_metrics_come_with_no_logger(tmp_path, every):
    run = otel_train.instrument(task := Task(width=24), log_dir=tmp_path, run_id="r")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, log_every_n_steps=every, **quiet)
    trainer.fit(task, DataLoader(ids(6), 2), DataLoader(ids(4), 2))
    expected = {"reward": 12, "val_loss": trainer.callback_metrics["val_loss"].item()}
    assert clean(run).custom == expected
    run.close()
    expected = {"max_epochs": 1, "precision": "32-true", "model": {"width": 24}}
    assert last_settings(tmp_path / "r")["trainer"].items() >= expected.items()


def test_the_scripts_names_push_out_a_trainers_when_there_is_no_room():
    run = otel_train.instrument(Gpt())
    lightning.Fabric(accelerator="cpu").log_dict({f"trainer {n}": n for n in range(200)})
    assert len(clean(run).custom) == 200
    run.log({"mine": 1})
    assert (len(clean(run).custom), clean(run).custom["mine"]) == (200, 1)
