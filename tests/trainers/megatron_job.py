"""Trains a GPT with Megatron's own loop, and writes Megatron's figures to RANK.json.

It takes Megatron's arguments, and knows nothing of otel-train. With GUIDE set, it ends in that
code, which is the manual's, instead of in a plain call of `pretrain`.
"""

import functools
import io
import json
import math
import os
import time
from pathlib import Path

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.datasets import utils as dataset_utils
from megatron.core.enums import ModelType
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.training import get_timers, get_train_state, training
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.callbacks import Callback
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss
from torch.nn.attention.varlen import varlen_attn

ROW_SECONDS = float(os.environ.get("ROW_SECONDS", 0))
SAVE_SECONDS = float(os.environ.get("SAVE_SECONDS", 0))
# How many documents a row holds, and whether their bounds are given to a fused attention kernel.
DOCUMENTS, IS_THD = int(os.environ.get("DOCUMENTS", 1)), "THD" in os.environ

args = parse_and_validate_args()
own = {"losses": {}, "norms": {}, "skipped": 0, "rows_read": 0}
own |= {"around_saves": 0.0, "around_evals": 0.0}


class Rows(torch.utils.data.Dataset):
    """Random tokens, in documents of equal length, from a slow disk."""

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(ROW_SECONDS)
        seeded = torch.Generator().manual_seed(index)
        ids = torch.randint(args.vocab_size - 1, (args.seq_length + 1,), generator=seeded)
        positions = torch.arange(args.seq_length // DOCUMENTS).repeat(DOCUMENTS)
        mask = torch.ones(args.seq_length)
        return {"tokens": ids[:-1], "position_ids": positions, "labels": ids[1:], "loss_mask": mask}


def datasets(sizes, vp_stage=None):
    return Rows(), Rows(), Rows()


datasets.is_distributed = True  # every rank reads its own rows


def timer(name):
    return get_timers()(name, log_level=0)


def packing(is_training):
    length = args.seq_length // DOCUMENTS
    bounds = (torch.arange(DOCUMENTS + 1, dtype=torch.int32) * length).cuda()
    if is_training:
        training.update_seqlen_stats_from_cu_seqlens(bounds)
    return PackedSeqParams("thd", bounds, bounds, max_seqlen_q=length, max_seqlen_kv=length)


def fused_attention(self, query, key, value, *_, packed_seq_params, **__):
    """In place of Transformer Engine's. On the stand-in it computes nothing."""
    bounds, length = packed_seq_params.cu_seqlens_q, packed_seq_params.max_seqlen_q
    return varlen_attn(query, key, value, bounds, bounds, length, length, window_size=(-1, 0))


def torch_norm(cls, config, hidden_size, eps=1e-5, **_):
    """Megatron allows sequence parallelism only with Apex's or Transformer Engine's norm."""
    norm = torch.nn.LayerNorm(hidden_size, eps)
    norm.weight.sequence_parallel = norm.bias.sequence_parallel = True
    norm.returns_residual = False
    return norm


def forward_step(rows, model, return_schedule_plan=False):
    # The first step is start-up, whatever it spends its time on.
    is_timed = model.training and own["norms"]
    reading = timer("reading" if is_timed else "other reading")
    reading.start()
    batch = next(rows)
    reading.stop()
    own["rows_read"] += len(batch["tokens"]) if is_timed else 0
    batch = {name: tensor.cuda() for name, tensor in batch.items()}
    documents = (batch["position_ids"] == 0).cumsum(1)
    is_hidden = documents[:, None, :, None] != documents[:, None, None, :]
    is_hidden |= torch.ones_like(is_hidden).triu(1)
    # A stage is given only what it needs.
    gpt = training.unwrap_model(model)
    inputs = (batch["tokens"], batch["position_ids"]) if gpt.pre_process else (None, None)
    run = model.build_schedule_plan if return_schedule_plan else model
    labels = batch["labels"] if gpt.post_process else None
    if IS_THD:
        output = run(*inputs, None, labels=labels, packed_seq_params=packing(model.training))
    else:
        output = run(*inputs, is_hidden, labels=labels)
    return output, functools.partial(language_model_loss, batch["loss_mask"])


class Figures(Callback):
    """Takes down what Megatron reports, and the time from just before each pause to just after."""

    save_due_at = None

    def on_train_start(self, context):
        own["first_sample"] = context.train_state.consumed_train_samples

    def on_train_step_end(self, context):
        step = context.train_state.iteration + 1
        if context.loss_dict:
            own["losses"][step] = context.loss_dict["lm loss"].item()
        own["norms"][step] = None if context.grad_norm is None else float(context.grad_norm)
        own["skipped"] += context.skipped_iter

    def on_log(self, context):
        if context.train_state.iteration % args.save_interval == 0:
            self.save_due_at = time.perf_counter()

    def on_train_step_start(self, context):
        if self.save_due_at is not None:
            torch.cuda.synchronize()
            own["around_saves"] += time.perf_counter() - self.save_due_at
            self.save_due_at = None

    on_train_end = on_train_step_start

    def on_eval_start(self, context):
        own["around_evals"] -= time.perf_counter()

    def on_eval_end(self, context):
        torch.cuda.synchronize()
        own["around_evals"] += time.perf_counter()

    on_test_start, on_test_end = on_eval_start, on_eval_end


def saved_sizes():
    """The size of each of the model's whole weights, as the last checkpoint has them."""
    folder = max(Path(args.save).glob("iter_*"))
    tensors = dist_checkpointing.load_tensors_metadata(str(folder))
    return {
        name: math.prod(tensor.global_shape)
        for name, tensor in tensors.items()
        if not name.startswith(("optimizer", "chained"))
    }


def slowly(save):
    def wait_and_save(*args, **kwargs):
        time.sleep(SAVE_SECONDS)
        return save(*args, **kwargs)

    return wait_and_save


def load_storage(data):
    return torch.load(io.BytesIO(data), weights_only=False)


def pretrain(*arguments, callbacks=()):
    training.pretrain(*arguments, callbacks=[*callbacks, Figures()])


dataset_utils.compile_helpers = lambda: None  # the wheel has them built, and has no Makefile
# Megatron's own loader refuses a pickled tensor, such as the step count of torch's Adam.
torch.storage._load_from_bytes = load_storage
dist_checkpointing.save = slowly(dist_checkpointing.save)
if IS_THD:
    DotProductAttention.forward = fused_attention
    torch.backends.cuda.enable_cudnn_sdp(False)  # which the stand-in lacks
if args.sequence_parallel:
    WrappedTorchNorm.__new__ = torch_norm
torch.compiler.set_stance(force_backend="aot_eager")  # Inductor's kernels would compute nothing
config = pretrain_cfg_container_from_args(args)
set_run_config(config)
model_type = ModelType.encoder_or_decoder
exec(os.environ.get("GUIDE", "pretrain(config, datasets, model_type, forward_step)"))

state = get_train_state()
own |= {
    "last_step": state.iteration,
    "target": config.train.train_iters,
    "samples": state.consumed_train_samples - state.skipped_train_samples - own["first_sample"],
    "flops": state.num_floating_point_operations_so_far
    - state.resume_num_floating_point_operations,
    "compiled_graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
    "weights": saved_sizes(),
    "peak_bytes": torch.cuda.max_memory_allocated(),
    "data_seconds": timer("reading").active_time(),
    "save_seconds": timer("save-checkpoint").active_time(),
    "eval_seconds": timer("evaluate").active_time(),
    "axes": {
        "dp": parallel_state.get_data_parallel_rank(),
        "pp": parallel_state.get_pipeline_model_parallel_rank(),
        "tp": parallel_state.get_tensor_model_parallel_rank(),
    },
}
Path(f"{args.rank}.json").write_text(json.dumps(own))
