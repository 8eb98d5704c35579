"""A near-empty training step, bare or under one monitor. A worker for benchmarks.overhead."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Client

import torch
from torch import Tensor, nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

ROWS, LENGTH = 2, 8

Step = Callable[[], object]


class Model(nn.Module):
    def __init__(self, layers: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(16, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(layers))

    def forward(self, ids: Tensor) -> Tensor:
        states: Tensor = self.embedding(ids)
        for layer in self.layers:
            states = layer(states)
        return states


def bare(layers: int = 1) -> tuple[Model, Callable[[], Tensor]]:
    torch.set_num_threads(1)
    model, ids = Model(layers), torch.zeros(ROWS, LENGTH, dtype=torch.long)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step() -> Tensor:
        loss: Tensor = model(ids).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return model, step


def ours(model: Model, step: Callable[[], Tensor]) -> Step:
    import otel_train

    otel_train.instrument(model, peak_flops=1e12)
    return step


def ours_detailed(model: Model, step: Callable[[], Tensor]) -> Step:
    os.environ["OTEL_TRAIN_DISABLE"] = "light_steps"
    return ours(model, step)


def empty_hooks(model: Model, step: Callable[[], Tensor]) -> Step:
    """What torch takes to call hooks where otel-train has its own."""

    def nothing(*_: object) -> None:
        pass

    model.register_forward_pre_hook(nothing, with_kwargs=True)
    model.register_forward_hook(nothing, always_call=True)
    model.embedding.register_forward_hook(nothing)
    register_optimizer_step_pre_hook(nothing)
    register_optimizer_step_post_hook(nothing)
    return step


def by_hand(model: Model, step: Callable[[], Tensor]) -> Step:
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader

    meter = MeterProvider([InMemoryMetricReader()]).get_meter("by hand")
    gauges = [meter.create_gauge(name) for name in ("loss", "tps", "mfu", "seconds", "memory")]
    steps, tokens = meter.create_counter("steps"), meter.create_counter("tokens")
    labels = dict.fromkeys(("run_id", "host", "rank", "dp_rank", "pp_rank", "tp_rank"), "0")

    def measured() -> None:
        began = time.perf_counter()
        loss = step().item()
        seconds = time.perf_counter() - began
        rate = ROWS * LENGTH / seconds
        for gauge, value in zip(gauges, (loss, rate, rate * 1e-9, seconds, 0), strict=True):
            gauge.set(value, labels)
        steps.add(1, labels)
        tokens.add(ROWS * LENGTH, labels)

    return measured


def lightning(model: Model, step: Callable[[], Tensor]) -> Step:
    from lightning.fabric.utilities import Throughput

    throughput, count = Throughput(available_flops=1e12), 0

    def measured() -> None:
        nonlocal count
        step()
        count += 1
        samples = count * ROWS
        throughput.update(
            time=time.perf_counter(),
            batches=count,
            samples=samples,
            lengths=samples * LENGTH,
            flops=1,
        )
        throughput.compute()

    return measured


def traceml(model: Model, step: Callable[[], Tensor]) -> Step:
    import traceml_ai

    traceml_ai.init(mode="auto", on_missing_aggregator="raise")

    def measured() -> None:
        with traceml_ai.trace_step(model):
            step()

    return measured


MONITORS: dict[str, Callable[[Model, Callable[[], Tensor]], Step]] = {
    "bare": lambda _, step: step,
    "ours": ours,
    "ours_detailed": ours_detailed,
    "empty_hooks": empty_hooks,
    "by_hand": by_hand,
    "lightning": lightning,
    "traceml": traceml,
}


def main(address: str, monitor: str, layers: str) -> None:
    """Run as many steps as asked, and answer with this thread's time and the process's so far."""
    step = MONITORS[monitor](*bare(int(layers)))
    with Client(address) as controller:
        while count := controller.recv():
            began = time.thread_time()
            for _ in range(count):
                step()
            controller.send(((time.thread_time() - began) / count, time.process_time()))


if __name__ == "__main__":
    main(*sys.argv[1:])
