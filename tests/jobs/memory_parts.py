"""The parts of the memory under each wrapper, with each rank on a device of the stand-in."""

import functools
import gc

import torch
from torch.distributed import fsdp
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import otel_train
from tests.jobs import harness
from tests.support.cuda import own_device, settled, shard
from tests.support.memory import Stack, steps


def fsdp1(model, **options):
    policy = ModuleWrapPolicy([torch.nn.Sequential])
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=own_device(), **options
    )


WRAPS = {
    "ddp": DistributedDataParallel,
    "ddp_bucket_views": functools.partial(DistributedDataParallel, gradient_as_bucket_view=True),
    "fsdp1": fsdp1,
    "fsdp1_original_parameters": functools.partial(fsdp1, use_orig_params=True),
    "fsdp2": shard,
    "fsdp2_kept_whole": functools.partial(shard, reshard_after_forward=False),
    "fsdp2_offloaded": lambda model: shard(model, offload_policy=fsdp.CPUOffloadPolicy()),
}


def let_go_of_old_buckets():
    """A finished collective holds its tensors until NCCL's watchdog next looks at it."""
    torch.cuda.synchronize()
    world = torch.distributed.group.WORLD
    if world._get_backend(torch.device("cuda")).name() == "nccl":
        world._wait_for_pending_works()  # which the new backend, nccl2, lacks
    gc.collect()


def case(name):
    let_go_of_old_buckets()  # and of the last case's model
    run = otel_train.instrument(model := Stack(), run_id=name, layer_stats_every=2)
    model = WRAPS[name](model)
    steps(model, torch.optim.AdamW(model.parameters()), after=let_go_of_old_buckets)
    now = settled(run)
    run.close()
    return vars(now)


if __name__ == "__main__":
    own_device()
    harness.main(dict.fromkeys(WRAPS, case), backend="nccl")
