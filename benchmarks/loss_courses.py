"""Small real jobs whose loss rises: healthy ones, and ones that have diverged.

python -m benchmarks.loss_courses [SEEDS] counts the runs of each that record a divergence.
"""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

import otel_train

WIDTH, CLASSES = 16, 8
Job = Callable[[nn.Module], None]


def network() -> nn.Module:
    hidden = nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(64, CLASSES))


def classify(model: nn.Module, rows: int = 32, task: int = 0, reduction: str = "mean") -> Tensor:
    """The class is the largest of eight inputs, which `task` moves along."""
    inputs = torch.randn(rows, WIDTH)
    labels = inputs.roll(task, 1)[:, :CLASSES].argmax(1)
    return functional.cross_entropy(model(inputs), labels, reduction=reduction)


def regress(model: nn.Module, rows: int = 32, size: float = 1.0) -> Tensor:
    inputs = torch.randn(rows, WIDTH)
    targets = size * (inputs[:, 0] + torch.randn(rows))
    return functional.mse_loss(model(inputs)[:, 0], targets)


def with_outliers(model: nn.Module, _: int) -> Tensor:
    """The noise has a heavy tail, so one batch's loss may be a hundred times the next one's."""
    inputs = torch.randn(8, WIDTH)
    noise = torch.randn(8) * (1.5 * torch.randn(8)).exp()
    return functional.mse_loss(model(inputs)[:, 0], inputs[:, 0] + noise)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(
    model: nn.Module,
    loss_at: Callable[[nn.Module, int], Tensor] = lambda model, _: classify(model),
    rate_at: Callable[[int], float] = lambda _: 1e-2,
    steps: int = 300,
    kind: Callable[[Iterable[Tensor]], torch.optim.Optimizer] = torch.optim.Adam,
) -> None:
    optimizer = kind(model.parameters())
    for step in range(1, steps + 1):
        optimizer.param_groups[0]["lr"] = rate_at(step)
        descend(optimizer, loss_at(model, step))


def gan(generator: nn.Module) -> None:
    """The critic wins, so the generator's loss rises to many times its first."""
    critic = nn.Sequential(nn.Linear(CLASSES, 32), nn.ReLU(), nn.Linear(32, 1))
    ours = torch.optim.Adam(generator.parameters(), 1e-4)
    theirs = torch.optim.Adam(critic.parameters(), 5e-2)
    for _ in range(150):
        fake, real = generator(torch.randn(32, WIDTH)), torch.randn(32, CLASSES) + 3
        doubts = functional.softplus(critic(fake.detach())) + functional.softplus(-critic(real))
        descend(theirs, doubts.mean())
        descend(ours, functional.softplus(-critic(fake)).mean())


def policy_gradient(model: nn.Module, step: int) -> Tensor:
    """Its rewards grow, and its loss lies on both sides of zero."""
    states = torch.randn(32, WIDTH)
    policy = torch.distributions.Categorical(logits=model(states))
    actions = policy.sample()
    rewards = step * states.gather(1, actions[:, None])[:, 0]
    loss: Tensor = -(policy.log_prob(actions) * (rewards - rewards.mean())).mean()
    return loss


def annealed(model: nn.Module, step: int) -> Tensor:
    """A term that cannot fall below 10 is given more and more weight."""
    outputs = model(inputs := torch.randn(32, WIDTH))
    divergence: Tensor = 10 + outputs.square().mean()
    return functional.mse_loss(outputs, inputs[:, :CLASSES]) + min(step / 100, 1) * divergence


def overfit(model: nn.Module) -> None:
    inputs, targets = torch.randn(8, WIDTH), torch.randn(8, CLASSES)
    fit(model, lambda model, _: functional.mse_loss(model(inputs), targets), steps=600)


def second_fit(model: nn.Module) -> None:
    fit(model, steps=150)
    fit(model, lambda model, _: classify(model, task=3), lambda _: 1e-3, 150)


HEALTHY: dict[str, Job] = {
    "a GAN": gan,
    "a policy gradient": partial(fit, loss_at=policy_gradient),
    "growing returns": partial(fit, loss_at=lambda m, step: regress(m, size=1 + step / 20)),
    "batches of one": partial(fit, loss_at=lambda m, _: regress(m, 1)),
    "a few batches of one": partial(fit, loss_at=lambda m, _: regress(m, 1), steps=8),
    "outliers": partial(fit, loss_at=with_outliers, steps=110),
    "outliers, in a short run": partial(fit, loss_at=with_outliers, steps=12),
    "a target that grows at first": partial(
        fit, loss_at=lambda m, step: regress(m, size=min(step, 8)), steps=12
    ),
    "warm restarts": partial(fit, rate_at=lambda s: 0.02 * (1 + math.cos(s % 100 / 32))),
    "a new data mix": partial(fit, loss_at=lambda m, step: classify(m, task=step // 150)),
    "a harder curriculum": partial(fit, loss_at=lambda m, s: regress(m, size=1 + 3 * (s > 100))),
    "an annealed weight": partial(fit, loss_at=annealed),
    "a sum over a growing batch": partial(
        fit, loss_at=lambda m, step: classify(m, 8 * 4 ** min(step // 2, 3), reduction="sum")
    ),
    "a second fit": second_fit,
    "one batch, overfitted": overfit,
    "a spike": partial(fit, loss_at=lambda m, s: classify(m) * (100 if 100 < s < 110 else 1)),
}
DIVERGING: dict[str, Job] = {
    "too high a rate, in a short run": partial(fit, rate_at=lambda _: 3.0, steps=12),
    "too high a rate, in a long run": partial(fit, rate_at=lambda _: 3.0),
    "a rate that leaps": partial(fit, rate_at=lambda step: 1e-2 if step < 100 else 1.0),
    "a warm-up that goes too far": partial(fit, rate_at=lambda step: 1e-3 * 1.05 ** min(step, 150)),
    "the wrong sign": partial(
        fit, loss_at=lambda m, _: classify(m), kind=partial(torch.optim.Adam, maximize=True)
    ),
}


def main(seeds: int) -> None:
    os.environ["OTEL_METRICS_EXPORTER"] = "none"
    torch.set_num_threads(1)
    for title, jobs in (("Healthy", HEALTHY), ("Diverging", DIVERGING)):
        for name, job in jobs.items():
            found = 0
            for seed in range(seeds):
                torch.manual_seed(seed)
                with otel_train.instrument(model := network()) as run:
                    job(model)
                found += run.snapshot().incidents["diverged"]
            print(f"{title}, {name}: {found} of {seeds} diverged", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
