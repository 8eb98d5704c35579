"""DP2 x PP2 with the console on. Each case gives what the rank wrote to stderr."""

import contextlib
import io
import os
from collections import defaultdict

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleZBVZeroBubble

import otel_train
from otel_train.demo.model import ByteTransformer, next_byte_loss
from tests.jobs import harness
from tests.jobs.layouts import batch, mesh_of


def train(name):
    mesh, place = mesh_of(pp=2, dp=2), dist.get_rank() // 2
    indices = [place, 3 - place] if name == "zbv" else [place]
    count = 2 * len(indices)
    models = [ByteTransformer(index, count) for index in indices]
    stages = [
        PipelineStage(model, index, count, torch.device("cpu"), group=mesh["pp"].get_group())
        for model, index in zip(models, indices, strict=True)
    ]
    if name == "zbv":
        schedule = ScheduleZBVZeroBubble(stages, 4, loss_fn=next_byte_loss)
    else:
        schedule = ScheduleGPipe(stages[0], 4, loss_fn=next_byte_loss)
    optimizer = torch.optim.SGD([p for model in models for p in model.parameters()], lr=0.01)
    os.environ["LOG_RANK"] = "0,2" if name == "gpipe" else "0"
    options = {"console": True, "log_every": 2, "log_all_ranks": name.endswith("all")}
    with (
        contextlib.redirect_stderr(io.StringIO()) as err,
        otel_train.instrument(models, run_id=name, parallel=mesh, **options),
    ):
        for step in range(2):
            inputs, targets = (tensor.contiguous() for tensor in batch(0, step, rows=4))
            is_last = count - 1 in indices
            schedule.step(*[inputs] * (0 in indices), target=targets if is_last else None)
            optimizer.step()
    return err.getvalue()


if __name__ == "__main__":
    harness.main(defaultdict(lambda: train))
