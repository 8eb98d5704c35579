"""Trains under each layout with layer statistics on, and then trains an unsharded twin.

Each case writes run logs, and gives the twin's norms for them to be checked against.
"""

import functools
import sys

import torch
import torch.distributed as dist
from torch.distributed import pipelining
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import otel_train
from otel_train.demo.model import Block, ByteTransformer, next_byte_loss
from tests.jobs import harness
from tests.jobs.layouts import batch, collectives, mesh_of, shard, split
from tests.support.layers import norms_by_prefix

STEPS, EVERY, CLIP = 4, 2, 0.05
LAYERS = ("tokens", "positions", *(f"blocks.{n}" for n in range(4)), "head")


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)


def instrument(model, name, **options):
    return otel_train.instrument(
        model, run_id=name, log_dir=sys.argv[1], layer_stats_every=EVERY, **options
    )


def fresh_model():
    torch.manual_seed(0)
    return ByteTransformer()


@functools.cache
def twin(replicas, clips):
    model, found = fresh_model(), {}
    optimizer = optimizer_of(model)
    for step in range(1, STEPS + 1):
        batches = [batch(replica, step) for replica in range(replicas)]
        inputs, targets = map(torch.cat, zip(*batches, strict=True))
        next_byte_loss(model(inputs), targets).backward()
        if step % EVERY == 0:
            found[step] = norms_by_prefix(model, LAYERS)
        if clips:
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return found


def loop(model, dp_rank, clip=None, before_step=lambda step: None):
    optimizer, before = optimizer_of(model), collectives()
    for step in range(1, STEPS + 1):
        before_step(step)
        inputs, targets = batch(dp_rank, step)
        (loss := next_byte_loss(model(inputs), targets)).backward()
        if clip:
            clip()
        optimizer.step()
        optimizer.zero_grad()
    return loss.item(), collectives() - before


def layout(name, wrap, replicas, clips=False):
    """Some also train without us, for the last loss and the count of collectives."""
    outcomes = []
    for is_instrumented in (False, True) if name in ("ddp", "fsdp1", "fsdp2_tp2") else (True,):
        model = wrap(fresh_model())
        run = is_instrumented and instrument(model, name)
        clip = getattr(model, "clip_grad_norm_", None) or functools.partial(
            torch.nn.utils.clip_grad_norm_, list(model.parameters())
        )
        dp_rank = dist.get_rank() * replicas // dist.get_world_size()
        outcomes.append(loop(model, dp_rank, clips and functools.partial(clip, CLIP)))
    return finish(run, twin(replicas, clips), outcomes=outcomes)


def finish(run, expected, **more):
    run.close()
    return {"twin": expected if dist.get_rank() == 0 else None, **more, **vars(run.snapshot())}


def fsdp1(model, **options):
    policy, cpu = ModuleWrapPolicy([Block]), torch.device("cpu")
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, **options)


def hybrid(model):
    mesh = mesh_of(outer=2, inner=2)
    return fsdp1(model, device_mesh=mesh, sharding_strategy=ShardingStrategy.HYBRID_SHARD)


def fsdp2_tp2(model):
    mesh = mesh_of(dp=2, tp=2)
    return shard(split(model, mesh["tp"]), mesh["dp"])


def pipeline(name):
    """Two replicas of two stages. Both stages call their blocks 0 and 1."""
    mesh, whole = mesh_of(dp=2, pp=2), fresh_model()
    index = mesh["pp"].get_local_rank()
    module = ByteTransformer(index, 2)
    module.blocks = torch.nn.ModuleList(whole.blocks[2 * index : 2 * index + 2])
    for part in ("head",) if index else ("tokens", "positions"):
        setattr(module, part, getattr(whole, part))
    run, optimizer = instrument(shard(module, mesh["dp"]), name), optimizer_of(module)
    stage = pipelining.PipelineStage(
        module, index, 2, torch.device("cpu"), group=mesh["pp"].get_group()
    )
    schedule = pipelining.Schedule1F1B(stage, 2, loss_fn=next_byte_loss)
    for step in range(1, STEPS + 1):
        inputs, targets = batch(mesh["dp"].get_local_rank(), step)
        schedule.step(target=targets) if index else schedule.step(inputs.contiguous())
        optimizer.step()
        optimizer.zero_grad()
    return finish(run, twin(2, False))


def flipped_bit(name):
    """On one of three replicas. The fourth rank trains nothing."""
    group = dist.new_group([0, 1, 2])
    if (rank := dist.get_rank()) == 3:
        return None
    model = DistributedDataParallel(fresh_model(), process_group=group)
    run = instrument(model, name, parallel={"dp": (rank, 4)})

    def flip(step):
        if (step, rank) == (3, 1):
            model.module.blocks[2].up.weight.data.view(torch.int32)[5, 7] ^= 1

    loop(model, rank, before_step=flip)
    return finish(run, None)


def split_by_hand(name):
    run = instrument(model := fresh_model(), name, parallel={"tp": (dist.get_rank(), 4)})
    loop(model, 0)
    return finish(run, None)


WRAPS = {
    "ddp": (DistributedDataParallel, 4, True),
    "fsdp1": (fsdp1, 4, True),
    "fsdp1_original_parameters": (functools.partial(fsdp1, use_orig_params=True), 4, True),
    "fsdp1_hybrid": (hybrid, 4, False),
    "fsdp2": (lambda model: shard(model, mesh_of(dp=4)), 4, True),
    "hsdp": (lambda model: shard(model, mesh_of(dp_replicate=2, dp_shard=2)), 4, False),
    "tp": (lambda model: split(model, mesh_of(tp=4)), 1, False),
    "fsdp2_tp2": (fsdp2_tp2, 2, False),
}
CASES = {
    **{
        name: functools.partial(layout, wrap=wrap, replicas=replicas, clips=clips)
        for name, (wrap, replicas, clips) in WRAPS.items()
    },
    **{case.__name__: case for case in (pipeline, flipped_bit, split_by_hand)},
}

if __name__ == "__main__":
    harness.let_threads_finish_their_turn()
    harness.main(CASES)
