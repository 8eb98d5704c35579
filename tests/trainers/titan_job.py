"""One rank of torchtitan's own `train.py`, with a record of what it logs itself.

Usage: titan_job.py CASE, which is JSON with the fields of `Case`. It runs in a folder that holds
the rig's assets, and leaves torchtitan's figures there as RANK.json.
"""

from tests.trainers import titan_rig  # isort: skip

import importlib
import inspect
import json
import os
import sys
import time
from pathlib import Path

import grain
import torch
from torch.distributed.checkpoint import FileSystemWriter
from torchtitan import train
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import GrainDataLoader
from torchtitan.components.validator import Validator
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import ContextParallelTransform, apply_transforms
from torchtitan.models.common import attention
from torchtitan.models.common.attention import cp_attention
from torchtitan.observability.metrics import BaseLogger
from torchtitan.trainer import Trainer
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

from tests.support.kernels import FusedSparseAttention
from tests.trainers.titan_cases import Case

CASE, RANK = Case(**json.loads(sys.argv[1])), int(os.environ["RANK"])
SPLIT = {
    attention.FlexInnerAttention: cp_attention.AllGatherKVFlexInnerAttention,
    attention.VarlenInnerAttention: cp_attention.UlyssesVarlenInnerAttention,
}
theirs = {"logged": [], "save_seconds": 0, "documents": []}


def debug_recipe():
    family = importlib.import_module(f"torchtitan_recipes.tests.models.{CASE.family}")
    make, options = getattr(family, CASE.recipe), dict(CASE.options)
    if "parallelism" in inspect.signature(make).parameters:
        options["parallelism"] = ParallelismConfig(
            data_parallel_shard_degree=CASE.dp,
            tensor_parallel_degree=CASE.tp,
            pipeline_parallel_degree=CASE.pp,
            expert_parallel_degree=CASE.ep,
            num_pp_microbatches=CASE.microbatches,
            pipeline_parallel_schedule=CASE.schedule,
        )
    return make(CASE.length, **options)


def recipe():
    """What a user's own config file would hold."""
    config = debug_recipe()
    config.model.layers = config.model.layers[: CASE.layers]
    config.dump_folder, config.debug.seed = CASE.outputs, 0
    config.debug.enable_structured_logging = False
    config.training.steps = CASE.steps
    config.training.num_tokens_per_microbatch_per_dp_rank = CASE.rows * CASE.length
    config.training.disable_cuda_graphs |= titan_rig.ON_CPU or not CASE.graphs
    if titan_rig.ON_CPU:
        config.training.mixed_precision_param = "float32"  # which a CPU is far quicker at
    if CASE.text_only:
        text = llama3_debugmodel(CASE.length)
        config.dataloader, config.tokenizer = text.dataloader, text.tokenizer
    config.dataloader.read_options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    if CASE.checkpoints:
        config.checkpointer = CheckpointManager.Config(interval=1, async_mode=CASE.checkpoints)
        config.checkpointer.last_save_model_only = False
    if CASE.validates:
        config.validator = Validator.Config(freq=CASE.steps, steps=1, dataloader=config.dataloader)
    if CASE.cp > 1:
        config.parallelism.context_parallel_degree = CASE.cp
        if config.dataloader.max_num_documents is not None:  # Ulysses takes the rows as they are
            config.parallelism.context_parallel_load_balancer = None
        config = apply_transforms(config, [ContextParallelTransform(inner_attention_map=SPLIT)])
    return config


def slow_batches(loader, iterate=GrainDataLoader.__iter__):
    for batch in iterate(loader):
        time.sleep(CASE.data_seconds if CASE.slow_rank in (None, RANK) else 0)
        starts = (batch.to_input_dict("cpu")["positions"] == 0).nonzero().flatten().tolist()
        ends = [*starts[1:], CASE.rows * CASE.length]
        theirs["documents"] += (end - start for start, end in zip(starts, ends, strict=True))
        yield batch


def slow_disk(*args, finish=FileSystemWriter.finish, **kwargs):
    time.sleep(CASE.save_seconds)
    return finish(*args, **kwargs)


def train_and_record(trainer, own_train=Trainer.train):
    engine, save = trainer.engine, trainer.engine.save_checkpoint

    def timed_save(**options):
        began = time.monotonic()
        save(**options)
        theirs["save_seconds"] += time.monotonic() - began

    engine.save_checkpoint = timed_save
    exec(os.environ.get("GUIDE", ""), {"trainer": trainer})
    own_train(trainer)
    context = engine.parallelism_context
    meshes = {axis: context.get_optional_mesh(axis) for axis in ("dp", "pp", "tp", "cp", "ep")}
    theirs.update(
        steps=engine.num_completed_steps,
        token_flops=engine.num_flops_per_token,
        has_loss=engine.pp_has_last_stage,
        axes={axis: mesh.get_local_rank() for axis, mesh in meshes.items() if mesh is not None},
    )
    Path(f"{RANK}.json").write_text(json.dumps(theirs))


if __name__ == "__main__":
    BaseLogger.log = lambda _, metrics, step: theirs["logged"].append(metrics)
    Trainer.train = train_and_record
    GrainDataLoader.__iter__, FileSystemWriter.finish = slow_batches, slow_disk
    if CASE.unknown_kernel:
        attention.attention.varlen_attn = lambda *args, **_: FusedSparseAttention.apply(*args[:3])
    titan_rig.prepare_rank()
    if CASE.compiler is None:
        torch.compiler.set_stance("force_eager")
    elif CASE.compiler != "inductor":
        torch.compiler.set_stance("default", force_backend=CASE.compiler)
    sys.argv[1:] = ["--module", "__main__", "--config", "recipe"]
    train.main()
