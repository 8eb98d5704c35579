"""Which axis a wait is put on, with this process as one rank of eight.

tests/probe/test_layouts.py has real ranks, and tests/cuda/test_timing.py has side streams.
"""

import contextlib
import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import otel_train
from tests.support.models import (
    Gpt,
    clean,
    ids,
    loss_of,
    pretended_ddp,
    pretended_world,
    sgd,
    train,
)

ME = 5
# The ranks along each axis through this one, in a grid of pp 2 x dp 2 x tp 2.
PP, DP, TP = [1, 5], [5, 7], [4, 5]


@pytest.fixture
def world():
    with pretended_world(ME, 8):
        yield


def group_of(ranks, description=None):
    return dist.new_group(ranks, group_desc=description)


def axes_of(action, parallel):
    with otel_train.instrument(model := torch.nn.Linear(2, 2), parallel=parallel) as run:
        train(model, 3, lambda: (action(), torch.ones(2, 2))[1])
    return set(clean(run).wait_seconds)


def wait_for(work):
    """A pretended work has a method of its own, where a real one has this."""
    dist.Work.wait(work)


def blocking(group):
    dist.all_reduce(torch.ones(2), group=group)


def all_to_all(group):
    dist.all_to_all_single(torch.ones(8), torch.ones(8), group=group)


def later(group):
    work = dist.all_reduce(torch.ones(2), group=group, async_op=True)
    blocking(group_of([ME]))
    wait_for(work)


def exchange(group):
    peer = next((rank for rank in dist.get_process_group_ranks(group) if rank != ME), ME)
    operations = [dist.P2POp(op, torch.ones(2), peer, group) for op in (dist.isend, dist.irecv)]
    for work in dist.batch_isend_irecv(operations):
        wait_for(work)


def on_backend(group):
    wait_for(group._get_backend(torch.device("cpu")).allreduce([torch.ones(2)]))


def view_of_result(group):
    functional.all_reduce(torch.ones(2), "sum", group).view(1, 2).sum()


def coalesced_results(group):
    for tensor in functional.all_reduce_coalesced([torch.ones(2), torch.ones(3)], "sum", group):
        functional.wait_tensor(tensor)


def as_inductor_does(group):
    operators = torch.ops._c10d_functional
    operators.all_reduce_.default(buffer := torch.ones(2), "sum", group.group_name)
    operators.wait_tensor.default(buffer)


@pytest.mark.parametrize(
    "wait",
    [blocking, later, exchange, on_backend, view_of_result, coalesced_results, as_inductor_does],
)
def test_each_way_of_waiting_has_its_groups_axis_and_one_rank_waits_for_nobody(world, wait):
    parallel = {"pp": group_of(PP), "dp": group_of(DP), "tp": group_of(TP)}
    for ranks, axes in ((PP, {"pp"}), (DP, {"dp"}), (TP, {"tp"}), ([ME], set())):
        group = group_of(ranks)
        assert axes_of(lambda group=group: wait(group), parallel) == axes


GRID = {"pp": PP, "dp": DP, "tp": TP}
CONTEXT = {"dp": [1, 3, 5, 7], "cp": [4, 5]}
EXPERTS = {"dp": [1, 3, 5, 7], "tp": TP, "ep": [1, 3, 5, 7]}
EVERYONE = list(range(8))


@pytest.mark.parametrize(
    ("given", "ranks", "description", "wait", "axis"),
    [
        (GRID, EVERYONE, None, blocking, "other"),
        (GRID, [0, 1, 4, 5], None, blocking, "other"),
        (GRID, DP, "mesh_model", blocking, "dp"),
        ({"pp": [1, 3, 5, 7], "tp": TP}, [1, 5], None, blocking, "pp"),
        (CONTEXT, EVERYONE, None, blocking, "dp"),
        (CONTEXT, [4, 5], None, all_to_all, "cp"),
        ({"cp": EVERYONE}, EVERYONE, "mesh_dp_shard_cp", blocking, "dp"),
        (EXPERTS, [1, 3, 5, 7], None, blocking, "dp"),
        (EXPERTS, [1, 3, 5, 7], None, all_to_all, "ep"),
        (EXPERTS, [1, 3, 5, 7], "mesh_ep", blocking, "ep"),
        (EXPERTS | {"ep": [5, 7]}, [5, 7], None, blocking, "ep"),
        (EXPERTS | {"ep": TP}, TP, "mesh_tp", all_to_all, "tp"),
        # Where an axis is given as its rank and size.
        ({"dp": (5, 8)}, TP, None, blocking, "dp"),
        ({"dp": (2, 4), "tp": TP}, [1, 3, 5, 7], None, blocking, "dp"),
        ({"dp": [1, 3, 5, 7], "tp": (1, 2)}, TP, None, blocking, "tp"),
        ({"dp": (2, 4), "tp": (1, 2)}, [1, 3, 5, 7], None, blocking, "dp"),
        ({"dp": (2, 4), "tp": (1, 2)}, TP, None, blocking, "other"),
        ({"pp": (1, 2), "dp": (0, 2), "tp": (1, 2)}, PP, None, blocking, "other"),
        ({"dp": (5, 8), "ep": (1, 2)}, TP, None, all_to_all, "ep"),
    ],
)
def test_a_group_is_placed_by_its_ranks(world, given, ranks, description, wait, axis):
    parallel = {name: group_of(v) if isinstance(v, list) else v for name, v in given.items()}
    group = group_of(ranks, description)
    assert axes_of(lambda: wait(group), parallel) == {axis}


@pytest.mark.parametrize(("peer", "axis"), [(1, "pp"), (4, "tp"), (0, "other")])
def test_a_send_through_the_default_group_is_placed_by_its_peer(world, peer, axis):
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
    assert axes_of(lambda: wait_for(dist.isend(torch.ones(2), peer)), mesh) == {axis}


def test_a_wait_for_a_tensor_that_no_collective_writes_is_none(world):
    assert axes_of(lambda: functional.wait_tensor(torch.ones(2)), {"dp": (ME, 8)}) == set()


def test_no_work_or_destroyed_group_is_kept_alive(world):
    with otel_train.instrument(Gpt()):
        work = dist.all_reduce(torch.ones(2), group=(group := group_of(TP)), async_op=True)
        references = weakref.ref(work), weakref.ref(group)
        dist.destroy_process_group(group)
        del work, group
        gc.collect()
        assert [reference() for reference in references] == [None, None]


def steps_of(run, monkeypatch):
    steps, totals = [], run._monitor._aggregator.steps
    fold = totals.add
    monkeypatch.setattr(totals, "add", lambda step: steps.append(step) or fold(step))
    return steps


@pytest.mark.parametrize(
    ("ranks", "unsynced", "reductions"), [(2, 0, 3), (2, 2, 1), (1, 0, 0)], ids=str
)
@pytest.mark.parametrize("compiles", [False, True])
def test_ddps_reductions_are_counted(monkeypatch, ranks, unsynced, reductions, compiles):
    with pretended_world(0, ranks):
        ddp, other = (pretended_ddp(torch.nn.Linear(2, 2)) for _ in range(2))
        model = torch.compile(ddp, backend="eager") if compiles else ddp
        with otel_train.instrument(model) as run:
            steps, optimizer, batch = steps_of(run, monkeypatch), sgd(model), torch.ones(2, 2)
            for _ in range(10):
                for index in range(3):
                    with ddp.no_sync() if index < unsynced else contextlib.nullcontext():
                        loss_of(model(batch)).backward()
                with torch.no_grad():
                    model(batch)
                loss_of(other(batch)).backward()
                optimizer.step()
    assert [step.reductions for step in steps] == [reductions] * 10
    assert set(clean(run).wait_seconds) == ({"dp"} if ranks > 1 else set())


def test_ddp_waits_for_its_all_reduce_and_not_in_a_backward_that_has_none():
    def later_work(_):
        torch.autograd.Variable._execution_engine.queue_callback(lambda: sleep("own", 0.03))

    def sleep(kind, seconds):
        began = time.perf_counter()
        time.sleep(seconds)
        slept[kind] += time.perf_counter() - began

    def slow_peer(_, bucket):
        def arrive():
            sleep("peer", 0.02)
            future.set_result(bucket.buffer())

        future = torch.futures.Future()
        torch.autograd.Variable._execution_engine.queue_callback(arrive)
        return future

    with pretended_world(0, 2):
        model, slept = DistributedDataParallel(Gpt(layers=1)), {"own": 0.0, "peer": 0.0}
        model.register_comm_hook(None, slow_peer)
        with otel_train.instrument(model) as run:
            train(model)
            slept.update(own=0.0, peer=0.0)
            for _ in range(3):
                with model.no_sync():
                    (output := model(ids())).register_hook(later_work)
                    loss_of(output).backward()
                train(model)
    now = clean(run)
    assert now.wait_seconds["dp"] > slept["peer"] > 0.06
    assert now.part_seconds["compute"] > slept["own"] > 0.09
