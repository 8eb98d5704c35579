import gc
from collections import defaultdict

import pytest
import torch

from tests.support import cuda
from tests.support.models import pretended_world


def pytest_runtest_setup(item):
    if item.get_closest_marker("standin") and not cuda.ON_STANDIN:
        pytest.skip("needs the stand-in's controls, or a card for each rank")
    if item.get_closest_marker("real_card") and cuda.ON_STANDIN:
        pytest.skip("needs computed values or real speed")


@pytest.fixture(autouse=True)
def _idle_device():
    if not cuda.ON_STANDIN:
        cuda.gpu_work(0)  # which measures the card's clock the first time
    yield
    torch.cuda.synchronize()
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session", autouse=True)
def contexts(tmp_path_factory):
    """Gives the devices on which each process that a test has started has made a context."""
    (path := tmp_path_factory.mktemp("standin") / "contexts").touch()

    def take():
        devices = defaultdict(set)
        for pid, device in map(str.split, path.read_text().splitlines()):
            devices[int(pid)].add(int(device))
        return devices

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STANDIN_CONTEXTS", str(path))
        yield take


_blamed = set()


@pytest.fixture(autouse=True)
def _a_rank_on_another_device_leaves_no_context_on_gpu_0(contexts):
    yield
    found = {pid for pid, devices in contexts().items() if 0 in devices and len(devices) > 1}
    new = found - _blamed
    _blamed.update(found)
    assert not new, "a process on another device has made a context on GPU 0"


@pytest.fixture
def group():
    with cuda.one_rank_group():
        yield


@pytest.fixture
def peers():
    """This process as the first of two ranks, whose collectives take no time."""
    with pretended_world(0, 2):
        yield {"dp": torch.distributed.group.WORLD}


@pytest.fixture
def script(node):
    """Starts a script that can use tests.support.cuda's names."""

    def start(source, *arguments, **variables):
        return node.forked(node.write(source, prelude=cuda.PRELUDE), *arguments, **variables)

    return start
