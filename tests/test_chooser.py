"""Which module `otel-train run` reports."""

import gc

import pytest
import torch
from torch import nn

import otel_train
from tests.support.automatic import automatically
from tests.support.models import Gpt, clean, ids, sgd, train


class RankingLoss(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.classifier = network, nn.Linear(32, 2)

    def forward(self, a, b):
        return self.classifier(self.network(a) * self.network(b))


class NetWithLoss(Gpt):
    pass


class Small(nn.Linear):
    pass


def opening_line(capfd):
    otel_train.current().close()
    return next(line for line in capfd.readouterr().err.splitlines() if "reports to" in line)


@pytest.mark.parametrize(
    ("build", "batch", "chosen", "tokens"),
    [
        (lambda: RankingLoss(Gpt()), lambda: (ids(), ids()), "Gpt", 256),
        (NetWithLoss, ids, "NetWithLoss", 128),
    ],
)
def test_the_network_is_chosen_and_named(capfd, build, batch, chosen, tokens):
    with automatically():
        train(model := build(), 2, batch, sgd(model))
        now = clean(otel_train.current())
        assert (now.steps, now.tokens, now.info["model"]) == (2, tokens, chosen)
        assert f"of {chosen} reports" in opening_line(capfd)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("name", "chosen"), [("Small", "Small"), ("Smal", "Gpt"), ("", "Gpt")])
def test_a_class_name_overrides_the_choice(monkeypatch, caplog, order, name, chosen):
    monkeypatch.setenv("OTEL_TRAIN_MODEL", name)
    with automatically():
        large, small = Gpt(), Small(4, 4)
        optimizers = {model: sgd(model) for model in [large, small][::order]}
        for _ in range(2):
            train(large, 1, ids, optimizers[large])
            train(small, 1, lambda: torch.ones(3, 4), optimizers[small])
        now = clean(otel_train.current())
    assert (now.info["model"], now.steps) == (chosen, 2)
    assert ("OTEL_TRAIN_MODEL is 'Smal'" in caplog.text) == (name == "Smal")


def test_the_class_may_be_a_part_of_what_the_optimizer_holds(monkeypatch):
    monkeypatch.setenv("OTEL_TRAIN_MODEL", "Gpt")
    with automatically():
        train(model := nn.Sequential(Gpt(), nn.Linear(32, 2)), 2, ids, sgd(model))
        assert clean(otel_train.current()).info["model"] == "Gpt"


def test_a_model_is_found_after_the_heap_has_been_frozen():
    with automatically():
        model = Gpt()
        gc.freeze()  # for good, since `unfreeze` would thaw the libraries too
        train(model, 2)
        assert clean(otel_train.current()).tokens == 128
