"""Runs the code in the guides, on tiny models."""

import ast
import re

import pytest
import torch
from accelerate.state import AcceleratorState

import otel_train
from tests.support.manual import blocks
from tests.support.models import Gpt, clean, ids, loss_of, model_t, sgd, train
from tests.support.processes import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")

START, ROLLOUTS, SAMPLING, SEVERAL_LOSSES = blocks("docs/guides/recipes.md")


@pytest.fixture(autouse=True)
def _elsewhere(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def follow(code, names):
    exec(code, names)
    return clean(otel_train.current())


def test_a_plain_loop_its_log_and_its_resume(tmp_path):
    def script():
        model, loader = Gpt(), [(ids(), ids())] * 3
        given = {"torch": torch, "otel_train": otel_train, "loader": loader}
        return given | {"model": model, "optimizer": sgd(model)}

    first, with_more, save, load = blocks("docs/guides/plain-loop.md")
    now = follow(first, names := script())
    assert (now.steps, now.tokens, now.loss) == (3, 192, names["loss"].item())
    now = follow(with_more + save, script())
    assert (now.target_steps, list(now.custom)) == (3, ["accuracy"])
    follow(load, names := script())
    train(names["model"])
    assert clean(names["run"]).global_step == 4
    assert list(tmp_path.glob("logs/*/rank-0.jsonl"))


def test_hugging_face_and_trl():
    from transformers import TrainingArguments
    from trl import DPOConfig

    from tests.jobs.libraries import STEPS, options, texts, tokenizer

    trainer, dpo = blocks("docs/guides/hugging-face.md")
    rows = [{"input_ids": row, "labels": row} for row in ids(12)]
    arguments = TrainingArguments(**options(".", eval_strategy="steps"))
    names = {"model": model_t(), "arguments": arguments, "dataset": rows, "held_out": rows}
    now = follow(trainer, names)
    assert (now.steps, now.target_steps, "eval_loss" in now.custom) == (STEPS, STEPS, True)
    names = {"model": model_t(), "reference": model_t(), "config": DPOConfig(**options("."))}
    names |= {"pairs": texts("prompt", "chosen", "rejected"), "tokenizer": tokenizer()}
    now = follow(dpo, names)
    assert (now.steps, "rewards/margins" in now.custom) == (STEPS, True)


def test_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Gpt()

        def training_step(self, batch, _):
            return loss_of(self.network(batch))

        def configure_optimizers(self):
            return sgd(self)

    (code,) = blocks("docs/guides/lightning.md")
    now = follow(code, {"module": Module(), "loader": torch.utils.data.DataLoader(ids(8), 2)})
    assert (now.steps, now.target_steps, now.tokens) == (3, 3, 192)


@pytest.mark.parametrize("recipe", [ROLLOUTS, SAMPLING], ids=["rollouts", "sampling"])
def test_work_without_gradients_is_generation(recipe):
    now = follow(START + recipe, _names := {})
    assert (now.steps, now.samples, now.phase_seconds["generate"] > 0) == (3, 3 * 64, True)


def test_several_losses_make_one_step_in_each_round():
    now = follow(START + SEVERAL_LOSSES, names := {})
    assert (now.steps, now.samples, now.loss) == (3, 3 * 64, names["critic_loss"].item())
    assert now.custom == {"actor_loss": names["actor_loss"].item()}


def test_each_message_on_a_missing_number_has_its_remedy():
    texts = (
        node.value
        for stage in ("probe", "interpret", "sources", "aggregate", "runtime")
        for path in (ROOT / "otel_train" / stage).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    openings = {found[1] for text in texts if (found := re.match(r"(No [\w ,%]+): ", text))}
    page = (ROOT / "docs/guides/missing-numbers.md").read_text()
    assert len(openings) > 10
    assert {opening for opening in openings if f"`{opening}`" not in page} == set()
