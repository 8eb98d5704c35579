"""Jobs that use up a resource of the host. Arguments: a folder and a case.

The limits of memory and of the disk are made up, so that the machine is in no danger. A job prints
"warned" once it has a time left, and meets its end once the folder holds the file "go on".
"""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import otel_train
from otel_train.aggregate import checkpoint_disk
from otel_train.core.resources import Use
from otel_train.sources import disk, limits

MIB = 2**20
folder, case = Path(sys.argv[1]), sys.argv[2]
(saves := folder / case).mkdir()
limits.POLL_SECONDS = 0.0
limits._WORKERS_SHARE = limits._FIRST_RISING_SHARE = 1.0
limits._limiting_cgroups = list
limits._machine_memory = lambda: Use(160 * MIB, 200 * MIB)
limits.filesystem_use = lambda _: Use(0, MIB)
disk.filesystem_use = lambda _: Use(MIB * len(os.listdir(saves)), 32 * MIB)
if case == "disk":
    checkpoint_disk._ROOM_SHARE = 5.0  # so that it is warned long before the disk is full
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))


class Captions(IterableDataset):
    """Reading a string counts a reference to it, and so copies its page."""

    def __init__(self):
        self.texts = [f"{number:0400}" for number in range(400_000)]

    def __iter__(self):
        for first in itertools.count(0, 250):
            sum(map(len, self.texts[first : first + 250]))
            yield torch.ones(8, 16)


def checkpoint(step):
    """Every 2 s, so that each is read before the next."""
    if step % 20 == 1:
        torch.save({"weights": torch.zeros(MIB // 4)}, saves / f"{step:06}.pt")


model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(20)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
run = otel_train.instrument(model, run_id=case, log_dir=folder / "logs")
batches = itertools.repeat(torch.ones(8, 16))
if case == "copies":
    batches = DataLoader(Captions(), None, num_workers=1, multiprocessing_context="fork")
kept, is_warned, began = [], False, time.monotonic()
for step, batch in zip(range(1500), batches, strict=False):
    loss = model(batch).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    time.sleep(0.1)
    is_ending = (folder / "go on").exists()
    if case == "graphs":
        kept.append(model(torch.ones(128, 16)).mean())
        if is_ending:
            os.kill(os.getpid(), signal.SIGKILL)
    elif case == "copies" and is_ending:
        for worker in multiprocessing.active_children():
            worker.kill()
    elif case == "files":
        kept += [os.open(os.devnull, os.O_RDONLY) for _ in range(1024 if is_ending else 2)]
    elif case == "disk":
        checkpoint(step)
        if is_ending:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    elif case == "healthy":
        checkpoint(step)
        for old in sorted(saves.iterdir())[:-3]:
            old.unlink()
        if step < 20 and time.monotonic() - began < 3:  # a slow machine would make a leak of it
            kept.append(torch.ones(MIB // 4))
        if is_ending:
            break
    if not is_warned and (is_warned := bool(run.snapshot().resource_seconds_left)):
        print("warned", flush=True)
