"""Counts the CUDA calls in a step. A case is layout-layers.

With `-profiled` after that, it also counts the calls of our functions, which is slow.
"""

import sys
from collections import defaultdict

import torch

import otel_train
from tests.jobs import harness
from tests.support.cuda import CALLS, Net, calls, ids, own_device, shard
from tests.support.models import sgd

STEPS = 40
COUNTED_STEPS = 8


def our_calls_by_thread(step):
    """How many functions of ours a mean step calls, on the training thread and on autograd's."""
    counts = {"training": 0, "autograd": 0}

    def counter(thread):
        def note(frame, event, _):
            if event == "call" and frame.f_globals.get("__name__", "").startswith("otel_train"):
                counts[thread] += 1

        return note

    harness.on_autograds_thread(lambda: sys.setprofile(counter("autograd")))
    sys.setprofile(counter("training"))
    for _ in range(COUNTED_STEPS):
        step()
    sys.setprofile(None)
    found = {thread: count / COUNTED_STEPS for thread, count in counts.items()}
    harness.on_autograds_thread(lambda: sys.setprofile(None))
    return found


def count(name):
    layout, layers, *profiled = name.split("-")
    model = Net(int(layers)).cuda()
    model = shard(model) if layout == "fsdp2" else model
    optimizer, batch = sgd(model), ids()

    def step():
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def per_step(warm_up, steps):
        for _ in range(warm_up):
            step()
        before = [calls(kind) for kind in CALLS]
        for _ in range(steps):
            step()
        return [(calls(kind) - count) / steps for kind, count in zip(CALLS, before, strict=True)]

    bare = per_step(3, 4)  # a bare loop makes the same calls in each step
    with otel_train.instrument(model, run_id=name, parallel={"dp": torch.distributed.group.WORLD}):
        total = per_step(20, STEPS)
        added = {kind: ours - own for kind, ours, own in zip(CALLS, total, bare, strict=True)}
        return {"calls": added, "ours": our_calls_by_thread(step) if profiled else None}


if __name__ == "__main__":
    own_device()
    harness.main(defaultdict(lambda: count), backend="nccl")
