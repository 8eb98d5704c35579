"""The real trainers, against what each logs itself."""

import lightning
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.utils.data import DataLoader

import otel_train
from tests.support.models import (
    T_FLOPS_PER_TOKEN,
    Gpt,
    clean,
    gpt_flops,
    ids,
    loss_of,
    model_t,
    torch_flops,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def rows(count):
    """Rows with unequal numbers of labels, so that a mean of means would be wrong."""
    batch = ids(count, 32)
    labels = batch.masked_fill(torch.arange(32) < torch.arange(count)[:, None], -100)
    return [{"input_ids": row, "labels": own} for row, own in zip(batch, labels, strict=True)]


class Compare(transformers.TrainerCallback):
    def __init__(self):
        self.logged, self.ours = [], []

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            now = clean(otel_train.current())
            self.ours.append(
                (
                    now.global_step,
                    now.target_steps,
                    now.loss,
                    now.grad_norm,
                    now.learning_rates["0"],
                )
            )
            self.logged.append(
                (
                    state.global_step,
                    state.max_steps,
                    logs["loss"],
                    logs["grad_norm"],
                    logs["learning_rate"],
                )
            )


def fit(model, folder, resume=None, **options):
    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        num_train_epochs=2,
        logging_steps=1,
        save_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        include_num_input_tokens_seen="all",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    compare = Compare()
    trainer = transformers.Trainer(
        model, arguments, train_dataset=rows(20), eval_dataset=rows(4), callbacks=[compare]
    )
    trainer.train(resume)
    assert compare.ours
    assert compare.ours == [pytest.approx(logged, rel=1e-4) for logged in compare.logged]
    return trainer


@pytest.mark.parametrize(
    "case", ["plain", "bf16", "checkpointing", "LoRA", "LoRA added afterwards"]
)
def test_hugging_face_trainer(tmp_path, case):
    model = model_t()
    run = otel_train.instrument(model)
    if "LoRA" in case:
        model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
        if case == "LoRA":
            run.close()
            run = otel_train.instrument(model)
    trainer = fit(
        model, tmp_path, bf16=case == "bf16", gradient_checkpointing=case == "checkpointing"
    )
    now = clean(run)
    assert (now.steps, now.samples, now.tokens) == (6, 40, trainer.state.num_input_tokens_seen)
    assert now.flops == 1280 * (424_960 if "LoRA" in case else T_FLOPS_PER_TOKEN)
    assert now.info["dtype"] == ("bfloat16" if case == "bf16" else "float32")
    assert now.trainable_parameters == trainer.get_num_trainable_parameters()
    assert min(now.phase_seconds[phase] for phase in ("eval", "checkpoint", "data")) > 0
    assert now.last_checkpoint_time > now.start_time


def test_hugging_face_trainer_resumed(tmp_path):
    for resume in (None, str(tmp_path / "checkpoint-4")):
        model = model_t()
        run = otel_train.instrument(model)
        fit(model, tmp_path, resume)
    assert (clean(run).steps, clean(run).global_step) == (2, 6)


def test_prompt_tuning_counts_the_real_tokens_and_the_virtual_ones_work():
    model = get_peft_model(
        model_t(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8)
    )
    batch = {"input_ids": ids(), "labels": ids()}
    expected = torch_flops(model, batch)
    run = otel_train.instrument(model)
    train(model, 1, lambda: batch)
    assert (clean(run).tokens, clean(run).flops) == (64, pytest.approx(expected, rel=0.01))


def test_accelerate(tmp_path):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=4)
    model = model_t()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(rows(20), 2))
    run, total = otel_train.instrument(model), 0
    for batch in loader:
        with accelerator.accumulate(model):
            loss = model(**batch).loss
            accelerator.backward(loss)
            total += loss.item() / 4
            norm = accelerator.sync_gradients and accelerator.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            assert (clean(run).loss, clean(run).grad_norm) == (pytest.approx(total), norm.item())
            total = 0
    accelerator.save_state(tmp_path)
    now = clean(run)
    assert (now.steps, now.tokens, now.info["dtype"]) == (3, 640, "bfloat16")
    assert now.phase_seconds["checkpoint"] > 0


class Task(lightning.LightningModule):
    def __init__(self, through_forward):
        super().__init__()
        self.net, self.through_forward = Gpt(), through_forward

    def forward(self, batch):
        return self.net(batch)

    def training_step(self, batch):
        loss = loss_of((self if self.through_forward else self.net)(batch))
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.net(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class CompareLightning(lightning.Callback):
    def __init__(self):
        self.logged, self.steps = [], 0

    def on_before_optimizer_step(self, trainer, task, optimizer):
        self.norm = torch.cat([p.grad.flatten() for p in task.parameters()]).norm().item()

    def on_train_batch_end(self, trainer, *_):
        self.logged.append(trainer.callback_metrics["loss"].item())
        if len(self.logged) == 2:
            now = clean(otel_train.current())
            assert (now.global_step, now.loss) == (
                trainer.global_step,
                pytest.approx(sum(self.logged) / 2),
            )
            self.logged, self.steps = [], self.steps + 1


@pytest.mark.parametrize("target", ["module", "module, through forward", "net"])
def test_lightning_and_its_resume(tmp_path, target):
    checkpoint = None
    for epochs in (1, 2):
        task, compare = Task("forward" in target), CompareLightning()
        run = otel_train.instrument(task.net if target == "net" else task)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            accumulate_grad_batches=2,
            gradient_clip_val=1.0,
            default_root_dir=tmp_path,
            callbacks=[compare],
            logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(
            task, DataLoader(ids(12, 32), 2), DataLoader(ids(4, 32), 2), ckpt_path=checkpoint
        )
        checkpoint = trainer.checkpoint_callback.best_model_path
        now = clean(run)
        assert (compare.steps, now.steps, now.global_step, now.target_steps) == (
            3,
            3,
            3 * epochs,
            3 * epochs,
        )
        assert (now.tokens, now.samples, now.flops) == (384, 12, 6 * gpt_flops())
        assert now.grad_norm == pytest.approx(compare.norm)
        assert min(now.phase_seconds[phase] for phase in ("eval", "checkpoint", "data")) > 0


class Manual(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization, self.net = False, Gpt()

    def training_step(self, batch):
        for _ in range(2):
            self.manual_backward(loss_of(self.net(batch)))
            self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.mark.parametrize(("max_steps", "target"), [(-1, None), (4, 4)])
def test_lightnings_manual_optimization_has_a_target_only_if_one_is_set(max_steps, target):
    task = Manual()
    run = otel_train.instrument(task)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, max_steps=max_steps, **quiet)
    at_end = []
    task.on_train_end = lambda: at_end.append(clean(run))
    trainer.fit(task, DataLoader(ids(6, 32), 2))
    assert (at_end[0].global_step, at_end[0].target_steps) == (trainer.global_step, target)
