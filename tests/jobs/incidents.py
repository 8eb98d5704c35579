"""Three ranks under torchrun, of which rank 1 goes wrong. Arguments: a folder, then the cases.

Each case is a run of its own in a fork of the rank, so that torch is imported once and the hangs
are waited out side by side. The rank itself stays for the last case, `killed`, which begins when
the folder has a file of that name. torchrun then ends everything else.
"""

import ctypes
import datetime
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch._dynamo  # which the first optimizer would import, in every fork
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import otel_train
from tests.support.cuda import LAUNCH_QUEUE, launch_with_gil, own_device

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
ON_GPU = "ON_GPU" in os.environ
DEVICE = "cuda" if ON_GPU else "cpu"
# These end by themselves. They go first, while the machine is quiet.
FINITE = ("collate", "nan", "spike")
BAD_STEP = 40
SECRET = "patient 4711 has no scan"


def end_with_parent():
    """torchrun sends nothing to the forks of a rank that is already dead."""
    ctypes.CDLL(None).prctl(1, int(signal.SIGTERM))


def read_shard():
    time.sleep(600)


def decode_image():
    end_with_parent()
    time.sleep(600)


def tokenize():
    ctypes.PyDLL(None).sleep(600)


def check_batch():
    raise ValueError(SECRET)


def share_seed(tensor):
    dist.broadcast(tensor, 1)
    tensor.sum().item()


def average_metrics(tensor, group=None):
    dist.all_reduce(tensor, group=group)
    tensor.sum().item()


def run_ahead(run, tensor):
    """Fill the queue behind a collective: rank 0 with the GIL held, and rank 2 with our marks."""
    dist.all_reduce(tensor)
    if RANK == 2:
        time.sleep(5)  # so that its GPU falls silent only after its stall has opened
    for _ in range(8 * LAUNCH_QUEUE):
        if RANK == 0:
            launch_with_gil(tensor)
        else:
            with run.phase("data"):
                pass


def log_loss(loss):
    loss.item()


class Rows:
    def __init__(self, case):
        self.case = case

    def __len__(self):
        return 60 if self.case in FINITE else 10_000

    def __getitem__(self, index):
        if (self.case, RANK, index) == ("worker", 1, 5):
            decode_image()
        return index

    def pad_batch(self, indices):
        if (self.case, RANK, indices[0] + 1) == ("collate", 1, BAD_STEP):
            time.sleep(4)
        return torch.randint(16, (4, 8))


def train(case):
    torch.set_num_threads(1)
    torch.manual_seed(RANK)
    options = {"device_id": own_device()} if ON_GPU else {}
    store, backend = f"file://{FOLDER}/{case}.store", "nccl" if ON_GPU else "gloo"
    timeout = datetime.timedelta(minutes=10)
    dist.init_process_group(backend, store, timeout, world_size=3, rank=RANK, **options)
    metrics_group = dist.new_group() if case == "skipped" else None
    layers = torch.nn.Sequential(torch.nn.Embedding(16, 8), torch.nn.Linear(8, 16))
    model = DistributedDataParallel(layers.to(DEVICE))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    run = otel_train.instrument(model, run_id=case, log_dir=FOLDER / "logs")
    rows, metric = Rows(case), torch.zeros(4, device=DEVICE)
    workers = int(case in ("worker", "collate") and RANK == 1)
    for step, batch in enumerate(
        DataLoader(rows, collate_fn=rows.pad_batch, num_workers=workers), 1
    ):
        fault = case if RANK == 1 and step == (BAD_STEP if case in FINITE else 6) else None
        if fault in ("sleep", "queue"):
            read_shard()
        elif (case, step) == ("queue", 6):
            time.sleep(3)  # so that the endpoint has heard of the last step
            layers.register_forward_pre_hook(lambda *_: run_ahead(run, metric))
        elif fault == "gil":
            time.sleep(3)
            tokenize()
        elif fault == "exception":
            check_batch()
        elif fault == "killed":
            time.sleep(3)  # so that the endpoint has heard of the last step
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "gpu":
            from tests.support.cuda import hold_device

            layers[1].register_forward_pre_hook(lambda *_: hold_device())
        loss = model(batch.to(DEVICE)).pow(2).mean()
        loss = loss * {"nan": float("nan"), "spike": 20.0}.get(fault, 1.0)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log_loss(loss)
        if fault == "different":
            share_seed(metric)
        elif case in ("different", "skipped") and fault != "skipped":
            average_metrics(metric, metrics_group)
    dist.barrier()


def case_of_this_process():
    cases = sys.argv[2:]
    for batch in ([c for c in cases if c in FINITE], [c for c in cases if c not in FINITE]):
        children = []
        for case in batch:
            if not (child := os.fork()):
                end_with_parent()
                return case
            children.append(child)
        for child in children if set(batch) <= set(FINITE) else ():
            os.waitpid(child, 0)
    while not (FOLDER / "killed").exists():
        time.sleep(0.1)
    return "killed"


train(case_of_this_process())
