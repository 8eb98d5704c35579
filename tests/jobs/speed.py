"""Two ranks on gloo, which lose time in one way each. Sleeps stand for the device's work."""

import contextlib
import gc
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import otel_train
from tests.jobs import harness
from tests.support.incidents import why

SECONDS = 0.06  # of a forward
STEPS = {"slowdown": 80, "planned": 80}


class Slow:
    """Its collection takes as long as a forward."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(SECONDS)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(64, 16), nn.Linear(16, 64)

    def forward(self, input_ids, position_ids, seconds):
        time.sleep(seconds)
        return self.head(self.embed(input_ids))


def batch(name, step):
    """The rows, the documents in each, and how many times as long the forward takes."""
    has_turn, is_late = step % 2 == dist.get_rank(), step >= 40
    return {
        "tokens": (3, 8, 3) if has_turn else (1, 8, 1),
        "documents": (1, 1, 3) if has_turn else (1, 8, 1),
        "worker": (1, 8, 1 + dist.get_rank()),
        "slowdown": (1, 8, 1 + 0.4 * is_late * dist.get_rank()),
        "planned": (1 + is_late, 8, 1 + is_late),
    }.get(name, (1, 8, 1))


def train(name):
    model, logs = nn.parallel.DistributedDataParallel(Net()), Path(sys.argv[1], name)
    optimizer, micro_batches = torch.optim.SGD(model.parameters(), 1e-4), 3 if "sync" in name else 1
    if micro_batches > 1:  # a slow link

        def reduce_slowly(_, bucket):
            work = dist.all_reduce(bucket.buffer(), async_op=True)
            return work.get_future().then(lambda done: time.sleep(SECONDS) or done.value()[0])

        model.register_comm_hook(None, reduce_slowly)
    gc.freeze()
    with otel_train.instrument(model, run_id=name, log_dir=logs):
        for step in range(STEPS.get(name, 13)):
            rows, documents, length = batch(name, step)
            ids = torch.zeros(rows, 64, dtype=torch.long)
            positions = torch.arange(64 // documents).repeat(rows, documents)
            for left in reversed(range(micro_batches)):
                with model.no_sync() if name == "no_sync" and left else contextlib.nullcontext():
                    model(ids, position_ids=positions, seconds=SECONDS * length).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if name == "gc" and step % 2 == dist.get_rank():
                Slow()
                gc.collect()
        for _ in range(10 * (name == "gc_afterwards")):
            Slow()
            gc.collect()
    dist.barrier()
    return why(logs)[name] if dist.get_rank() == 0 else None


if __name__ == "__main__":
    harness.main(defaultdict(lambda: train))
