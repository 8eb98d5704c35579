"""What the CUDA tests do to the device, on a real card or on the stand-in."""

import contextlib
import ctypes
import functools
import os
import threading

import torch
import torch.distributed as dist
from torch import nn

from tests.support.models import clean, sgd

ON_STANDIN = "CUDA_STANDIN" in os.environ
LAUNCH_QUEUE = 1024  # the stand-in's
# Of the queries, those of timing events: NCCL's watchdog makes others, at its own pace.
CALLS = (
    "kernel",
    "copy",
    "event_record",
    "timed_event_query",
    "event_elapsed",
    "is_capturing",
    "sync",
)

PRELUDE = """
import gc, os, sys, threading, time, torch, otel_train
from tests.support.cuda import *
"""


@functools.cache
def standin():
    library = ctypes.CDLL("libcuda.so.1")
    if ON_STANDIN:
        library.standin_count.restype = ctypes.c_long
    return library


def calls(name):
    """How often the stand-in has been called in one of the ways in CALLS."""
    return standin().standin_count(name.encode())


def own_device():
    """Select this rank's card, as a script under torchrun does. Ranks may have to share one."""
    rank, cards = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if int(os.environ["WORLD_SIZE"]) > cards:
        # NCCL refuses two ranks on one card, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"host-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(device := torch.device("cuda", rank % cards))
    return device


def _stream():
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


@functools.cache
def _cycles_per_second():
    first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):  # the first brings the clock up to speed
        first.record()
        torch.cuda._sleep(10**8)
        last.record()
    last.synchronize()
    return 10**8 / (first.elapsed_time(last) / 1000)


def gpu_work(seconds):
    """Queue a kernel that takes the device's time and none of the host's."""
    if ON_STANDIN:
        standin().standin_run_for(_stream(), ctypes.c_double(seconds))
    else:
        torch.cuda._sleep(int(seconds * _cycles_per_second()))


@functools.cache
def _gate():
    return torch.zeros(1, dtype=torch.int32).pin_memory()


def hold_device():
    """Queue work that lasts until `release_device`."""
    address, value = ctypes.c_uint64(_gate().data_ptr()), _gate().item() + 1
    assert not standin().cuStreamWaitValue32_v2(_stream(), address, value, 0)


def launch_with_gil(tensor):
    """Launch work as most extensions do, without letting go of the GIL."""
    address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
    ctypes.PyDLL(None).cudaMemsetAsync(address, 0, size, _stream())


def release_device():
    ctypes.c_int32.from_address(_gate().data_ptr()).value += 1


@contextlib.contextmanager
def device_held():
    hold_device()
    # A sync inside the block would otherwise hang the test, and not fail it.
    (rescue := threading.Timer(120 if ON_STANDIN else 10, release_device)).start()
    try:
        yield
    finally:
        was_rescued = rescue.finished.is_set()
        rescue.cancel()
        release_device()
        torch.cuda.synchronize()
    assert not was_rescued, "something waited for the device"


def plant(tensor, value):
    """Give a tensor a value, in stream order. The stand-in's kernels compute none."""
    source = torch.full(tensor.shape, value, dtype=tensor.dtype).pin_memory()
    tensor.data.copy_(source, non_blocking=True)
    return tensor


class Net(nn.Module):
    """`after_layer` is called after each of its layers."""

    def __init__(self, layers=3, first=True, last=True, after_layer=lambda: None):
        super().__init__()
        self.embed = nn.Embedding(256, 64) if first else nn.Identity()
        self.blocks = nn.ModuleList(nn.Linear(64, 64) for _ in range(layers))
        self.head = nn.Linear(64, 256) if last else nn.Identity()
        self.after_layer = after_layer

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = block(x)
            self.after_layer()
        return self.head(x) * 1


TOKENS = 6 * 32
NET_FLOPS = TOKENS * 6 * (3 * 64 * 64 + 64 * 256)


def mfu_of(now):
    """What a snapshot's totals come to on the stand-in's H100, by NVIDIA's datasheet."""
    dtype = now["info"]["dtype"]
    teraflops = {"bfloat16": 989, "float16": 989, "tf32": 494.5, "float32": 67}[dtype]
    return now["flops"] / now["steps"] / now["step_seconds"] / (teraflops * 1e12)


def ids(rows=6, length=32):
    return torch.zeros(rows, length, dtype=torch.long, device="cuda")


def train(model, steps=1, batch=None, call=None, loss=None):
    """A plain loop that never waits for the device. `loss` is planted in each step."""
    optimizer, batch = sgd(model), ids() if batch is None else batch
    for _ in range(steps):
        total = (model if call is None else call)(batch).sum()
        (total if loss is None else plant(total, loss)).backward()
        optimizer.step()
        optimizer.zero_grad()


def settled(run):
    torch.cuda.synchronize()
    return clean(run)


def shard(model, **options):
    from torch.distributed.fsdp import fully_shard

    for module in (*model.blocks, model):
        fully_shard(module, **options)
    return model


@contextlib.contextmanager
def one_rank_group():
    # The new backend would otherwise take the rank's number for that of its device.
    device = torch.device("cuda", torch.cuda.current_device())
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=device)
    try:
        yield
    finally:
        dist.destroy_process_group()
