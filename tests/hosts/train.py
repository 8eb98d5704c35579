"""A DDP job whose ranks have a fault for as long as a file is named after it and them."""

import datetime
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import otel_train

ORDERS, RANK = Path(sys.argv[1]), os.environ["RANK"]


def is_ordered(fault):
    return (ORDERS / f"{fault}-{RANK}").exists()


def wait_out(fault):
    for _ in range(6000):
        if not is_ordered(fault):
            return
        time.sleep(0.1)


def read_shard():
    wait_out("hang")
    if is_ordered("crash"):
        (ORDERS / f"crash-{RANK}").unlink()
        raise ValueError("a bad record")
    time.sleep(0.1)
    return torch.ones(8, 512)


class SlowToSave:
    def __reduce__(self):
        wait_out("save")
        return int, ()


dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=int(sys.argv[2])))
model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 1))
wait_out("load")
otel_train.instrument(model)
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
for _ in range(6000):
    model(read_shard()).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if is_ordered("save"):
        torch.save(SlowToSave(), ORDERS / "checkpoint.pt")
