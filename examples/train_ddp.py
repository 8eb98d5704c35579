"""Trains the demo's small transformer on CPU ranks: torchrun --nproc-per-node 2 train_ddp.py"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import otel_train
from otel_train.demo.model import LENGTH, ByteTransformer, next_byte_loss


def train(steps: int) -> None:
    torch.manual_seed(dist.get_rank())
    text = torch.tensor(list(Path(argparse.__file__).read_bytes()))
    model = DistributedDataParallel(ByteTransformer())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    otel_train.instrument(model, total_steps=steps)

    for _ in range(steps):
        rows = text[torch.randint(len(text) - LENGTH, (8, 1)) + torch.arange(LENGTH + 1)]
        next_byte_loss(model(rows[:, :-1]), rows[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    steps = parser.parse_args().steps
    dist.init_process_group("gloo")
    train(steps)
    dist.barrier()
    dist.destroy_process_group()
