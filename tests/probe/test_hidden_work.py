"""Products that run inside custom Functions and kernels."""

import pytest
import torch
from torch import nn

import otel_train
from tests.support.counting import count_by
from tests.support.models import Gpt, clean, ids, sgd, train


class FusedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy())

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.zeros(16, 16)


@torch.library.custom_op("test_hidden_work::project", mutates_args=())
def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


project.register_autograd(lambda ctx, grad: (grad, torch.zeros(16, 16)))


class Beside(nn.Module):
    """One module runs a plain product and something else."""

    def __init__(self, other):
        super().__init__()
        self.first, self.second = (nn.Parameter(torch.ones(16, 16)) for _ in range(2))
        self.other = other

    def forward(self, x):
        return self.other(x @ self.first, self.second)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (FusedMatmul.apply, "FusedMatmul in Beside runs a fused kernel"),
        (project, "test_hidden_work.project"),
    ],
)
def test_a_visible_product_does_not_hide_a_kernel_beside_it(capfd, kernel, reason):
    with otel_train.instrument(model := Beside(kernel)) as run:
        train(model, 2, lambda: torch.ones(4, 16))
    assert clean(run).flops is None
    assert reason in capfd.readouterr().err


def test_each_row_of_a_grouped_product_meets_one_matrix():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3, 16, 32, dtype=torch.bfloat16))

        def forward(self, x):
            return torch._grouped_mm(x, self.weight, torch.tensor([8, 16, 24], dtype=torch.int32))

    run = otel_train.instrument(model := Experts())
    train(model, 1, lambda: torch.ones(24, 16, dtype=torch.bfloat16))
    assert clean(run).flops == 4 * 24 * 16 * 32


def unseen(function):
    """As a C++ extension does, it runs below every function mode."""

    def run(*tensors):
        with torch._C.DisableTorchFunction():
            return function(*tensors)

    return run


def by_elements(left, right):
    return (left.unsqueeze(-1) * right).sum(-2)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 16)

    def forward(self, x):
        return unseen(by_elements)(x := self.qkv(x), x)


class Headless(Gpt):
    """It returns the hidden states, for a fused loss that is given the head's weight."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(16, 100)

    def forward(self, ids):
        return self.blocks[0](self.wte(ids))


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Beside(unseen(by_elements)), "second gets a gradient from an operator"),
        (Attention, "Attention attends with an operator that cannot be seen"),
    ],
)
def test_work_that_left_no_product_but_must_have_run_gives_no_flops(capfd, build, reason):
    with otel_train.instrument(model := build()) as run:
        train(model, 2, lambda: torch.ones(16, 16))
    assert clean(run).flops is None
    assert reason in capfd.readouterr().err


@pytest.mark.parametrize("source", ["observed", "twin"])
def test_a_head_that_is_trained_and_never_charged_gives_no_flops(monkeypatch, capfd, source):
    count_by(monkeypatch, source)
    optimizer = sgd(model := Headless())
    with otel_train.instrument(model) as run:
        for _ in range(3):
            (model(ids()) @ model.head.weight.T).mean().backward()
            optimizer.step()
    assert (clean(run).tokens, clean(run).flops) == (3 * 64, None)
    assert "head gets a gradient, and was never seen to run" in capfd.readouterr().err


def test_a_matrix_that_is_only_added_is_no_hidden_product():
    run = otel_train.instrument(model := Beside(lambda x, table: x + table[:4].tanh()))
    train(model, 1, lambda: torch.ones(4, 16))
    assert clean(run).flops == 4 * 4 * 16 * 16


class Dequantise(torch.autograd.Function):
    """A kernel fills its result, which so shows no sign of having come from the weight."""

    @staticmethod
    def forward(ctx, weight):
        return torch.ones(weight.shape)

    @staticmethod
    def backward(ctx, grad):
        return grad


def test_a_weight_that_a_kernel_prepares_for_a_plain_product_is_counted():
    run = otel_train.instrument(model := Beside(lambda x, weight: x @ Dequantise.apply(weight)))
    train(model, 1, lambda: torch.ones(4, 16))
    assert clean(run).flops == (4 + 6) * 4 * 16 * 16
