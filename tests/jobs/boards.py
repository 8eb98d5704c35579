"""The demo's model as DP2 x PP2 with a made-up card, with something for every panel.

Arguments: a folder, the host's name and the step to start from. While the folder holds a file
named `hold` the job stays in a checkpoint, having written what it saw to `<rank>.json`.
"""

import json
import socket
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

import otel_train
from otel_train.demo import parallel
from otel_train.demo.model import ByteTransformer, next_byte_loss
from tests.jobs.layouts import batch, mesh_of
from tests.support.made_up_card import GIB, MadeUpCard


class Masked(ByteTransformer):
    def forward(self, inputs, attention_mask=None):
        return super().forward(inputs)


folder, host, first_step = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo")
socket.gethostname = lambda: host
rank, mesh = dist.get_rank(), mesh_of(pp=2, dp=2)
model = Masked(rank // 2, 2)
parallel.shard(model, mesh["dp"])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
scaler, losses, ends = torch.amp.GradScaler("cpu", init_scale=8.0), [], []


def scaled_loss(logits, targets):
    loss = next_byte_loss(logits, targets)
    losses.append(loss.item())
    return scaler.scale(loss)


stage = PipelineStage(model, rank // 2, 2, torch.device("cpu"), group=mesh["pp"].get_group())
schedule = ScheduleGPipe(stage, 2, loss_fn=scaled_loss)
mask = (torch.arange(32) < 24).long().repeat(2, 1)
run = otel_train.instrument(
    model,
    run_id='a "b" c.d\\e',
    total_steps=50_000,
    start_step=first_step,
    peak_flops=1e12,
    layer_stats_every=5,
)
card = MadeUpCard(run, (10 + 10 * rank) * GIB, rank)
for step in range(1, 10**6):
    inputs, targets = (tensor.contiguous() for tensor in batch(rank % 2, step))
    time.sleep(0.3 if rank == 1 else 0.1)
    if stage.is_first:
        schedule.step(inputs, attention_mask=mask)
    else:
        schedule.step(target=targets)
    run.record(grad_norm=1.5)
    run.log({"reward": rank})
    optimizer.step()
    optimizer.zero_grad()
    ends.append(time.perf_counter())
    if step == 2:
        torch.save({}, folder / f"{rank}.pt")
    if rank == 2 and step % 10 == 3:
        card.run_out()
    holding = torch.tensor(int((folder / "hold").exists()))
    dist.broadcast(holding, 0)
    if holding:
        seen = {"step": first_step + step, "losses": losses[-2:], "ends": ends, "ooms": card.ooms}
        (folder / f"{rank}.json").write_text(json.dumps(seen))
        with run.phase("checkpoint"):
            time.sleep(10**6)
