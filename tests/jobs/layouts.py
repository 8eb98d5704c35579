"""Trains the demo's transformer for 10 steps of 2 x 32 tokens under each parallel layout."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import otel_train
from otel_train.demo.model import Block, ByteTransformer, next_byte_loss
from tests.jobs import harness

STEPS = 10
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def shard(model, mesh):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def split(model, mesh):
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    for block in model.blocks:
        parallelize_module(
            block, mesh, {**plan, "out": RowwiseParallel(), "down": RowwiseParallel()}
        )
    return model


def batch(dp_rank, step, rows=2):
    generator = torch.Generator().manual_seed(100 * dp_rank + step)
    text = torch.randint(256, (rows, 33), generator=generator)
    return text[:, :-1], text[:, 1:]


def collectives():
    return sum(g._get_sequence_number_for_group() for g in dist.distributed_c10d._world.pg_map)


def loop(model, run, dp_rank, clip=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    norm = None
    for step in range(STEPS):
        inputs, targets = batch(dp_rank, step)
        loss = next_byte_loss(model(inputs), targets)
        loss.backward()
        norm = clip and clip()
        optimizer.step()
        optimizer.zero_grad()
    return finish(run, loss=loss.item(), norm=norm)


def finish(run, **own):
    if run is None:
        return own
    run.close()
    return {**own, "snapshot": vars(run.snapshot())}


@case
def ddp(name):
    model = DistributedDataParallel(ByteTransformer())
    return loop(model, otel_train.instrument(model, run_id=name), dist.get_rank())


@case
def ddp_wrapped_afterwards(name):
    model = ByteTransformer()
    run = otel_train.instrument(model, run_id=name)
    return loop(DistributedDataParallel(model), run, dist.get_rank())


def fsdp1(name, **options):
    model = ByteTransformer()
    run = otel_train.instrument(model, run_id=name)
    policy, cpu = ModuleWrapPolicy([Block]), torch.device("cpu")
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, **options)
    return loop(model, run, dist.get_rank(), lambda: model.clip_grad_norm_(0.1).item())


CASES["fsdp1"] = fsdp1
CASES["fsdp1_original_parameters"] = functools.partial(fsdp1, use_orig_params=True)


@case
def fsdp2_on_an_axis_named_model(name):
    model = shard(ByteTransformer(), mesh_of(model=4))

    def clip():
        return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor().item()

    return loop(model, otel_train.instrument(model, run_id=name), dist.get_rank(), clip)


@case
def hsdp(name):
    model = ByteTransformer()
    run = otel_train.instrument(model, run_id=name)
    return loop(shard(model, mesh_of(dp_replicate=2, dp_shard=2)), run, dist.get_rank())


@case
def dp2_tp2(name):
    mesh = mesh_of(data=2, tensor=2)
    model = shard(split(ByteTransformer(), mesh["tensor"]), mesh["data"])
    return loop(model, otel_train.instrument(model, run_id=name), dist.get_rank() // 2)


@case
def tp2_dp2_given_as_a_mesh(name):
    mesh = mesh_of(tp=2, dp=2)
    model = split(ByteTransformer(), mesh["tp"])
    return loop(
        model, otel_train.instrument(model, run_id=name, parallel=mesh), dist.get_rank() % 2
    )


@case
def dp2_tp2_given_as_groups_and_pairs(name):
    model, rank = ByteTransformer(), dist.get_rank()
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    parallel = {"dp": (rank // 2, 2), "tp": groups[rank // 2]}
    return loop(model, otel_train.instrument(model, run_id=name, parallel=parallel), rank // 2)


@case
def nothing_to_go_by(name):
    model = ByteTransformer()
    return loop(model, otel_train.instrument(model, run_id=name), dist.get_rank())


@case
def an_axis_of_unknown_role(name):
    mesh = mesh_of(dp=2, mystery=2)
    model = shard(ByteTransformer(), mesh["dp"])
    return loop(model, otel_train.instrument(model, run_id=name), dist.get_rank() // 2)


if __name__ == "__main__":
    harness.main(CASES)
