"""Four ranks on NCCL, of which one is slow or stuck. A case is named kind-layout-place."""

import sys
import threading
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import otel_train
from tests.jobs import harness
from tests.support.cuda import Net, gpu_work, hold_device, ids, own_device, release_device, shard
from tests.support.models import sgd

CULPRIT = 2
# Long beside the host's own work, even where four ranks share two busy cores.
LAYER_SECONDS = 0.05
DELAY_SECONDS = 0.3
# A healthy case has one try. Its device has so much work that a busy host never leaves it idle.
HEALTHY_LAYER_SECONDS = 0.25


def mesh_of(**sizes):
    return init_device_mesh("cuda", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def split(model, mesh):
    plan = {"blocks.0": ColwiseParallel(), "blocks.1": RowwiseParallel()}
    return parallelize_module(model, mesh, plan)


def pipeline(after_layer, mesh):
    index, stages = mesh["pp"].get_local_rank(), mesh["pp"].size()
    model = Net(1, index == 0, index == stages - 1, after_layer).cuda()
    hidden = torch.zeros(3, 32, 64, device="cuda", requires_grad=True)
    logits = torch.zeros(3, 32, 256, device="cuda", requires_grad=True)
    shapes = {"input_args": hidden if index else ids(3), "output_args": hidden}
    if index == stages - 1:
        shapes["output_args"] = logits
    if mesh["dp"].size() > 1:
        shard(model, mesh=mesh["dp"])
    group = mesh["pp"].get_group()
    stage = PipelineStage(model, index, stages, torch.device("cuda"), group=group, **shapes)
    # The stages vote for static shapes with a kernel, which computes nothing on the stand-in.
    stage._warmup_backward_result = lambda **_: torch.ones(1)
    schedule = ScheduleGPipe(stage, stages, loss_fn=lambda output, _: output.sum())
    batch = ids(3 * stages)
    arguments = [batch] if stage.is_first else []
    return model, lambda: schedule.step(*arguments, target=batch if stage.is_last else None)


def build(layout, after_layer, layers=2):
    """Gives the model, and what runs its forward and backward."""
    if layout.startswith("pp"):
        return pipeline(after_layer, mesh_of(pp=4, dp=1) if layout == "pp" else mesh_of(pp=2, dp=2))
    model, batch = Net(layers, after_layer=after_layer).cuda(), ids()
    if layout == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp1":
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=ModuleWrapPolicy([torch.nn.Linear])
        )
    elif layout == "fsdp2":
        shard(model)
    elif layout == "offload":
        shard(model, offload_policy=CPUOffloadPolicy())
    elif layout == "hsdp":
        shard(model, mesh=mesh_of(replicate=2, shard=2))
    elif layout == "dp_tp":
        mesh = mesh_of(dp=2, tp=2)
        shard(split(model, mesh["tp"]), mesh=mesh["dp"])
    elif layout.endswith("tp"):
        split(model, mesh_of(tp=4))
        if layout == "compiled_tp":
            torch._dynamo.reset()
            model.blocks[1].compile(backend="aot_eager")

    def on_side_stream(side):
        """As torchtitan warms up for a CUDA graph, after a sum of the ranks' tokens."""
        dist.all_reduce(tokens := torch.ones((), device="cuda"))
        tokens.item()
        with torch.cuda.stream(side):
            model(batch).sum().backward()
        torch.cuda.current_stream().wait_stream(side)

    if layout == "side":
        return model, partial(on_side_stream, torch.cuda.Stream())

    def forward_and_backward():
        model(batch).sum().backward()
        if layout == "backend":  # as a library does that has no use for the process group
            options = dist.AllreduceOptions()
            options.asyncOp = False
            dist.group.WORLD._get_backend(batch.device).allreduce([batch], options)
        if layout == "gather":
            dist.gather(batch, [ids() for _ in range(4)] if dist.get_rank() == 0 else None)
            dist.scatter(batch, [ids() for _ in range(4)] if dist.get_rank() == 0 else None)

    return model, forward_and_backward


def train(name):
    kind, layout, place = name.split("-")
    step, flag = 0, Path(sys.argv[1], name)
    due = [place] if dist.get_rank() == CULPRIT else []
    steps, layer_seconds = (9, LAYER_SECONDS) if kind == "slow" else (5, 0.002)
    # A late hang comes in a light step, of a model with so many waits that they are estimated.
    layers, stuck_at = (10, 14) if kind == "late" else (2, 3)
    if kind == "late":
        steps, layer_seconds = stuck_at + 2, 0.008
    if place == "nowhere":
        steps, layer_seconds = 17, HEALTHY_LAYER_SECONDS

    def until_the_test_has_looked():
        flag.touch()
        while flag.exists():
            time.sleep(0.05)

    @torch.compiler.disable
    def after_layer():
        gpu_work(layer_seconds)
        if kind == "slow" and "gpu" in due:
            gpu_work(DELAY_SECONDS / 2)
        elif kind != "slow" and "gpu" in due and step == stuck_at:
            due.clear()
            hold_device()
            threading.Thread(target=lambda: (until_the_test_has_looked(), release_device())).start()

    model, forward_and_backward = build(layout, after_layer, layers)
    is_by_hand = layout in ("gather", "backend", "side")
    given = {"parallel": {"dp": dist.group.WORLD}} if is_by_hand else {}
    run, optimizer = otel_train.instrument(model, run_id=name, **given), sgd(model, foreach=False)
    loss = torch.zeros((), device="cuda")
    for step in range(steps):
        if kind == "slow" and "host" in due:
            time.sleep(DELAY_SECONDS)
        elif "host" in due and step == stuck_at:
            until_the_test_has_looked()
        forward_and_backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # where the hosts of all ranks stop in a hang
    running = vars(run.snapshot())
    run.close()
    # A busy machine cannot serve all the cases that have ended within a scrape of one second.
    run._monitor._node.file.delete()
    return running


def replay(name):
    """A whole step in a graph, with its collective. The culprit is slow before it, or in it."""
    model, batch, graph = Net().cuda(), ids(), torch.cuda.CUDAGraph()
    optimizer, place = sgd(model), name.partition("-")[2] if dist.get_rank() == CULPRIT else None
    with otel_train.instrument(model, run_id=name, parallel={"dp": dist.group.WORLD}) as run:
        for capturing in (torch.cuda.stream(torch.cuda.Stream()), torch.cuda.graph(graph)):
            with capturing:
                model(batch).sum().backward()
                gpu_work(4 * LAYER_SECONDS + (DELAY_SECONDS if place == "gpu" else 0))
                dist.all_reduce(model.head.weight.grad)
                optimizer.step()
        for _ in range(8):
            time.sleep(DELAY_SECONDS if place == "host" else 0)
            graph.replay()
            torch.cuda.synchronize()
        running = vars(run.snapshot())
    return running | {"info": run._faults.unknowns}


if __name__ == "__main__":
    # With a device, torch makes the other groups by splitting the first.
    options = {"backend": "nccl", "device_id": own_device()}
    harness.main(
        defaultdict(lambda: train, {"replay-host": replay, "replay-gpu": replay}), **options
    )
