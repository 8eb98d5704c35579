"""megatron-core calls the autograd engine itself, and clips and skips in its own optimizers.

Its training loop, `megatron.training`, adds progress, evaluation, checkpoints and a log.
"""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap, argument
from otel_train.core.versions import Versions
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.analysis.structure import is_a
from otel_train.probe.library import Library, StageInput, Trainer
from otel_train.probe.reporter import Reporter, evaluator, saver, trainer_loop

_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_OPTIMIZERS = "megatron.core.optimizer.optimizer"
_PLANS = "megatron.core.models.common.model_chunk_schedule_plan"
_EXCHANGES = "megatron.core.transformer.moe.fused_a2a"
_SAVING = "megatron.core.dist_checkpointing.serialization"
_TRAINING = "megatron.training.training"
# Where the queue of asynchronous saves is, in older releases and in newer ones.
_SAVE_QUEUES = (
    "megatron.core.dist_checkpointing.strategies.async_utils",
    "nvidia_resiliency_ext.checkpointing.async_ckpt.core",
)
_GETTERS = {
    "dp": "get_data_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "tp": "get_tensor_model_parallel_group",
    "cp": "get_context_parallel_group",
    "ep": "get_expert_model_parallel_group",
}
# The experts have a grid of their own, which need not line up with the rest of the model's.
_EXPERT_GROUPS = {
    "EXPERT_DATA_PARALLEL_GROUP": "dp",
    "EXPERT_TENSOR_PARALLEL_GROUP": "tp",
    "EXPERT_TENSOR_AND_MODEL_PARALLEL_GROUP": "ep",
}
# The entries of its log that we report ourselves, or that are worked out from ours.
_OURS = re.compile(
    r"lm loss|loss scale|grad norm|learning rate|global batch size|(consumed|skipped) samples"
    r"|number of \w+ iterations|elapsed time .*|\w+ per GPU .*"
)
_STEP_LINE = re.compile(r" *(\[[^]]*\])? *iteration +\d+/")
_EVAL_LINE = re.compile(r" *validation(?P<set>-.*?)? loss at iteration \d+(?P<test> on test set)?")


def _before_loss(report: Reporter, args: Args, kwargs: Kwargs) -> Any:
    ours = torch.is_grad_enabled() and report.holds_model(argument(args, kwargs, 0, "model"))
    return argument(args, kwargs, 3, "config") if ours else None


def _after_loss(report: Reporter, config: Any, result: Any) -> None:
    if config is None or result is RAISED:
        return
    loss, tokens = result
    # Before the last stage this is the activations, and by the backward they have been freed.
    report.loss(loss)
    if isinstance(loss, torch.Tensor) and loss.numel() == 1 and config.calculate_per_token_loss:
        report.loss_tokens(tokens)


def _before_backward(report: Reporter, args: Args, kwargs: Kwargs) -> bool:
    return report.begin_backward()


def _before_step(report: Reporter, args: Args, kwargs: Kwargs) -> None:
    if getattr(args[0], "grad_scaler", None) is not None:
        report.loss_scale(args[0].get_loss_scale())
    report.begin_step()


def _after_step(report: Reporter, _: None, result: Any) -> None:
    updated, norm = (False, None) if result is RAISED else result[:2]
    # Without clipping, the norm is given as a plain 0.
    report.gradient_norm(norm if isinstance(norm, torch.Tensor) else norm or None)
    report.end_step(completed=result is not RAISED, skipped=not updated)


def _before_plans(report: Reporter, args: Args, kwargs: Kwargs) -> tuple[str, bool] | None:
    """To overlap the experts' exchanges, one batch's forward is woven into another's backward."""
    forward = argument(args, kwargs, 0, "f_schedule_plan")
    backward = argument(args, kwargs, 1, "b_schedule_plan")
    if not report.holds_model((forward or backward).state.model):
        return None
    if forward is not None:
        model, ids = forward.state.model, forward.state.input_ids
        shape = ids.shape if (given := _stage_input(model)) is None else given.shape
        cause = "Megatron's overlap_moe_expert_parallel_comm never calls the model's forward"
        report.unseen_forward(model, shape, _product_dtype(model.config), cause)
    report.mute_forwards(True)
    # The two cannot be timed apart, so the larger part takes both.
    if backward is not None:
        return "backward", report.begin_backward()
    return "forward", report.begin_forward()


def _after_plans(report: Reporter, begun: tuple[str, bool] | None, result: Any) -> None:
    if begun is None:
        return
    report.mute_forwards(False)
    end = report.end_backward if begun[0] == "backward" else report.end_forward
    end(begun[1], result)


def _product_dtype(config: Any) -> str | None:
    if getattr(config, "fp4", None):
        return None
    dtype = config.autocast_dtype if config.enable_autocast else config.params_dtype
    return "float8" if config.fp8 else str(dtype).removeprefix("torch.")


def _before_nccl_dispatch(report: Reporter, *_: Any) -> None:
    """Its other fused exchanges of tokens go through DeepEP, which has a patch of its own."""
    report.hidden_waits("Transformer Engine's exchange of experts' tokens")


def _after_save(report: Reporter, begun: bool | None, request: Any) -> None:
    """An asynchronous save gives a request, and has yet to be written."""
    report.end_checkpoint(begun, request, is_written=request is None)


def _after_trainers_save(report: Reporter, begun: bool | None, result: Any) -> None:
    saves = sys.modules.get("megatron.training.async_utils")
    is_written = saves is None or saves.is_empty_async_queue()
    report.end_checkpoint(begun, result, is_written=is_written)


def _before_finalizing(report: Reporter, args: Args, kwargs: Kwargs) -> bool | None:
    return report.begin_checkpoint() if args[0].get_num_unfinalized_calls() else None


def _after_finalizing(report: Reporter, begun: bool | None, finalized: Any) -> None:
    report.end_checkpoint(begun, finalized, is_written=bool(finalized))


def _before_print(report: Reporter, args: Args, kwargs: Kwargs) -> None:
    """Every rank makes the log's lines, from values that Megatron has already read and averaged."""
    head, *entries = str(argument(args, kwargs, 0, "message")).split("|")
    values = {}
    for name, _, text in (entry.strip().rpartition(": ") for entry in entries):
        with contextlib.suppress(ValueError):
            values[name] = float(text)
    if _STEP_LINE.match(head):
        report.metrics({name: v for name, v in values.items() if not _OURS.fullmatch(name)})
    elif line := _EVAL_LINE.match(head):
        split = ("test" if line["test"] else "validation") + (line["set"] or "")
        losses = {name: v for name, v in values.items() if name.endswith(" value")}
        report.metrics({name.removesuffix("value") + split: v for name, v in losses.items()})


def _target(train: Any) -> Any:
    return train.cfg.train.train_iters if hasattr(train, "cfg") else train.args.train_iters


def _expert_parts(layer: Any) -> dict[int, int]:
    """A rank holds some of the experts, which have a tensor-parallel size of their own."""
    if not is_a(layer, "BaseMoELayer") or not isinstance(layer.experts, nn.Module):
        return {}
    config, parts = layer.config, {}
    for weight in layer.experts.parameters():
        is_cut = weight.dim() > 1 or getattr(weight, "tensor_model_parallel", False)
        cuts = config.expert_tensor_parallel_size if is_cut else 1
        parts[id(weight)] = config.expert_model_parallel_size * cuts
    return parts


def _stage_input(model: Any) -> StageInput | None:
    """A later stage's input is set beforehand, as (length, rows, width)."""
    if vars(model).get("pre_process") is not False:
        return None
    states = getattr(getattr(model, "decoder", None), "input_tensor", None)
    if states is None or states.dim() != 3:
        return StageInput(None)
    shards = model.config.tensor_model_parallel_size if model.config.sequence_parallel else 1
    return StageInput((states.size(1), states.size(0) * shards), shards)


def _layout(evidence: Evidence, modules: list[nn.Module]) -> None:
    """A model's own groups come first. The global ones may be unset, or another model's."""
    for module in (part for outer in modules for part in outer.modules()):
        groups = vars(module).get("pg_collection")
        if all(getattr(groups, role, None) is not None for role in ("tp", "pp")):
            found = {role: getattr(groups, role, None) for role in _GETTERS}
            # Where weights are sharded over further ranks, those read other data too.
            found["dp"] = getattr(groups, "dp_gtp_remat", None) or found["dp"]
            evidence.add_groups("megatron", found)
            break
    evidence.add_parallel_state("megatron.core.parallel_state", _GETTERS)
    evidence.group_axes |= _EXPERT_GROUPS


def _core_wraps() -> Iterator[Wrap]:
    gives, path = "loss under Megatron", "forward_step_calc_loss"
    yield Wrap(_SCHEDULES, path, _before_loss, _after_loss, gives=gives, withholds=("loss",))
    gives, callbacks = "time in backward under Megatron", (_before_backward, Reporter.end_backward)
    yield Wrap(_SCHEDULES, "backward_step", *callbacks, gives=gives, withholds=("backward",))
    gives, wrong = "gradient norm, loss scale or skipped steps under Megatron", ("skipped steps",)
    for name in ("MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer"):
        yield Wrap(
            _OPTIMIZERS, f"{name}.step", _before_step, _after_step, gives=gives, withholds=wrong
        )
    gives = "tokens or time in forward and backward with overlap_moe_expert_parallel_comm"
    path = "TransformerModelChunkSchedulePlan.run"
    yield Wrap(_PLANS, path, _before_plans, _after_plans, gives=gives)
    yield Wrap(_EXCHANGES, "nccl_ep_dispatch", _before_nccl_dispatch, optional=True)
    yield replace(saver(_SAVING, "save"), after=_after_save)
    gives = "time in finishing Megatron's asynchronous checkpoints"
    for module in _SAVE_QUEUES:
        path = "AsyncCallsQueue.maybe_finalize_async_calls"
        yield Wrap(module, path, _before_finalizing, _after_finalizing, optional=True, gives=gives)


def _loop_wraps() -> Iterator[Wrap]:
    """Older wheels have no training loop. Megatron-LM's repository holds it."""
    yield trainer_loop(_TRAINING, "train")
    gives = "true step after Megatron's --iterations-to-skip"
    yield Wrap(_TRAINING, "dummy_train_step", Reporter.expect_trainer, gives=gives)
    # The second also waits for the rank that is slowest to save.
    for name in ("save_checkpoint", "save_checkpoint_and_time"):
        yield replace(saver(_TRAINING, name), after=_after_trainers_save)
    yield evaluator(_TRAINING, "evaluate")
    yield Wrap(_TRAINING, "print_rank_last", _before_print, gives="metrics from Megatron's log")


LIBRARY = Library(
    Patch(
        "megatron",
        "loss, gradient norm, skipped steps, checkpoint time or metrics under Megatron",
        (*_core_wraps(), *_loop_wraps()),
        Reporter,
        withholds=("loss", "skipped steps"),
        only_with=_SCHEDULES,
    ),
    trainers=(Trainer(_TRAINING, "train", attrgetter("iteration"), _target),),
    wrappers={"_BaseDataParallel": "module", "Float16Module": "module"},
    model_packages=("megatron",),
    weight_parts=_expert_parts,
    layout=_layout,
    stage_input=_stage_input,
    versions=Versions("megatron-core", "0.16", "0.21"),
)
