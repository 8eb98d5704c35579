import os
import subprocess
import sys

import pytest
import torch

import otel_train
from tests.support.processes import ROOT, fresh_node, program

torch.set_num_threads(1)

_LONG = ("layouts", "stragglers", "demo", "compile", "alerts", "hangs", "mirrors", "live_boards")
_LAUNCHERS = ("OTEL_", "SLURM_", "OMPI_", "PMI", "PET_", "TORCHELASTIC_", "KUBERNETES_", "MASTER_")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """No launcher's variables, no endpoint unless a test asks for one, and no run left open."""
    for name in list(os.environ):
        if name.startswith(_LAUNCHERS) or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
    torch.manual_seed(0)
    yield
    while (run := otel_train.current()) is not None:
        run.close()


@pytest.fixture
def node(monkeypatch):
    with fresh_node() as node:
        for name, value in node.variables.items():
            monkeypatch.setenv(name, value)
        yield node
        while (run := otel_train.current()) is not None:
            run.close()


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """The variables that put a stub of NVIDIA's driver library in a process's way."""
    if sys.platform != "linux":
        pytest.skip("NVML is for Linux")
    folder, source = tmp_path_factory.mktemp("driver"), ROOT / "tests/hardware/nvml_stub.c"
    library = folder / "libnvidia-ml.so.1"
    subprocess.run([program("gcc"), "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_LIBRARY_PATH": folder}


def pytest_collection_modifyitems(items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in _LONG)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def _no_skips_in_ci(report):
    # Other projects' schemas are no part of this one, and no registry has them.
    may_skip = {"gpu", "crds"} & set(getattr(report, "keywords", ()))
    if report.skipped and os.environ.get("CI") and not may_skip:
        report.outcome = "failed"
        report.longrepr = f"nothing may skip in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _no_skips_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skips_in_ci((yield))
