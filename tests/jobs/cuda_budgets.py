"""Two ranks on NCCL, with parts of the budget planted. A case is named layout-part+part."""

import ctypes
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import otel_train
from tests.jobs import harness
from tests.jobs.cuda_troubles import mesh_of
from tests.support.cuda import TOKENS, gpu_work, ids, own_device, shard, standin
from tests.support.incidents import why

STEPS, LAYERS = 10, 2
# Seconds in each step, which are long beside the host's own work on a busy machine.
MODEL, IDEAL, LOOP, PLANTED = 0.3, 0.1, 0.03, 0.15
# Bytes a second, at which a layout's own collectives take about as long as a planted part.
SLOW_LINK = {"ddp": 1.1e6, "fsdp2": 1e6, "tp": 0.65e6}


class Block(nn.Linear):
    seconds = 0.0

    def forward(self, x):
        gpu_work(self.seconds)
        return super().forward(x)


class Planted(nn.Module):
    """Half of its time is in its blocks, which is as much as a planted part."""

    def __init__(self, parts, calls=1, first=True, last=True):
        super().__init__()
        self.embed = nn.Embedding(256, 64) if first else nn.Identity()
        self.blocks = nn.ModuleList(Block(64, 64) for _ in range(LAYERS))
        self.head = nn.Linear(64, 256) if last else nn.Identity()
        self.parts, self.seconds, self.extra = parts, PLANTED / LAYERS / calls, 0.0
        for block in self.blocks:
            block.seconds = self.seconds

    def route(self, x):
        x.sum().item()
        time.sleep(self.seconds)

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            if "starved" in self.parts:
                self.route(x)
            gpu_work(self.seconds * (1 + self.extra))
            recomputes = "recomputation" in self.parts
            x = checkpoint(block, x, use_reentrant=False) if recomputes else block(x)
        return self.head(x) * 1


def pipeline(parts):
    rank, group = dist.get_rank(), mesh_of(pp=2).get_group()
    net = Planted(parts, 2, first=rank == 0, last=rank == 1).cuda()
    hidden, logits = (torch.zeros(3, 32, n, device="cuda", requires_grad=True) for n in (64, 256))
    shapes = {"input_args": hidden if rank else ids(3), "output_args": logits if rank else hidden}
    stage = PipelineStage(net, rank, 2, torch.device("cuda"), group=group, **shapes)
    # The stages vote for static shapes with a kernel, which computes nothing on the stand-in.
    stage._warmup_backward_result = lambda **_: torch.ones(1)
    schedule = ScheduleGPipe(stage, 2, loss_fn=lambda output, _: output.sum())
    return net, net, lambda batch: schedule.step(target=batch) if rank else schedule.step(batch)


def build(layout, parts):
    """Gives the model, its wrapper, and what runs its forward and backward."""
    if layout == "pp":
        return pipeline(parts)
    model = net = Planted(parts).cuda()
    if layout == "ddp":
        model = nn.parallel.DistributedDataParallel(net)
    elif layout == "fsdp2":
        shard(net)
    else:
        plan = {"blocks.0": ColwiseParallel(), "blocks.1": RowwiseParallel()}
        parallelize_module(net, mesh_of(tp=2), plan)
    return net, model, lambda batch: model(batch).sum().backward()


def batches(parts):
    for _ in range(STEPS + 1):
        if "data" in parts:
            torch.cuda.current_stream().synchronize()
            time.sleep(PLANTED)
        yield ids()


def train(name):
    layout, parts = name.split("-")[0], name.split("-")[1].split("+")
    rank, logs = dist.get_rank(), Path(sys.argv[1], name)
    net, model, forward_and_backward = build(layout, parts)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
    if "optimizer" in parts:
        optimizer.register_step_pre_hook(lambda *_: gpu_work(PLANTED))
    link = SLOW_LINK[layout] if "wait" in parts and layout != "pp" else 1e12
    standin().standin_set_link(ctypes.c_double(link))
    tokens = TOKENS if layout in ("ddp", "fsdp2") else TOKENS / 2  # a rank's share
    given = {"flops_per_token": 1e9, "peak_flops": 1e9 * tokens / IDEAL}
    ends = []
    with otel_train.instrument(model, run_id=name, log_dir=logs, **given) as run:
        for number, batch in enumerate(run.track(batches(parts))):
            gpu_work(LOOP + PLANTED * ("other" in parts))
            # A pipeline's last stage is always the late one. Other ranks take turns.
            is_late = rank == (1 if layout == "pp" else number % 2)
            net.extra = 2.0 * ("imbalance" in parts and is_late)
            forward_and_backward(batch)
            optimizer.step()
            ends.append(torch.cuda.Event(enable_timing=True))
            ends[-1].record()
            optimizer.zero_grad()
        torch.cuda.synchronize()
    standin().standin_set_link(ctypes.c_double(1e12))
    dist.barrier()
    step_seconds = ends[0].elapsed_time(ends[-1]) / 1000 / STEPS
    return {"step_seconds": step_seconds, "account": why(logs)[name] if rank == 0 else None}


if __name__ == "__main__":
    own_device()
    harness.main(defaultdict(lambda: train), backend="nccl")
