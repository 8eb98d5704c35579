"""Three ranks under torchrun, of which rank 1 leaves the common path.

The arguments are a folder and the cases. Each case hangs in a fork of its own, so that they
are waited out side by side.
"""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # which the first optimizer would import, in every fork
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader

import otel_train
from tests.support.cuda import own_device

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
ON_GPU = "ON_GPU" in os.environ
DEVICE, IS_ODD = "cuda" if ON_GPU else "cpu", RANK == 1


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.image_encoder, self.decoder = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, rows, has_image=True):
        return self.decoder(self.image_encoder(rows) if has_image else rows).square().mean()


def wrapped(case):
    model = Captioner().to(DEVICE)
    if case == "fsdp1":
        return FullyShardedDataParallel(model, auto_wrap_policy=lambda **_: True)
    if case != "fsdp2":
        return nn.parallel.DistributedDataParallel(model)
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (3,))
    for part in (model.image_encoder, model.decoder, model):
        fully_shard(part, mesh=mesh)
    return model


def agree():
    flag = torch.zeros(1, device=DEVICE)
    dist.broadcast(flag, 1)
    flag.item()


def pool(statistics):
    dist.all_reduce(statistics)
    statistics.item()


def train(case):
    torch.set_num_threads(1)
    torch.manual_seed(RANK)
    options = {"device_id": own_device()} if ON_GPU else {}
    store, backend = f"file://{FOLDER}/{case}.store", "nccl" if ON_GPU else "gloo"
    dist.init_process_group(backend, store, world_size=3, rank=RANK, **options)
    model = wrapped(case)
    if case == "eval":  # as a norm does that pools its statistics
        model.module.decoder.register_forward_hook(lambda *_: pool(torch.ones(1, device=DEVICE)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    otel_train.instrument(model, run_id=case, log_dir=FOLDER / "logs")
    is_short = IS_ODD and case in ("short", "drift")
    loader = DataLoader(torch.randn(9 if is_short else 10, 8))
    for epoch in range(3):
        for index, rows in enumerate(loader):  # training
            fault = case if IS_ODD and (epoch, index) == (1, 4) else None
            if fault == "break":
                break
            if fault == "continue":
                continue
            loss = model(rows.to(DEVICE), fault not in ("fsdp1", "fsdp2"))
            if fault == "nan":
                continue
            if fault == "logging":
                agree()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()
        if case == "eval" and IS_ODD:
            with torch.no_grad():
                model.module.decoder(rows.to(DEVICE))
        if case == "logging":  # none of this uneven eval, with its gradients on, does any harm
            for rows in DataLoader(torch.randn(2 if IS_ODD else 1 + 2 * RANK, 8)):
                model.module(rows.to(DEVICE))
        if case != "drift":
            agree()
    agree()


for name in sys.argv[2:]:
    if not os.fork():
        ctypes.CDLL(None).prctl(1, int(signal.SIGKILL))  # end with the parent
        train(name)
        sys.exit()
time.sleep(600)
