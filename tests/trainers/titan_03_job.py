"""As titan_job.py, for torchtitan 0.3, whose Trainer has no engine and whose rows are not flat."""

from tests.trainers import titan_rig  # isort: skip

import dataclasses
import json
import os
import sys
import time
from pathlib import Path

import torch
from torch.distributed import P2POp
from torch.distributed.checkpoint import FileSystemWriter
from torch.distributed.pipelining import stage
from torchtitan.components.metrics import BaseLogger
from torchtitan.models.llama3.config_registry import llama3_debugmodel_varlen_attn
from torchtitan.tools.logging import init_logger

from tests.trainers.titan_cases import Case

CASE, RANK = Case(**json.loads(sys.argv[1])), int(os.environ["RANK"])
theirs = {"logged": [], "save_seconds": 0}


def recipe():
    config = llama3_debugmodel_varlen_attn()
    del config.model_spec.model.layers[CASE.layers :]
    config.dump_folder, config.debug.seed = CASE.outputs, 0
    config.training.local_batch_size = CASE.rows * CASE.microbatches
    config.training.seq_len, config.training.steps = CASE.length, CASE.steps
    config.training.mixed_precision_param = "float32"
    config.parallelism = dataclasses.replace(
        config.parallelism,
        tensor_parallel_degree=CASE.tp,
        pipeline_parallel_degree=CASE.pp,
        pipeline_parallel_schedule=CASE.schedule,
        pipeline_parallel_microbatch_size=CASE.rows,
    )
    if CASE.checkpoints:
        config.checkpoint.enable, config.checkpoint.interval = True, 1
        config.checkpoint.async_mode = CASE.checkpoints
    return config


def slow_disk(*args, finish=FileSystemWriter.finish, **kwargs):
    time.sleep(CASE.save_seconds)
    return finish(*args, **kwargs)


def timed_save(*args, **kwargs):
    began = time.monotonic()
    type(trainer.checkpointer).save(trainer.checkpointer, *args, **kwargs)
    theirs["save_seconds"] += time.monotonic() - began


def send_contiguous(operation, function, tensor, *args, init=P2POp.__init__, **kwargs):
    init(operation, function, tensor.contiguous(), *args, **kwargs)


if __name__ == "__main__":
    BaseLogger.log = lambda _, metrics, step: theirs["logged"].append(metrics)
    FileSystemWriter.finish = slow_disk
    # gloo neither sends nor receives the strided states that sequence parallelism leaves.
    stage._make_tensor_from_meta = lambda meta, _: torch.empty(meta.shape, dtype=meta.dtype)
    P2POp.__init__ = send_contiguous
    titan_rig.prepare_rank()
    init_logger()
    torch.compiler.set_stance("force_eager")
    trainer = recipe().build()
    trainer.checkpointer.save = timed_save
    exec(os.environ["GUIDE"], {"trainer": trainer})
    trainer.train()
    names = {"dp": "batch", "pp": "pp", "tp": "tp"}
    meshes = {axis: trainer.parallel_dims.get_optional_mesh(name) for axis, name in names.items()}
    theirs.update(
        steps=trainer.step,
        token_flops=trainer.metrics_processor.num_flops_per_token,
        has_loss=CASE.pp == 1 or trainer.pp_has_last_stage,
        axes={axis: mesh.get_local_rank() for axis, mesh in meshes.items() if mesh is not None},
    )
    Path(f"{RANK}.json").write_text(json.dumps(theirs))
