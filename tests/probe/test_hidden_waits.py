"""Where a rank waits for others inside a kernel, it has no busy time."""

import contextlib
import sys
import time
import types

import pytest
from torch.distributed import _symmetric_memory

import otel_train
from tests.support.models import Gpt, clean, ids, train


def dispatch_with_deep_ep():
    sys.modules["deep_ep"].Buffer().dispatch()


def run_async_tensor_parallelism():
    with contextlib.suppress(Exception):  # there is no such group, and no device
        _symmetric_memory.get_symm_mem_workspace("0", 1)


@pytest.mark.parametrize(
    ("exchange", "place"),
    [(dispatch_with_deep_ep, "DeepEP"), (run_async_tensor_parallelism, "symmetric memory")],
)
def test_busy_time_goes_once_a_wait_cannot_be_timed(monkeypatch, capfd, exchange, place):
    deep_ep = types.ModuleType("deep_ep")
    deep_ep.Buffer = type("Buffer", (), {"dispatch": lambda self: None})
    monkeypatch.setitem(sys.modules, "deep_ep", deep_ep)
    with otel_train.instrument(model := Gpt()) as run:
        train(model, 3, lambda: time.sleep(0.05) or ids())
        assert clean(run).busy_seconds > 2 * 0.05  # the first step is a part of the start-up
        exchange()
        train(model, 3)
    assert (clean(run).steps, clean(run).busy_seconds) == (6, None)
    (line,) = (line for line in capfd.readouterr().err.splitlines() if "No busy time" in line)
    assert place in line
