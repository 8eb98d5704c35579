"""Spreads the demo's model over a mesh of DP x PP x TP ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

from otel_train.demo.model import ByteTransformer

MICRO_BATCHES = 2

Loss = Callable[[Tensor, Tensor], Tensor]


def split_tensors(model: ByteTransformer, mesh: DeviceMesh) -> None:
    from torch.distributed.tensor import parallel

    plan: dict[str, Any] = {n: parallel.ColwiseParallel() for n in ("query", "key", "value", "up")}
    plan |= {name: parallel.RowwiseParallel() for name in ("out", "down")}
    for block in model.blocks:
        parallel.parallelize_module(block, mesh, plan)


def shard(model: ByteTransformer, mesh: DeviceMesh) -> None:
    from torch.distributed.fsdp import fully_shard

    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)


def distribute(model: ByteTransformer, mesh: DeviceMesh) -> nn.Module:
    if mesh["dp"].size() == mesh.size():
        return DistributedDataParallel(model)
    if mesh["tp"].size() > 1:
        split_tensors(model, mesh["tp"])
    if mesh["dp"].size() > 1:
        shard(model, mesh["dp"])
    return model


def forward_and_backward(model: nn.Module, mesh: DeviceMesh, loss: Loss) -> Callable[..., object]:
    """A function of a batch's inputs and targets."""
    index, stages = mesh["pp"].get_local_rank(), mesh["pp"].size()
    if stages == 1:
        return lambda inputs, targets: loss(model(inputs), targets).backward()

    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    stage = PipelineStage(model, index, stages, torch.device("cpu"), group=mesh["pp"].get_group())
    schedule = ScheduleGPipe(stage, MICRO_BATCHES, loss_fn=loss)
    return lambda inputs, targets: schedule.step(
        *([inputs] if stage.is_first else []), target=targets if stage.is_last else None
    )
