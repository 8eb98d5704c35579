"""Counts the CUDA calls, and the calls of our functions, in a step. A case is layout-layers."""

from collections import defaultdict

import torch

import otel_train
from tests.jobs import harness
from tests.support.cuda import CALLS, Net, calls, ids, own_device, shard
from tests.support.models import our_calls, sgd

STEPS = 40


def count(name):
    layout, layers = name.split("-")
    model = Net(int(layers)).cuda()
    model = shard(model) if layout == "fsdp2" else model
    optimizer, batch = sgd(model), ids()

    def step():
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def per_step():
        for _ in range(20):
            step()
        before = [calls(kind) for kind in CALLS]
        for _ in range(STEPS):
            step()
        return [(calls(kind) - count) / STEPS for kind, count in zip(CALLS, before, strict=True)]

    bare = per_step()
    with otel_train.instrument(model, run_id=name, parallel={"dp": torch.distributed.group.WORLD}):
        added = {kind: ours - own for kind, ours, own in zip(CALLS, per_step(), bare, strict=True)}
        # Ours are counted on this thread only, and not on autograd's.
        return {"calls": added, "ours": min(our_calls(step) for _ in range(5))}


if __name__ == "__main__":
    own_device()
    harness.main(defaultdict(lambda: count), backend="nccl")
