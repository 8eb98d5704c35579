"""Trains the demo's transformer for 10 steps of 2 x 32 tokens under each parallel layout."""

import functools
from unittest import mock

import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch.distributed import pipelining
from torch.distributed._functional_collectives import all_gather_tensor_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

import otel_train
from otel_train.demo.model import Block, ByteTransformer, next_byte_loss
from tests.jobs import harness
from tests.support.models import model_t

STEPS = 10
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def two_blocks():
    """Only the pipelines need all four."""
    model = ByteTransformer()
    del model.blocks[2:]
    return model


def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def shard(model, mesh):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def split(model, mesh):
    plan = {name: ColwiseParallel() for name in ("query", "key", "value", "up")}
    for block in model.blocks:
        parallelize_module(
            block, mesh, {**plan, "out": RowwiseParallel(), "down": RowwiseParallel()}
        )
    return model


def batch(dp_rank, step, rows=2):
    generator = torch.Generator().manual_seed(100 * dp_rank + step)
    text = torch.randint(256, (rows, 33), generator=generator)
    return text[:, :-1], text[:, 1:]


def collectives():
    return sum(g._get_sequence_number_for_group() for g in dist.distributed_c10d._world.pg_map)


def loop(model, run, dp_rank, clip=None, columns=slice(None)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    norm = None
    for step in range(STEPS):
        inputs, targets = batch(dp_rank, step)
        loss = next_byte_loss(model(inputs[:, columns]), targets[:, columns])
        loss.backward()
        norm = clip and clip()
        optimizer.step()
        optimizer.zero_grad()
    return finish(run, loss=loss.item(), norm=norm)


def finish(run, **own):
    if run is None:
        return own
    run.close()
    return {**own, "snapshot": vars(run.snapshot())}


@case
def ddp(name):
    model = DistributedDataParallel(two_blocks())
    return loop(model, otel_train.instrument(model, run_id=name), dist.get_rank())


@case
def ddp_wrapped_afterwards(name):
    model = two_blocks()
    run = otel_train.instrument(model, run_id=name)
    return loop(DistributedDataParallel(model), run, dist.get_rank())


def fsdp1(name, **options):
    model = two_blocks()
    run = otel_train.instrument(model, run_id=name)
    policy, cpu = ModuleWrapPolicy([Block]), torch.device("cpu")
    model = FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, **options)
    return loop(model, run, dist.get_rank(), lambda: model.clip_grad_norm_(0.1).item())


CASES["fsdp1"] = fsdp1
CASES["fsdp1_original_parameters"] = functools.partial(fsdp1, use_orig_params=True)


@case
def fsdp2_on_an_axis_named_model(name):
    model = shard(two_blocks(), mesh_of(model=4))

    def clip():
        return torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).full_tensor().item()

    return loop(model, otel_train.instrument(model, run_id=name), dist.get_rank(), clip)


@case
def hsdp(name):
    model = two_blocks()
    run = otel_train.instrument(model, run_id=name)
    return loop(shard(model, mesh_of(dp_replicate=2, dp_shard=2)), run, dist.get_rank())


@case
def dp2_tp2(name):
    mesh = mesh_of(data=2, tensor=2)
    model = shard(split(two_blocks(), mesh["tensor"]), mesh["data"])
    return loop(model, otel_train.instrument(model, run_id=name), dist.get_rank() // 2)


@case
def tp2_dp2_given_as_a_mesh(name):
    mesh = mesh_of(tp=2, dp=2)
    model = split(two_blocks(), mesh["tp"])
    return loop(
        model, otel_train.instrument(model, run_id=name, parallel=mesh), dist.get_rank() % 2
    )


@case
def dp2_tp2_given_as_groups_and_pairs(name):
    model, rank = two_blocks(), dist.get_rank()
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    parallel = {"dp": (rank // 2, 2), "tp": groups[rank // 2]}
    return loop(model, otel_train.instrument(model, run_id=name, parallel=parallel), rank // 2)


@case
def nothing_to_go_by(name):
    model = two_blocks()
    return loop(model, otel_train.instrument(model, run_id=name), dist.get_rank())


@case
def an_axis_of_unknown_role(name):
    mesh = mesh_of(dp=2, mystery=2)
    model = shard(two_blocks(), mesh["dp"])
    return loop(model, otel_train.instrument(model, run_id=name), dist.get_rank() // 2)


def sequence_parallel(model, mesh):
    """Norms and residuals on a slice of the sequence. The input must be cut up already."""
    gathered, scattered = {"input_layouts": Shard(1)}, {"output_layouts": Shard(1)}
    plan = {name: ColwiseParallel(**gathered) for name in ("query", "key", "value", "up")}
    plan |= {name: RowwiseParallel(**scattered) for name in ("out", "down")}
    plan |= {
        name: SequenceParallel(use_local_output=True) for name in ("attention_norm", "mlp_norm")
    }
    for block in model.blocks:
        parallelize_module(block, mesh, plan)
    if model.tokens is not None:
        cut = PrepareModuleInput(
            input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
        )
        parallelize_module(model.blocks[0], mesh, cut)
    if model.head is not None:
        join = PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate(), use_local_output=True
        )
        parallelize_module(model.head, mesh, join)
    return model


@case
def dp2_sequence_parallel2(name):
    mesh = mesh_of(dp=2, sp=2)
    model = sequence_parallel(two_blocks(), mesh["sp"])
    return loop(model, otel_train.instrument(model, run_id=name), dist.get_rank() // 2)


@case
def dp2_cp2(name):
    """Each rank holds half of each row, and attends to keys gathered from both halves."""
    mesh, rank = mesh_of(dp_shard=2, cp=2), dist.get_rank()
    model = shard(two_blocks(), mesh["dp_shard", "cp"]._flatten("dp_shard_cp"))
    attend = functional.scaled_dot_product_attention

    def across(query, *others, **_):
        key, value = (all_gather_tensor_autograd(t.contiguous(), 2, mesh["cp"]) for t in others)
        return attend(query, key, value)

    half = slice(16 * (rank % 2), 16 * (rank % 2) + 16)
    with mock.patch.object(functional, "scaled_dot_product_attention", across):
        return loop(model, otel_train.instrument(model, run_id=name), rank // 2, columns=half)


@case
def summed_gradients(name):
    """As in torchtitan: a rank's summed loss over the job's tokens. Checked on one rank."""
    model = shard(two_blocks(), mesh_of(dp=4))
    for module in (*model.blocks, model):
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    run, optimizer = (
        otel_train.instrument(model, run_id=name),
        torch.optim.SGD(model.parameters(), lr=0),
    )
    inputs, targets = batch(0, 0, rows=8)
    own = slice(2 * dist.get_rank(), 2 * dist.get_rank() + 2)
    (next_byte_loss(model(inputs[own]), targets[own]) * 64 / 256).backward()
    optimizer.step()
    torch.manual_seed(0)
    whole = next_byte_loss(two_blocks()(inputs), targets).item()
    return finish(run, loss=whole)


@case
def experts(name):
    """Two experts on each rank of a pair, with tokens sent to them and back."""
    mesh = mesh_of(dp=2, ep=2)
    model = model_t("mixtral", num_local_experts=4, num_experts_per_tok=2)
    for layer in model.model.layers:
        layer.mlp.experts = SpreadExperts(layer.mlp.experts, mesh["ep"])
    run, optimizer = (
        otel_train.instrument(model, run_id=name),
        torch.optim.SGD(model.parameters(), foreach=False),
    )
    for step in range(STEPS):
        inputs, _ = batch(dist.get_rank(), step)
        model(inputs, labels=inputs).loss.backward()
        optimizer.step()
    return finish(run)


class SpreadExperts(torch.nn.Module):
    def __init__(self, experts, mesh):
        super().__init__()
        self.group = mesh.get_group()
        self.up = torch.nn.Parameter(distribute_tensor(experts.gate_up_proj.data, mesh, [Shard(0)]))
        self.down = torch.nn.Parameter(distribute_tensor(experts.down_proj.data, mesh, [Shard(0)]))

    def forward(self, states, chosen, weights):
        order = (chosen.flatten() // 2).argsort(stable=True)
        sent, received = (
            (chosen.flatten() // 2).bincount(minlength=2),
            torch.zeros(2, dtype=torch.long),
        )
        dist.all_to_all_single(received, sent, group=self.group)

        def exchange(rows, incoming, outgoing):
            space = rows.new_empty(int(incoming.sum()), *rows.shape[1:])
            return all_to_all_single(space, rows, incoming.tolist(), outgoing.tolist(), self.group)

        rows = exchange(states[order // 2], received, sent)
        local = exchange(chosen.flatten()[order] % 2, received, sent)
        results = torch.zeros_like(rows)
        for expert in range(2):
            gate, up = (rows[local == expert] @ self.up.to_local()[expert].T).chunk(2, -1)
            results[local == expert] = (functional.silu(gate) * up) @ self.down.to_local()[expert].T
        weighted = exchange(results, sent, received) * weights.flatten()[order, None]
        return torch.zeros_like(states).index_add(0, order // 2, weighted)


def pipeline(name, schedule_class, places=((0,), (1,)), sizes=None, prepare=None):
    """The last of two stages is the heavier: it has three of the four blocks."""
    mesh = mesh_of(**(sizes or {"dp": 2, "pp": 2}))
    count, modules, stages = sum(map(len, places)), [], []
    for index in places[mesh["pp"].get_local_rank()]:
        module = ByteTransformer(index, count)
        if count == 2:
            module.blocks = torch.nn.ModuleList(Block() for _ in range(3 if index else 1))
        modules.append((prepare or (lambda m, mesh: shard(m, mesh["dp"])))(module, mesh))
        stages.append(
            PipelineStage(
                modules[-1], index, count, torch.device("cpu"), group=mesh["pp"].get_group()
            )
        )
    run = otel_train.instrument(modules, run_id=name)
    schedule = schedule_class(stages if len(stages) > 1 else stages[0], 2, loss_fn=next_byte_loss)
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.1, foreach=False) for module in modules]
    for step in range(STEPS):
        inputs, targets = batch(mesh["dp"].get_local_rank(), step)
        inputs, losses = [inputs.contiguous()] * any(stage.is_first for stage in stages), []
        target = targets if any(stage.is_last for stage in stages) else None
        # torch cannot evaluate under ZBV, or at all before 2.9.
        if step == 5 and name != "zbv" and hasattr(schedule, "eval"):
            schedule.eval(*inputs, target=target)
        schedule.step(*inputs, target=target, losses=losses)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return finish(run, loss=torch.stack(losses).mean().item() if losses else None)


CASES["gpipe"] = functools.partial(pipeline, schedule_class=pipelining.ScheduleGPipe)
CASES["1f1b"] = functools.partial(pipeline, schedule_class=pipelining.Schedule1F1B)
CASES["interleaved"] = functools.partial(
    pipeline, schedule_class=pipelining.ScheduleInterleaved1F1B, places=((0, 2), (1, 3))
)
CASES["zbv"] = functools.partial(
    pipeline, schedule_class=pipelining.ScheduleZBVZeroBubble, places=((0, 3), (1, 2))
)
CASES["pp2_sequence_parallel2"] = functools.partial(
    CASES["gpipe"],
    sizes={"dp": 1, "pp": 2, "tp": 2},
    prepare=lambda m, mesh: sequence_parallel(m, mesh["tp"]),
)
CASES["dp2_pp2_tp2"] = functools.partial(
    CASES["1f1b"],
    sizes={"pp": 2, "dp": 2, "tp": 2},
    prepare=lambda m, mesh: shard(split(m, mesh["tp"]), mesh["dp"]),
)


@case
def fsdp1_hybrid(name):
    options = {"sharding_strategy": ShardingStrategy.HYBRID_SHARD}
    return fsdp1(name, device_mesh=mesh_of(outer=2, inner=2), **options)


@case
def tp4_on_an_unnamed_mesh(name):
    model = split(two_blocks(), init_device_mesh("cpu", (4,)))
    return loop(model, otel_train.instrument(model, run_id=name), 0)


@case
def dp2_tp2_with_compiled_blocks(name):
    mesh = mesh_of(dp=2, tp=2)
    model = split(two_blocks(), mesh["tp"])
    for block in model.blocks:
        block.compile(backend="eager", fullgraph=True)
    run = otel_train.instrument(shard(model, mesh["dp"]), run_id=name)
    return loop(model, run, dist.get_rank() // 2)


@case
def compiled_ddp(name):
    model = torch.compile(DistributedDataParallel(two_blocks()), backend="eager")
    return loop(model, otel_train.instrument(model, run_id=name), dist.get_rank())


@case
def pp4_cut_by_the_tracer(name):
    """The whole model is instrumented, and the default group is the pipeline."""
    model, rank = ByteTransformer(), dist.get_rank()
    run = otel_train.instrument(model, run_id=name)
    cuts = {f"blocks.{index}": pipelining.SplitPoint.BEGINNING for index in (1, 2, 3)}
    pipe = pipelining.pipeline(model, (batch(0, 0, 1)[0].contiguous(),), split_spec=cuts)
    stage = pipe.build_stage(rank, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=next_byte_loss)
    optimizer = torch.optim.SGD(stage.submod.parameters(), lr=0.1)
    for step in range(STEPS):
        (inputs, targets), losses = batch(0, step), []
        given = [inputs.contiguous()] * stage.is_first
        schedule.step(*given, target=targets if stage.is_last else None, losses=losses)
        optimizer.step()
        optimizer.zero_grad()
    return finish(run, loss=torch.stack(losses).mean().item() if losses else None)


class Vit(torch.nn.Module):
    """Four layers over the 16 patches of an 8 x 8 image. A stage sets the others' to None."""

    def __init__(self):
        super().__init__()
        self.patch_embed = torch.nn.Conv2d(3, 8, 2, stride=2)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(4))

    def forward(self, states):
        if self.patch_embed is not None:
            states = self.patch_embed(states).flatten(2).transpose(1, 2).contiguous()
        for layer in self.layers:
            states = layer(states)
        return states


def vision_pipeline(name, is_traced):
    model, rank, images = Vit(), dist.get_rank(), torch.ones(2, 3, 8, 8)
    if is_traced:
        cuts = {f"layers.{index}": pipelining.SplitPoint.BEGINNING for index in (1, 2, 3)}
        pipe = pipelining.pipeline(model, (images[:1],), split_spec=cuts)
        stage = pipe.build_stage(rank, torch.device("cpu"))
    else:
        model.layers = model.layers[rank : rank + 1]
        if rank:
            model.patch_embed = None
        stage = PipelineStage(model, rank, 4, torch.device("cpu"))
    run = otel_train.instrument(stage.submod, run_id=name)
    schedule = pipelining.ScheduleGPipe(stage, 2, loss_fn=functional.mse_loss)
    optimizer = torch.optim.SGD(stage.submod.parameters(), lr=0.1)
    for _ in range(STEPS):
        given = [images] if stage.is_first else []
        schedule.step(*given, target=torch.ones(2, 16, 8) if stage.is_last else None)
        optimizer.step()
        optimizer.zero_grad()
    return finish(run)


CASES["vision_cut_by_hand"] = functools.partial(vision_pipeline, is_traced=False)
CASES["vision_cut_by_the_tracer"] = functools.partial(vision_pipeline, is_traced=True)


@case
def with_and_without(name):
    """Collectives, graphs, breaks and the last loss under each wrapper, without us and with us."""
    mesh, found = mesh_of(dp=2, tp=2), []

    def compiled_blocks(model, backend):
        split(model, mesh["tp"]).blocks[0].compile(backend=backend)
        return shard(model, mesh["dp"])

    for wrap in (
        lambda model, _: DistributedDataParallel(model),
        lambda model, backend: torch.compile(DistributedDataParallel(model), backend=backend),
        compiled_blocks,
    ):
        found.append([])
        for instrumented in (False, True):
            torch.manual_seed(0)
            torch._dynamo.reset()
            counters.clear()
            before, backend, model = collectives(), CompileCounter(), ByteTransformer()
            del model.blocks[1:]
            model = wrap(model, backend)
            run = otel_train.instrument(model, run_id=name) if instrumented else None
            loss = loop(model, run, dist.get_rank() // 2)["loss"]
            compiled = backend.frame_count, sum(counters["graph_break"].values())
            found[-1].append((collectives() - before, compiled, loss))
    return found


if __name__ == "__main__":
    harness.let_threads_finish_their_turn()
    harness.main(CASES)
