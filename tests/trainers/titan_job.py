"""torchtitan's own Trainer, loader and models, with a record of what it logs itself.

Usage: titan_job.py FOLDER CASE, where CASE is JSON with the fields of `Case`. Under torchrun it is
one rank. Otherwise it forks the ranks, which saves importing torchtitan in each.
"""

# The rig goes first.
from tests.trainers import titan_rig  # isort: skip

import dataclasses
import importlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.multiprocessing
from torch.distributed.checkpoint import FileSystemWriter
from torchtitan import train
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import GrainDataLoader
from torchtitan.components.validator import Validator
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.observability.metrics import BaseLogger
from torchtitan.trainer import Trainer

import otel_train
from tests.support.ports import free_port
from tests.trainers.titan_cases import Case

FOLDER, CASE = Path(sys.argv[1]), Case(**json.loads(sys.argv[2]))
family = importlib.import_module(f"torchtitan_recipes.tests.models.{CASE.family}")
theirs = {"logged": [], "save_seconds": []}


def recipe():
    """What a user's own config file would hold."""
    layout = ParallelismConfig(
        data_parallel_shard_degree=CASE.dp,
        tensor_parallel_degree=CASE.tp,
        pipeline_parallel_degree=CASE.pp,
        context_parallel_degree=CASE.cp,
        expert_parallel_degree=CASE.ep,
        num_pp_microbatches=CASE.microbatches,
        pipeline_parallel_schedule=CASE.schedule,
    )
    config = getattr(family, CASE.recipe)(CASE.length, parallelism=layout, **CASE.options)
    config.model.layers = config.model.layers[: CASE.layers]
    config.dump_folder, config.debug.seed = str(FOLDER), 0
    config.debug.enable_structured_logging = False
    config.training.steps = CASE.steps
    config.training.num_tokens_per_microbatch_per_dp_rank = CASE.rows * CASE.length
    if titan_rig.ON_CPU:
        config.training.disable_cuda_graphs = True
        config.training.mixed_precision_param = "float32"
    if CASE.text_only:
        from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel

        text = llama3_debugmodel(CASE.length)
        config.dataloader, config.tokenizer = text.dataloader, text.tokenizer
    if CASE.checkpoints:
        config.checkpointer = CheckpointManager.Config(interval=2, async_mode=CASE.checkpoints)
    if CASE.validates:
        config.validator = Validator.Config(freq=CASE.steps, steps=1, dataloader=config.dataloader)
    return config


def delay(owner, name, seconds):
    function = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: time.sleep(seconds) or function(*args, **kwargs))


def slow_down_data():
    iterate = GrainDataLoader.__iter__

    def slowly(loader):
        for batch in iterate(loader):
            time.sleep(CASE.data_seconds)
            yield batch

    GrainDataLoader.__iter__ = slowly


def train_and_record(trainer, own_train=Trainer.train):
    engine = trainer.engine
    if CASE.one_line:
        otel_train.instrument(trainer.engine.model_parts)
    save = engine.save_checkpoint

    def timed_save(**options):
        began = time.monotonic()
        save(**options)
        theirs["save_seconds"].append(time.monotonic() - began)

    engine.save_checkpoint = timed_save
    own_train(trainer)
    context = engine.parallelism_context
    meshes = {axis: context.get_optional_mesh(axis) for axis in ("dp", "pp", "tp", "cp", "ep")}
    theirs.update(
        steps=engine.num_completed_steps,
        token_flops=engine.num_flops_per_token,
        parameters=engine.model_param_count,
        has_loss=engine.pp_has_last_stage,
        axes={axis: mesh.get_local_rank() for axis, mesh in meshes.items() if mesh is not None},
    )


def run_rank():
    torch.set_num_threads(1)
    if CASE.backend is None:
        torch.compiler.set_stance("force_eager")
    elif CASE.backend != "inductor":
        torch.compiler.set_stance("default", force_backend=CASE.backend)
    sys.argv[1:] = ["--module", "__main__", "--config", "recipe"]
    train.main()
    (run := otel_train.current()).close()
    ours = json.dumps(dataclasses.asdict(run.snapshot()), default=dict)
    result = {"ours": json.loads(ours), "theirs": theirs}
    (FOLDER / f"{os.environ['RANK']}.json").write_text(json.dumps(result))


def fork_rank(rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(CASE.ranks), MASTER_PORT=str(port))
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_RANK="0")
    run_rank()


if __name__ == "__main__":
    os.chdir(FOLDER)
    os.environ["HF_HOME"] = str(FOLDER)
    BaseLogger.log = lambda _, metrics, step: theirs["logged"].append(metrics)
    Trainer.train = train_and_record
    slow_down_data()
    delay(FileSystemWriter, "finish", CASE.save_seconds)
    if "RANK" in os.environ:
        run_rank()
    else:
        torch.multiprocessing.start_processes(
            fork_rank, (free_port(),), CASE.ranks, start_method="fork"
        )
