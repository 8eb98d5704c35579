"""Memory, OOMs and retries, from torch's real allocator."""

import contextlib
import ctypes
import pickle
import threading
import time

import pytest
import torch

import otel_train
from otel_train.probe.device import memory
from tests.support.accounts import diagnose
from tests.support.cuda import Net, settled, standin, train
from tests.support.models import clean

MIB = 2**20


def allocate(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def run_out():
    allocate(2 * torch.cuda.mem_get_info()[1])


def run_out_and_go_on():
    with pytest.raises(torch.OutOfMemoryError) as caught:
        run_out()
    return caught.value


def count(name):
    return torch.cuda.memory_stats().get(name, 0)


def test_memory_is_read_as_a_forward_ends():
    model, kept, seen = Net().cuda(), [], []
    model.head.register_forward_hook(lambda *_: kept.append(allocate(500 * MIB)))
    model.register_forward_hook(lambda *_: seen.append(torch.cuda.memory_stats()))
    model.head.weight.register_hook(lambda _: kept.clear())
    run = otel_train.instrument(model)
    train(model, 3)
    now, own, card = settled(run), torch.cuda.memory_stats(), torch.cuda.get_device_properties(0)
    levels = [(s["allocated_bytes.all.current"], s["reserved_bytes.all.current"]) for s in seen]
    assert (now.allocated_bytes, now.reserved_bytes) in levels
    peaks = [own[f"{kind}_bytes.all.peak"] for kind in ("allocated", "active", "reserved")]
    assert [now.peak_allocated_bytes, now.peak_active_bytes, now.peak_reserved_bytes] == peaks
    assert (now.capacity_bytes, now.ooms, now.alloc_retries) == (card.total_memory, 0, 0)
    assert now.info["device"] == card.name
    assert now.info["gpu_uuid"].endswith(str(card.uuid))


def test_peaks_equal_torchs_own_even_with_a_reset_at_each_step():
    model, peaks = Net().cuda(), []
    torch.cuda.reset_peak_memory_stats()
    with otel_train.instrument(model) as run:
        for step in range(10):
            train(model)
            allocate(900 * MIB if step == 7 else 1)
            peaks.append((torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))
            torch.cuda.reset_peak_memory_stats()
    now, highest = clean(run), tuple(map(max, zip(*peaks, strict=True)))
    assert (now.peak_allocated_bytes, now.peak_reserved_bytes) == highest


def test_statistics_are_read_about_once_a_second_and_never_by_a_thread_of_ours(monkeypatch):
    threads, read = [], memory.allocator_statistics

    def noting(device):
        threads.append(threading.current_thread())
        return read(device)

    run = otel_train.instrument(model := Net(layers=1).cuda())
    monkeypatch.setattr(memory, "allocator_statistics", noting)
    started = time.perf_counter()
    train(model, 200)
    assert 1 <= len(threads) <= 12 + 2 * (time.perf_counter() - started)
    time.sleep(3)
    assert (set(threads), settled(run).steps) == ({threading.current_thread()}, 200)


def test_a_caught_oom_and_a_retry_are_counted_with_one_warning_that_has_the_figures(caplog):
    model, retries = Net().cuda(), count("num_alloc_retries")
    with otel_train.instrument(model) as run:
        train(model)
        held = allocate(1024 * MIB)
        run_out_and_go_on()
        train(model)
    assert (clean(run).ooms, held.numel()) == (1, 2**30)
    assert clean(run).alloc_retries == count("num_alloc_retries") - retries > 0
    (warning,) = [message for message in caplog.messages if "out of memory" in message]
    assert "the script caught it" in warning and " asked for " in warning


def test_counts_survive_a_reset_that_falls_between_two_readings():
    model, retries = Net().cuda(), 0
    run_out_and_go_on()
    retries -= count("num_alloc_retries")
    with otel_train.instrument(model) as run:
        train(model)
        for times in (2, 3, 1):
            for _ in range(times):
                run_out_and_go_on()
            retries += count("num_alloc_retries")
            torch.cuda.reset_accumulated_memory_stats()
    assert (clean(run).ooms, clean(run).alloc_retries) == (6, retries)


def test_ooms_from_before_the_call_and_copies_of_an_error_are_not_counted(caplog):
    model, error = Net().cuda(), run_out_and_go_on()
    with otel_train.instrument(model) as run:
        train(model)
        pickle.loads(pickle.dumps(error))
    assert (clean(run).ooms, clean(run).alloc_retries) == (0, 0)
    assert "memory" not in caplog.text


@pytest.mark.standin
def test_an_oom_that_cudnn_catches_is_none_of_the_scripts():
    model, before = torch.nn.Conv2d(3, 4, 3).cuda(), count("num_ooms")
    standin().standin_set_convolution_workspace(ctypes.c_size_t(2**36))
    try:
        with pytest.raises(ValueError), otel_train.instrument(model) as run:
            train(model, 3, torch.zeros(2, 3, 9, 9, device="cuda"))
            raise ValueError
    finally:
        standin().standin_set_convolution_workspace(ctypes.c_size_t(0))
    assert count("num_ooms") > before
    assert (clean(run).steps, clean(run).ooms, clean(run).incident["kind"]) == (3, 0, "crash")


def test_a_caught_oom_is_not_blamed_for_a_later_crash():
    with pytest.raises(ValueError), otel_train.instrument(model := Net().cuda()) as run:
        run_out_and_go_on()
        train(model)
        raise ValueError
    assert clean(run).ooms == 1
    assert " failed, after step " in diagnose([run.snapshot()]).sentence


@pytest.mark.parametrize(
    "fail",
    [
        run_out,
        lambda: exec("raise torch.OutOfMemoryError"),
        lambda: exec("raise torch.AcceleratorError('CUDA error: out of memory')"),
        lambda: exec("raise RuntimeError('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling')"),
    ],
    ids=["the allocator's", "the script's own", "the driver's", "cuBLAS's"],
)
def test_a_fatal_oom_counts_once(fail):
    with pytest.raises(RuntimeError), otel_train.instrument(model := Net().cuda()) as run:
        train(model)
        fail()
    assert (run.snapshot().state, run.snapshot().ooms) == ("failed", 1)
    assert "failed after running out of memory, " in diagnose([run.snapshot()]).sentence


def test_a_fatal_oom_counts_even_if_the_allocator_cannot_be_read(monkeypatch):
    with pytest.raises(RuntimeError), otel_train.instrument(model := Net().cuda()) as run:
        train(model)
        monkeypatch.setattr(memory, "allocator_statistics", lambda _: 1 / 0)
        run_out()
    assert (run.snapshot().state, run.snapshot().ooms) == ("failed", 1)


@pytest.mark.standin
def test_a_caught_error_of_the_driver_is_an_oom():
    with otel_train.instrument(model := Net().cuda()) as run:
        train(model)
        with contextlib.suppress(torch.AcceleratorError):
            standin().standin_fail_once(2)
            torch.ones(1, device="cuda")
        train(model)
    assert (clean(run).steps, clean(run).ooms) == (2, 1)


def test_an_oom_while_the_model_moves_to_the_device_is_counted():
    run = otel_train.instrument(Net())
    run_out_and_go_on()
    assert (clean(run).ooms, clean(run).capacity_bytes > 0) == (1, True)
