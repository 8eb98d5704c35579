"""megatron-core without its training loop, on two CPU ranks. The oldest release has no loop."""

import contextlib
import sys
import time
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import otel_train
from tests.jobs import harness
from tests.jobs.big_trainers import cuda_means_cpu
from tests.jobs.layouts import batch, finish

STEPS, DELAY = 3, 0.5


def gpt(groups=None, **settings):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    config = TransformerConfig(
        num_layers=1, hidden_size=32, num_attention_heads=2, use_cpu_initialization=True, **settings
    )
    return GPTModel(config, get_gpt_layer_local_spec(), 256, 32, pg_collection=groups)


@contextlib.contextmanager
def parallel_state():
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    yield
    parallel_state.destroy_model_parallel()


def own_groups(name):
    """Its schedule and optimizer, on tensor-parallel ranks that its global state has not seen."""
    from megatron.core import tensor_parallel
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.optimizer.optimizer import FP32Optimizer
    from megatron.core.pipeline_parallel.schedules import forward_backward_no_pipelining
    from megatron.core.process_groups_config import ProcessGroupCollection

    alone, both = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()], dist.new_group()
    groups = ProcessGroupCollection(tp=both, tp_cp=both, embd=None, pos_embd=None)
    groups.pp = groups.cp = groups.dp = groups.dp_cp = alone
    inputs, targets = (tensor.contiguous() for tensor in batch(0, 0))

    def forward_step(_, model):
        mask = torch.ones(1, 1, 32, 32, dtype=torch.bool).triu(1)
        losses = model(inputs, torch.arange(32).expand(2, -1), mask, labels=targets)
        return losses, lambda each: (each.sum(), torch.tensor(64), each.mean().item())

    # The global state is that of another model, which is data parallel.
    tracker = type(tensor_parallel.get_cuda_rng_tracker())
    with parallel_state(), mock.patch.object(tracker, "fork", lambda *_: contextlib.nullcontext()):
        model = gpt(groups, tensor_model_parallel_size=2)
        run = otel_train.instrument([model], run_id=name)
        plain = torch.optim.SGD(model.parameters(), lr=0.1)
        optimizer = FP32Optimizer(plain, OptimizerConfig(clip_grad=0.1), None)
        optimizer.grad_stats_parallel_group = optimizer.tp_group = both
        for _ in range(STEPS):
            optimizer.zero_grad()
            losses = forward_backward_no_pipelining(
                forward_step_func=forward_step,
                data_iterator=None,
                model=model,
                num_microbatches=2,
                seq_length=32,
                micro_batch_size=2,
                pg_collection=groups,
            )
            _, norm, _ = optimizer.step()
        return finish(run, loss=sum(losses) / 2, norm=float(norm))


def no_global_state(name):
    """Megatron Bridge can leave the global state unset."""
    from megatron.core.process_groups_config import ProcessGroupCollection

    alone, both = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()], dist.new_group()
    model = torch.nn.Linear(4, 4)
    model.pg_collection = ProcessGroupCollection(tp=alone, pp=both, dp=alone)
    with trained(model, name) as (run, step):
        step()
    return finish(run)


@contextlib.contextmanager
def trained(model, name):
    run, optimizer = otel_train.instrument(model, run_id=name), torch.optim.SGD(model.parameters())

    def step():
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()

    step()
    yield run, step
    step()


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def save(name, in_background=False):
    """To a slow disk, in Megatron's default format."""
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies import async_utils, filesystem_async

    (folder := Path(sys.argv[1], name)).mkdir(exist_ok=True)
    writer, queue = filesystem_async.FileSystemWriterAsync, async_utils.AsyncCallsQueue()
    close, fork = writer.finish, torch.multiprocessing.get_context("fork")

    def write():
        request = dist_checkpointing.save(state, str(folder), async_sharded_save=in_background)
        if in_background:
            queue.schedule_async_request(request)

    with (
        parallel_state(),
        mock.patch.object(writer, "finish", lambda *a, **k: (time.sleep(DELAY), close(*a, **k))),
        mock.patch.object(torch.multiprocessing, "get_context", return_value=fork),
        trained(torch.nn.Linear(4, 4), name) as (run, step),
    ):
        state = gpt().sharded_state_dict()
        seconds = timed(write)
        step()
        saved_at = run.snapshot().last_checkpoint_time
        seconds += timed(lambda: queue.maybe_finalize_async_calls(blocking=True))
    return finish(run, seconds=seconds, saved_at_first=saved_at)


def exchange(name, library):
    """Its fused exchange of experts' tokens, over a made-up library that waits for a peer."""
    from megatron.core.transformer.moe import fused_a2a

    class Buffer:
        def get_dispatch_layout(self, *_, **__):
            return [None] * 5

        def dispatch(self, states, **_):
            time.sleep(DELAY)
            return states, None, None, [2], None, None

    deep_ep = types.ModuleType("deep_ep")
    deep_ep.Buffer = Buffer
    with (
        mock.patch.dict(sys.modules, {"deep_ep": deep_ep} if library == "deep_ep" else {}),
        mock.patch.object(fused_a2a, "get_buffer", lambda *_: Buffer()),
        mock.patch.object(fused_a2a, "nccl_ep_dispatch", lambda: time.sleep(DELAY), create=True),
        trained(torch.nn.Linear(4, 4), name) as (run, _),
    ):
        before = run.snapshot().busy_seconds
        if library == "deep_ep":
            fused_a2a.FusedDispatch.apply(torch.ones(2, 4), None, None, 2, None)
        else:
            fused_a2a.nccl_ep_dispatch()
    return finish(run, busy_at_first=before)


CASES = {
    "deep_ep": lambda name: exchange(name, "deep_ep"),
    "nccl_ep": lambda name: exchange(name, "transformer_engine"),
    "own_groups": own_groups,
    "no_global_state": no_global_state,
    "save": save,
    "save_in_background": lambda name: save(name, in_background=True),
}

if __name__ == "__main__":
    with cuda_means_cpu():
        harness.main(CASES, fresh_groups=False)
