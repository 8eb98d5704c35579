"""One rank of the demo: an ordinary training script with one call to otel_train."""

from __future__ import annotations

import argparse
import inspect
import json
import os
import sys
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset

import otel_train
from otel_train.demo.model import LENGTH, ByteTransformer, next_byte_loss

BATCH = 8


class Excerpts(IterableDataset[tuple[Tensor, Tensor]]):
    """Random stretches of a module from Python's standard library, which needs no download."""

    def __init__(self, seed: int) -> None:
        self._text = torch.tensor(list(inspect.getsource(argparse).encode()))
        self._random = torch.Generator().manual_seed(seed)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            start = int(torch.randint(len(self._text) - LENGTH - 1, (), generator=self._random))
            yield self._text[start : start + LENGTH], self._text[start + 1 : start + LENGTH + 1]


def train(plan: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{plan.store}", rank=rank, world_size=world_size)
    model = DistributedDataParallel(ByteTransformer())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    otel_train.instrument(model, total_steps=plan.steps, peak_flops=plan.peak_flops)

    parent = os.getppid()
    for _, (inputs, targets) in zip(
        range(plan.steps), DataLoader(Excerpts(rank), BATCH), strict=False
    ):
        next_byte_loss(model(inputs), targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if os.getppid() != parent:
            sys.exit("the demo's launcher has gone")


if __name__ == "__main__":
    train(argparse.Namespace(**json.loads(sys.argv[1])))
    # Once the model is gone: DDP can deadlock if it is the last to let go of a gloo group.
    dist.barrier()
    dist.destroy_process_group()
