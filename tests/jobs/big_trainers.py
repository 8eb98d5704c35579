"""As much of nanotron and fairscale as runs on a CPU."""

import contextlib
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist

import otel_train
from tests.jobs import harness
from tests.jobs.layouts import batch, finish

STEPS = 3


@contextlib.contextmanager
def cuda_means_cpu():
    """These libraries name the CUDA device and its generator outright."""

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            if "cuda" in str(kwargs.get("device")):
                kwargs["device"] = "cpu"
            if func is torch.Tensor.type and len(args) == 1:
                return func(*args).replace("torch.", "torch.cuda.")
            return args[0] if func is torch.Tensor.cuda else func(*args, **kwargs)

    stand_ins = {"current_device": lambda: "cpu", "synchronize": lambda *_: None}
    with mock.patch.multiple(torch.cuda, **stand_ins), OnCpu():
        yield


def fairscale(name):
    from fairscale.nn.model_parallel import initialize, layers

    initialize.initialize_model_parallel(2)
    model = torch.nn.Sequential(
        torch.nn.Embedding(256, 16),
        layers.ColumnParallelLinear(16, 64, bias=False, gather_output=False),
        layers.RowParallelLinear(64, 16, bias=False, input_is_parallel=True),
    )
    run, optimizer = otel_train.instrument(model, run_id=name), torch.optim.SGD(model.parameters())
    for step in range(STEPS):
        loss = model(batch(initialize.get_data_parallel_rank(), step)[0]).square().mean()
        loss.backward()
        optimizer.step()
    axes = {"dp": initialize.get_data_parallel_rank(), "tp": initialize.get_model_parallel_rank()}
    result = finish(run, loss=loss.item(), axes=axes)
    initialize.destroy_model_parallel()
    return result


def nanotron(name):
    """Its pipeline engine, gradient accumulator and clipping, around a model of ours."""
    # Its release cannot be imported as it is: its modules import each other in a circle.
    for module in ("nanotron.config", "nanotron.config.config", "nanotron.models"):
        sys.modules[module] = mock.Mock(LoggingArgs=object, NanotronModel=torch.nn.Module)
    from nanotron.optim import clip_grads
    from nanotron.optim.gradient_accumulator import FP32GradientAccumulator
    from nanotron.parallel.parameters import NanotronParameter
    from nanotron.parallel.pipeline_parallel.engine import AllForwardAllBackwardPipelineEngine

    groups = [dist.new_group([rank]) for rank in range(dist.get_world_size())]
    alone = groups[dist.get_rank()]

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.parallel_context = types.SimpleNamespace(
                dp_pg=dist.group.WORLD, tp_pg=alone, pp_pg=alone
            )
            self.embed, self.head = (
                torch.nn.Embedding(256, 16),
                torch.nn.Linear(16, 256, bias=False),
            )
            for module in (self.embed, self.head):
                module.weight = NanotronParameter(module.weight.bfloat16())

        def forward(self, input_ids):
            return {"loss": self.head(self.embed(input_ids)).float().square().mean()}

    with cuda_means_cpu():
        model = Model()
        run, named = otel_train.instrument(model, run_id=name), list(model.named_parameters())
        accumulator = FP32GradientAccumulator(named)
        optimizer = torch.optim.SGD([accumulator.get_parameter_for_optimizer(n) for n, _ in named])
        for step in range(STEPS):
            batches = [{"input_ids": batch(dist.get_rank(), 2 * step + i)[0]} for i in range(2)]
            outputs = AllForwardAllBackwardPipelineEngine().train_batch_iter(
                model, alone, batches, 2, accumulator
            )
            norm = clip_grads.clip_grad_norm(alone, named, 0.1, accumulator)
            optimizer.step()
            accumulator.zero_grad()
    loss = sum(output["loss"] for output in outputs).item()
    return finish(run, loss=loss, norm=norm.item(), axes={"dp": dist.get_rank()})


CASES = {
    "fairscale": fairscale,
    "nanotron": nanotron,
}

if __name__ == "__main__":
    harness.main(CASES)
