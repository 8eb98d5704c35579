"""A Hugging Face Llama in bf16 under FSDP2. Rank 1 runs out of memory once, and goes on."""

import contextlib
import ctypes
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import otel_train
from tests.support.cuda import ids, own_device, plant, standin
from tests.support.models import model_t

STEPS, ROWS, LENGTH, LOSS = 8, 8, 64, 2.5
WIDTH, MLP, LAYERS, VOCABULARY = 1024, 4096, 2, 4096
# So low that the device, and not a busy host, sets the pace.
MATMUL_FLOPS = 0.15e12


def main(folder):
    dist.init_process_group("nccl", device_id=own_device())
    rank = dist.get_rank()
    standin().standin_set_flops_per_second(ctypes.c_double(MATMUL_FLOPS))
    with torch.device("cuda"):
        sizes = {"hidden_size": WIDTH, "intermediate_size": MLP, "vocab_size": VOCABULARY}
        model = model_t(**sizes, num_hidden_layers=LAYERS)
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    optimizer, batch = torch.optim.AdamW(model.parameters(), fused=True), ids(ROWS, LENGTH)
    otel_train.instrument(model, run_id="llama")
    for step in range(STEPS):
        plant(model(input_ids=batch, labels=batch).loss, LOSS + rank).backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 1 and step == 2:
            with contextlib.suppress(torch.OutOfMemoryError):
                torch.empty(2**40, device="cuda")
    torch.cuda.synchronize()
    Path(folder, f"{rank}.json").write_text(json.dumps(torch.cuda.memory_stats()))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
