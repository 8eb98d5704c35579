"""Counts the CUDA calls in a mean step. A case is layout-layers-limit.

The limit is `device` if the step's products set its pace, as in most training, or else `host`.
With `-profiled` after that, it also counts the calls of our functions, which is slow.
"""

import contextlib
import ctypes
import sys
from collections import defaultdict

import torch

import otel_train
from otel_train.probe.step_clock import DETAILED_EVERY
from tests.jobs import harness
from tests.support.cuda import CALLS, TOKENS, Net, calls, ids, own_device, shard, standin
from tests.support.models import sgd

# For a benchmark: past the early checks of the FLOPs, and then over one detailed step and the
# light ones around it. A test needs fewer.
WARM_UP, STEPS = 33, DETAILED_EVERY
TEST_WARM_UP, TEST_STEPS = 12, 16
LAYER_FLOPS = 2 * TOKENS * 64 * 64
LAYER_SECONDS = {"device": 0.005, "host": 1e-8}


@contextlib.contextmanager
def counting_our_calls():
    """Counts the calls of our functions, on the training thread and on autograd's."""
    counts = {"training": 0, "autograd": 0}

    def counter(thread):
        def note(frame, event, _):
            if event == "call" and frame.f_globals.get("__name__", "").startswith("otel_train"):
                counts[thread] += 1

        return note

    harness.on_autograds_thread(lambda: sys.setprofile(counter("autograd")))
    sys.setprofile(counter("training"))
    yield counts
    sys.setprofile(None)
    harness.on_autograds_thread(lambda: sys.setprofile(None))


def counts_now():
    """The polls of the stream go by the clock and not by the step. Each makes two calls."""
    polls, counts = calls("stream_query"), {kind: calls(kind) for kind in CALLS}
    return counts | {"is_capturing": counts["is_capturing"] - polls, "polls": polls}


def count(name):
    layout, layers, limit, *profiled = name.split("-")
    standin().standin_set_flops_per_second(ctypes.c_double(LAYER_FLOPS / LAYER_SECONDS[limit]))
    model = Net(int(layers)).cuda()
    model = shard(model) if layout == "fsdp2" else model
    optimizer, batch = sgd(model), ids()

    def train(steps):
        for _ in range(steps):
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    def per_step(steps):
        before = counts_now()
        train(steps)
        return {kind: (count - before[kind]) / steps for kind, count in counts_now().items()}

    train(3)
    bare = per_step(4)  # a bare loop makes the same calls in each step
    warm_up, steps = (WARM_UP, STEPS) if profiled else (TEST_WARM_UP, TEST_STEPS)
    given = {"run_id": name, "parallel": {"dp": torch.distributed.group.WORLD}}
    with otel_train.instrument(model, **given):
        train(warm_up)
        total = per_step(steps)
    added = {kind: total[kind] - bare[kind] for kind in CALLS}
    if not profiled:
        return {"calls": added}
    with counting_our_calls() as counts, otel_train.instrument(model, **given):
        train(warm_up)
        before = dict(counts)
        train(steps)
        ours = {thread: (count - before[thread]) / steps for thread, count in dict(counts).items()}
    return {"calls": added, "polls": total["polls"], "ours": ours}


if __name__ == "__main__":
    own_device()
    harness.main(defaultdict(lambda: count), backend="nccl")
