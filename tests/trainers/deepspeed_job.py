"""Trains a GPT under DeepSpeed's ZeRO-3, and writes DeepSpeed's figures to RANK.json.

Arguments: the last step and, to resume, a checkpoint's folder. It knows nothing of
otel-train. With GUIDE set, it first runs that code.
"""

import json
import os
import sys
import time
from pathlib import Path

import deepspeed
import torch
from deepspeed.profiling.flops_profiler import FlopsProfiler

from tests.support.models import Gpt, ids, loss_of

ROW_SECONDS, SAVE_SECONDS = float(os.environ["ROW_SECONDS"]), float(os.environ["SAVE_SECONDS"])
last_step, *resume_from = sys.argv[1:]


class Rows(torch.utils.data.Dataset):
    """From a slow disk."""

    def __init__(self):
        self.rows = ids(64)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        time.sleep(ROW_SECONDS)
        return self.rows[index]


def timed(name, action):
    torch.cuda.synchronize()
    began = time.perf_counter()
    result = action()
    torch.cuda.synchronize()
    own[name] = own.get(name, 0) + time.perf_counter() - began
    return result


def slowly(save):
    def wait_and_save(*args, **kwargs):
        time.sleep(SAVE_SECONDS)
        return save(*args, **kwargs)

    return wait_and_save


# The CPU, which computes the stand-in's values, has none of the card's fused attention kernels.
torch.backends.cuda.enable_flash_sdp(False)
torch.backends.cuda.enable_mem_efficient_sdp(False)
torch.backends.cuda.enable_cudnn_sdp(False)
torch.manual_seed(0)
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
deepspeed.init_distributed("nccl")
profiler = FlopsProfiler(plain := Gpt())
profiler.start_profile()
plain(ids(1))
own = {"row_macs": profiler.get_total_macs()}
own |= {"parameters": profiler.get_total_params(), "losses": {}, "norms": {}, "rows_read": 0}
profiler.end_profile()

config = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.1,
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 10**5,
        "stage3_param_persistence_threshold": 0,
    },
    "bf16": {"enabled": True},
}
with deepspeed.zero.Init(config_dict_or_path=config):
    model = Gpt()
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
loader = engine.deepspeed_io(Rows(), num_local_io_workers=0)
exec(os.environ.get("GUIDE", ""))
engine.checkpoint_engine.save = slowly(engine.checkpoint_engine.save)
if resume_from:
    engine.load_checkpoint(*resume_from)
first_sample, rows = engine.global_samples, iter(loader)

while engine.global_steps < int(last_step):
    total = 0
    for _ in range(engine.gradient_accumulation_steps()):
        # The first step is start-up, whatever it spends its time on.
        batch = timed("data_seconds" if own["losses"] else "first", lambda: next(rows))
        own["rows_read"] += len(batch) if own["losses"] else 0
        loss = loss_of(engine(batch.cuda()))
        engine.backward(loss)
        engine.step()
        total += loss.item() / engine.gradient_accumulation_steps()
    own["losses"][engine.global_steps] = total
    own["norms"][engine.global_steps] = float(engine.get_global_grad_norm())
    if engine.global_steps % 2 == 0:
        timed("save_seconds", lambda: engine.save_checkpoint("saved"))

own |= {
    "samples": engine.global_samples - first_sample,
    "skipped": engine.skipped_steps,
    "peak_bytes": deepspeed.get_accelerator().max_memory_allocated(),
    "dp": deepspeed.comm.get_rank(engine.data_parallel_group),
}
Path(f"{engine.global_rank}.json").write_text(json.dumps(own))
