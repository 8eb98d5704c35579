"""Memory by part on torch's real allocator, against sizes that are worked out by hand."""

import gc
import time
import weakref

import pytest
import torch

import otel_train
from otel_train.probe.device import parts, selection
from otel_train.probe.layers import kernels
from tests.support.accounts import diagnose
from tests.support.cuda import calls, device_held, settled
from tests.support.memory import (
    ACTIVATION_BYTES,
    BLOCK_BYTES,
    MIB,
    ROWS,
    STATE_BYTES,
    WEIGHT_BYTES,
    WIDTH,
    Stack,
    steps,
)
from tests.support.processes import eventually, run_cases

W = WEIGHT_BYTES


def check(found, parameters, gradients, optimizer, activations=ACTIVATION_BYTES):
    exact = {"parameters": parameters, "gradients": gradients, "optimizer": optimizer}
    assert {part: found[part] for part in exact} == pytest.approx(exact, rel=0.01)
    assert found["activations"] == pytest.approx(activations, rel=0.1)


def parts_of(model, optimizer=None, call=None):
    run = otel_train.instrument(model)
    steps(model if call is None else call, optimizer or torch.optim.AdamW(model.parameters()))
    return settled(run).memory_part_bytes


@pytest.mark.parametrize("fused", [False, True])
def test_a_plain_model(fused):
    model = Stack()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    run = otel_train.instrument(model)
    steps(model, optimizer)
    now = settled(run)
    check(found := now.memory_part_bytes, W, W, 2 * W)
    # The batch has been freed since, and the workspaces of cuBLAS have not.
    other = torch.cuda.memory_allocated() - 3 * W + STATE_BYTES
    assert found["other"] == pytest.approx(other, rel=0.01)
    assert found["cache"] == now.reserved_bytes - now.allocated_bytes


def test_tied_weights_count_once():
    model = Stack()
    model.blocks[1][0].weight = model.blocks[0][0].weight
    check(parts_of(model), W - BLOCK_BYTES, W - BLOCK_BYTES, 2 * (W - BLOCK_BYTES))


def test_only_trained_weights_have_gradients_and_state():
    model = Stack()
    model.blocks[1:].requires_grad_(False)
    check(parts_of(model), W, BLOCK_BYTES, 2 * BLOCK_BYTES)


def test_checkpointing_leaves_the_outputs_of_the_two_halves():
    check(parts_of(Stack(checkpointed=True)), W, W, 2 * W, 2 * STATE_BYTES)


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model():
    check(parts_of(model := Stack(), call=torch.compile(model, backend="eager")), W, W, 2 * W)


def test_master_weights_belong_to_the_optimizer():
    model = Stack().bfloat16()
    masters = [parameter.detach().float().requires_grad_() for parameter in model.parameters()]
    run, optimizer = otel_train.instrument(model), torch.optim.AdamW(masters)
    batch = torch.empty(ROWS, WIDTH, device="cuda", dtype=torch.bfloat16)
    for _ in range(4):
        model(batch).sum().backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad, parameter.grad = parameter.grad.float(), None
        optimizer.step()
        optimizer.zero_grad()
    check(settled(run).memory_part_bytes, W / 2, W, 3 * W, ACTIVATION_BYTES / 2)


class EightBit(torch.optim.Optimizer):
    """Its state is laid out as bitsandbytes lays out that of its 8-bit Adam."""

    def step(self):
        for weight in self.param_groups[0]["params"]:
            if not self.state[weight]:
                for n in (1, 2):
                    self.state[weight][f"state{n}"] = torch.empty_like(weight, dtype=torch.uint8)
                    self.state[weight][f"absmax{n}"] = weight.new_empty(weight.numel() // 256)
                    self.state[weight][f"qmap{n}"] = self.defaults["qmap"]


def test_state_of_eight_bits_counts_at_its_own_size():
    model = Stack()
    optimizer = EightBit(model.parameters(), {"lr": 0.1, "qmap": torch.empty(256, device="cuda")})
    check(parts_of(model, optimizer), W, W, 2 * (W / 4 + W / 256))


def test_forwards_add_up_until_a_backward_frees_them():
    run, optimizer = otel_train.instrument(model := Stack()), torch.optim.SGD(model.parameters())
    batch = torch.empty(ROWS, WIDTH, device="cuda")
    for _ in range(3):
        for _ in range(3):
            (model(batch).sum() + model(batch).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    check(settled(run).memory_part_bytes, W, W, 0, 2 * ACTIVATION_BYTES)


def test_the_parts_follow_a_larger_batch_and_a_new_optimizer(monkeypatch):
    monkeypatch.setattr(selection, "INTERVAL_SECONDS", 0)
    run = otel_train.instrument(model := Stack())
    steps(model, torch.optim.SGD(model.parameters()))
    steps(model, torch.optim.AdamW(model.parameters()), rows=2 * ROWS)
    check(settled(run).memory_part_bytes, W, W, 2 * W, 2 * ACTIVATION_BYTES)


def test_a_steady_run_looks_at_no_tensor_and_none_is_kept(monkeypatch):
    monkeypatch.setattr(selection, "INTERVAL_SECONDS", 0)
    run, optimizer = otel_train.instrument(model := Stack()), torch.optim.SGD(model.parameters())
    steps(model, optimizer)
    monkeypatch.setattr(parts, "holdings", None)
    steps(model, optimizer, 30)
    assert (settled(run).steps, settled(run).memory_growth) == (34, {})
    storages = [weakref.ref(parameter.untyped_storage()) for parameter in model.parameters()]
    del model, optimizer
    gc.collect()
    assert not any(storage() is not None for storage in storages)


@pytest.mark.parametrize("part", ["other", "optimizer"])
def test_growth_is_found_with_its_part_and_the_time_left(caplog, part):
    run, optimizer = otel_train.instrument(model := Stack()), torch.optim.SGD(model.parameters())
    kept, times = [], []
    if part == "optimizer":
        optimizer.state[next(model.parameters())]["history"] = kept

    def leak():
        kept.append(torch.empty(100 * MIB, dtype=torch.uint8, device="cuda"))
        times.append(time.perf_counter())
        time.sleep(0.05)

    torch.cuda.reset_peak_memory_stats()
    steps(model, optimizer, 14, after=leak)
    now, rate = settled(run), 9 * 100 * MIB / (times[-1] - times[-10])
    assert now.memory_growth == {part: pytest.approx(rate, rel=0.5)}
    room = now.capacity_bytes - torch.cuda.max_memory_allocated()
    assert now.memory_seconds_left == {
        part: pytest.approx(room / now.memory_growth[part], rel=0.05)
    }
    assert eventually(lambda: caplog.text.count("is running out of memory")) == 1
    verdict = diagnose([now])
    assert "is running out of memory" in verdict.sentence
    assert ("held by the optimizer's state" in verdict.sentence) == (part == "optimizer")


@pytest.fixture(scope="module")
def wrapped():
    return run_cases("memory_parts", 2, list(SHARES))[0]


# The share of the weights that each of two ranks holds on its device.
SHARES = {
    "ddp": 1,
    "ddp_bucket_views": 1,
    "fsdp1": 0.5,
    "fsdp1_original_parameters": 0.5,
    "fsdp2": 0.5,
    "fsdp2_kept_whole": 0.5,
    "fsdp2_offloaded": 0,
}


@pytest.mark.standin
@pytest.mark.parametrize("name", SHARES)
def test_a_rank_shows_what_it_holds_itself(wrapped, name):
    for now in wrapped[name]:
        own = W * SHARES[name]
        check(now["memory_part_bytes"], own, own, 2 * own)
        assert now["layers_step"] == 4


@pytest.mark.standin
def test_ddps_buckets_and_fsdps_gathered_weights_are_other(wrapped):
    other = {name: ranks[0]["memory_part_bytes"]["other"] for name, ranks in wrapped.items()}
    assert other["ddp"] - other["ddp_bucket_views"] == pytest.approx(W, rel=0.01)
    assert other["fsdp2_kept_whole"] - other["fsdp2"] == pytest.approx(W, rel=0.01)


def cost_of_measuring(model):
    """The kernels and the memory that a measured step takes beyond an ordinary one."""
    run, optimizer = (
        otel_train.instrument(model, layer_stats_every=3),
        torch.optim.SGD(model.parameters()),
    )
    steps(model, optimizer, 4, rows=1, width=model.blocks[0][0].in_features)
    for parameter in model.parameters():
        parameter.grad = torch.empty_like(parameter)
    batch, costs = torch.empty(1, model.blocks[0][0].in_features, device="cuda"), []
    for _ in range(2):
        model(batch).sum().backward()
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        with device_held():
            launches, syncs = calls("kernel"), calls("sync")
            optimizer.step()
            assert calls("sync") == syncs
            costs.append((calls("kernel") - launches, torch.cuda.max_memory_allocated()))
    assert settled(run).layers_step == 6
    return [measured - ordinary for ordinary, measured in zip(*costs, strict=True)]


@pytest.mark.standin
def test_measuring_layers_takes_no_sync_little_memory_and_no_kernel_for_each_tensor():
    shallow, _ = cost_of_measuring(Stack(4, 512))
    deep, memory = cost_of_measuring(Stack(200, 512))
    assert 0 < shallow <= deep <= shallow + 10
    assert 0 < memory < 0.01 * 200 * 4 * 512**2


def test_an_oom_while_measuring_layers_is_none_of_the_scripts(monkeypatch, capfd):
    monkeypatch.setattr(kernels, "checksums", lambda _: torch.empty(2**40, device="cuda"))
    with otel_train.instrument(model := Stack(), layer_stats_every=1) as run:
        steps(model, torch.optim.SGD(model.parameters()), 8)
    now = settled(run)
    assert (now.steps, now.ooms, now.incidents["oom"], now.layers_step) == (8, 0, 0, None)
    assert "No layer statistics at some steps" in capfd.readouterr().err


def test_a_replayed_step_has_its_memory_read_and_no_layers(monkeypatch, capfd):
    monkeypatch.setattr(selection, "INTERVAL_SECONDS", 0)
    model, graph = Stack(), torch.cuda.CUDAGraph()
    optimizer, batch = torch.optim.SGD(model.parameters()), torch.empty(8, WIDTH, device="cuda")
    with otel_train.instrument(model, layer_stats_every=5) as run:
        with torch.cuda.stream(torch.cuda.Stream()):
            steps(model, optimizer, 3, rows=8)
        with torch.cuda.graph(graph):
            model(batch).sum().backward()
            optimizer.step()
        kept = torch.empty(2**30, dtype=torch.uint8, device="cuda")
        for _ in range(4):
            graph.replay()
        now = settled(run)
    assert (now.steps, now.layers_step) == (7, None)
    assert now.memory_part_bytes["other"] > kept.numel()
    assert "No layer statistics: the step runs in a CUDA graph" in capfd.readouterr().err
