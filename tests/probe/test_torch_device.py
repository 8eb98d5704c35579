"""The real device class over torch.cuda, with only torch's bindings to the driver replaced."""

import inspect
import re
import types
from pathlib import Path

import pytest
import torch

import otel_train
from otel_train.probe.device.backend import allocator_statistics, open_device
from otel_train.probe.hooks import allocator
from tests.support.models import Gpt, clean, needs_torch, train

TORCH = Path(torch.__file__).parent


def test_every_key_that_we_read_is_one_that_torch_documents():
    documented = torch.cuda.memory_stats.__doc__
    for kind in ("allocated_bytes", "reserved_bytes", "active_bytes"):
        assert f'"{kind}.{{all,large_pool,small_pool}}.{{current,peak,' in documented
        assert f'"{kind}.{{all,' in torch.xpu.memory_stats.__doc__
    assert all(f'"{key}"' in documented for key in ("num_ooms", "num_alloc_retries"))


def test_every_reset_ends_in_a_binding_that_we_wrap():
    needs_torch("2.9", "torch.accelerator.memory")
    sources = "".join(
        inspect.getsource(m.memory) for m in (torch.cuda, torch.xpu, torch.accelerator)
    )
    used = {
        name for name in re.findall(r"torch\._C\.(\w+_reset\w+)", sources) if "Host" not in name
    }
    assert used == {*allocator.PEAK_RESETS, *allocator.COUNT_RESETS}


@pytest.mark.parametrize("module", [torch.cuda, torch.xpu])
def test_every_call_that_we_make_exists(module):
    for name in (
        "get_device_properties",
        "current_stream",
        "memory_stats_as_nested_dict",
        "device",
    ):
        inspect.signature(getattr(module, name)).bind("a device")
    assert {"record", "query", "elapsed_time", "event_id"} <= set(vars(torch.Event))
    assert {"record", "wait", "synchronize"} <= set(vars(module.Event))


def test_device_properties_and_graphs_have_what_we_use():
    stubs = (TORCH / "_C" / "__init__.pyi").read_text()
    properties = stubs.partition("class _CudaDeviceProperties:")[2].partition("\nclass ")[0]
    assert all(f"    {name}:" in properties for name in ("name", "total_memory", "uuid"))
    assert {"capture_begin", "capture_end", "replay"} <= set(vars(torch.cuda.CUDAGraph))


@pytest.mark.parametrize(
    ("backend", "hip", "uuid", "ooms"),
    [
        ("native", None, "GPU-1234", 0),
        ("cudaMallocAsync", None, "GPU-1234", None),
        ("native", "7.0", "1234", 0),
    ],
)
def test_the_allocator_backend_and_rocm(monkeypatch, backend, hip, uuid, ooms):
    asked = []
    card = types.SimpleNamespace(name="card", total_memory=1, uuid="1234", multi_processor_count=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda.memory, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.version, "hip", hip)
    bindings = {
        "_cuda_memoryStats": lambda index: asked.append(index) or {"num_ooms": 0},
        "_cuda_getAllocatorBackend": lambda: backend,
    }
    for name, binding in bindings.items():
        monkeypatch.setattr(torch._C, name, binding, raising=False)
    device = open_device(torch.device("cuda", 3))
    assert (device.uuid, allocator_statistics(device.place).get("num_ooms"), asked) == (
        uuid,
        ooms,
        [3],
    )


def test_cuda_is_not_touched_while_the_model_is_elsewhere(monkeypatch):
    touched = []
    model = Gpt()
    train(model)
    for name in ("_lazy_init", "current_device", "get_device_properties", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: touched.append(name))
    with otel_train.instrument(model) as run:
        train(model, 2)
    assert (touched, clean(run).steps) == ([], 2)
