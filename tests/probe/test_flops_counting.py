"""When FLOPs are counted, and what happens where they cannot be."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import otel_train
from otel_train.probe.analysis import changes
from otel_train.probe.analysis.flops import fake_run, watch
from otel_train.probe.forwards import plans
from tests.support.counting import count_by
from tests.support.kernels import FusedSparseAttention
from tests.support.marks import needs_torchscript
from tests.support.models import (
    Gpt,
    clean,
    gpt_flops,
    ids,
    loss_of,
    model_t,
    sgd,
    torch_flops,
    train,
)


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(1) or original(*args))
    return calls


@pytest.mark.parametrize("compiled", [False, True])
def test_changing_shapes_take_few_counts_no_extra_forward_and_a_bounded_cache(
    monkeypatch, compiled
):
    if compiled:
        monkeypatch.setattr(watch, "obstacle", lambda _: watch.COMPILED)
    monkeypatch.setattr(plans, "MAX_PLANS", 16)
    counts = counting(monkeypatch, *((fake_run, "count") if compiled else (watch, "Watch")))
    model, forwards, draw = Gpt(), [], random.Random(0)
    model.head.register_forward_hook(lambda *_: forwards.append(1))
    shapes = [(draw.randint(1, 4), draw.randint(2, 100)) for _ in range(120)]
    run = otel_train.instrument(model)
    for shape in shapes:
        train(model, 1, lambda shape=shape: ids(*shape))
    assert clean(run).flops == sum(gpt_flops(*shape) for shape in shapes)
    assert (len(forwards), 0 < len(counts) <= 12) == (120, True)
    assert len(run._session.probe.forwards.plans.by_key) == 16


def test_sizes_that_follow_no_polynomial_are_each_counted():
    model = nn.Conv2d(1, 2, 3, stride=4)
    run, expected = otel_train.instrument(model), 0
    for size in (8, 12, 16, 20, 24, 9, 10, 11, 13, 30):
        train(model, 1, lambda size=size: torch.ones(1, 1, size, size))
        expected += 2 * 2 * 9 * 2 * ((size - 3) // 4 + 1) ** 2
    assert clean(run).flops == expected


def test_thawing_layers_changes_the_count(monkeypatch):
    monkeypatch.setattr(changes, "CHECK_SHARE", 1)
    model = Gpt().requires_grad_(False)
    model.head.requires_grad_(True)
    frozen = torch_flops(model, ids())
    run = otel_train.instrument(model)
    train(model, 2)
    train(model.requires_grad_(True), 2)
    now = clean(run)
    assert (now.flops, now.trainable_parameters) == (2 * frozen + 2 * gpt_flops(), now.parameters)


def test_an_output_that_no_loss_uses_costs_its_forward_alone():
    class TwoHeads(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Linear(4, 4), nn.Linear(4, 100)

        def forward(self, x):
            return self.used(x), self.unused(x)

    model = TwoHeads()
    run = otel_train.instrument(model)
    train(model, 1, lambda: torch.ones(1, 4))
    assert clean(run).flops == 4 * 16 + 2 * 400


def test_an_lstm_costs_its_matrices_at_each_position():
    model = nn.LSTM(8, 16, num_layers=2, bidirectional=True, batch_first=True)
    run = otel_train.instrument(model)
    train(model, 1, lambda: torch.ones(2, 5, 8))
    from_input, others = 2 * 64 * 8, 2 * 64 * (16 + 32 + 16)
    assert clean(run).flops == 10 * (4 * from_input + 6 * others)


@pytest.mark.parametrize("compiled", [False, True])
def test_four_bit_weights_count_at_their_full_size(monkeypatch, compiled):
    from peft import LoraConfig, get_peft_model

    bitsandbytes = pytest.importorskip("bitsandbytes")
    if compiled:
        monkeypatch.setattr(watch, "obstacle", lambda _: watch.COMPILED)
    model = model_t()
    for name, layer in list(model.model.named_modules()):
        if isinstance(layer, nn.Linear):
            packed = bitsandbytes.nn.Linear4bit(layer.in_features, layer.out_features, bias=False)
            model.model.set_submodule(name, packed.to("cpu"))
    model.is_loaded_in_4bit = True
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
    run = otel_train.instrument(model)
    train(model, 2)
    assert (clean(run).token_flops, clean(run).parameters) == (424_960, 115_008 + 2048)


def fuse_attention(monkeypatch):
    def attend(*args, **_):
        return FusedSparseAttention.apply(*args[:3])

    monkeypatch.setattr(functional, "scaled_dot_product_attention", attend)


class SkipsLayers(Gpt):
    calls = 0

    def forward(self, ids):
        self.calls += 1
        x = self.wte(ids)
        for block in self.blocks[: 1 + self.calls % 2]:
            x = block(x)
        return self.head(x)


class TiedByFunction(Gpt):
    def forward(self, ids):
        return self.blocks[0](self.wte(ids)) @ self.wte.weight.T


class Then(Gpt):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, ids):
        return self.function(super().forward(ids))


def square_matrix(x):
    return (x @ x).softmax(-1) * 2


def warmed(function):
    function = torch.jit.script(function)
    for _ in range(3):
        function(torch.ones(2, 32, 32, requires_grad=True))
    return function


def scripted():
    model = Gpt()
    model.head = torch.jit.script(model.head)
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("fused", "FusedSparseAttention in Block runs a fused kernel"),
        ("fused in a known stack", "not known how far that attends"),
        ("varying", "changes from call to call"),
        pytest.param("scripted", "Linear is TorchScript", marks=needs_torchscript),
        ("bypassed", "call model(...) itself"),
        ("tied head", "call model(...) itself"),
        ("sparse", "is sparse"),
        ("chain", "linalg_multi_dot is not known"),
        pytest.param("scripted function", "in TorchScript or C++", marks=needs_torchscript),
        pytest.param("warm scripted function", "in TorchScript or C++", marks=needs_torchscript),
    ],
)
def test_what_cannot_be_counted_has_no_flops_and_one_line_says_why(
    monkeypatch, capfd, case, reason
):
    if "fused" in case:
        fuse_attention(monkeypatch)
    model = {
        "fused": Gpt,
        "fused in a known stack": model_t,
        "varying": SkipsLayers,
        "scripted": scripted,
        "bypassed": TiedByFunction,
        "tied head": lambda: model_t(tie_word_embeddings=True),
        "sparse": lambda: Then(lambda x: torch.eye(2).to_sparse() @ x[0, :2]),
        "chain": lambda: Then(lambda x: torch.linalg.multi_dot([x[0], x[1], x[0]])),
        "scripted function": lambda: Then(torch.jit.script(square_matrix)),
        "warm scripted function": lambda: Then(warmed(square_matrix)),
    }[case]()
    forward, optimizer = model.forward if case == "bypassed" else model, sgd(model)
    if case == "tied head":

        def forward(ids):
            return model.model(ids)[0] @ model.lm_head.weight.T

    with otel_train.instrument(model, peak_flops=1e9) as run:
        for _ in range(10):
            loss_of(forward(ids())).backward()
            optimizer.step()
    now = clean(run)
    assert (now.tokens, now.flops, now.flops_per_second, now.mfu) == (640, None, None, None)
    (line,) = [line for line in capfd.readouterr().err.splitlines() if "flops_per_token=" in line]
    assert reason in line


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model, _: setattr(model.config, "num_loops", 2), "num_loops=2"),
        (lambda _, layer: setattr(layer, "indexer", nn.Linear(64, 8)), "indexer"),
        (lambda _, layer: setattr(layer, "lambda_q1", nn.Parameter(torch.ones(4))), "lambda_q1"),
    ],
)
def test_the_formula_refuses_a_stack_with_parts_that_it_does_not_know(
    monkeypatch, capfd, change, reason
):
    count_by(monkeypatch, "formula")
    model = model_t()
    change(model, model.model.layers[0].self_attn)
    with otel_train.instrument(model) as run:
        train(model)
    assert clean(run).flops is None
    assert reason in capfd.readouterr().err
