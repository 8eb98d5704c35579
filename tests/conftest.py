import gc
import os
import signal

import pytest
import torch

import otel_train
from otel_train.core import known_secrets
from tests.support import restaging
from tests.support.processes import ROOT, fresh_node

torch.set_num_threads(1)
# A shell's background job ignores SIGINT, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

_CUDA = ROOT / "tests" / "cuda"
_LONG = (
    "staged_faults",
    "layouts",
    "stragglers",
    "demo",
    "compile",
    "alerts",
    "hangs",
    "mirrors",
    "live_boards",
    "ending",
    "process_faults",
)
_LAUNCHERS = ("OTEL_", "SLURM_", "OMPI_", "PMI", "PET_", "TORCHELASTIC_", "KUBERNETES_", "MASTER_")


@pytest.fixture(autouse=True)
def _isolated(monkeypatch):
    """No launcher's variables, no endpoint unless a test asks for one, and no run left open."""
    for name in list(os.environ):
        if name.startswith(_LAUNCHERS) or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
    monkeypatch.setattr(known_secrets, "_values", frozenset())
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


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported libraries stay to the end, so no collection of garbage need go through them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    """The CUDA tests need a device, and import less than the others do."""
    if config.option.markexpr == "gpu":
        return not collection_path.is_relative_to(_CUDA) or None
    return (collection_path == _CUDA and not torch.cuda.is_available()) or None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """The longest files go first, so that no worker is left alone with one at the end."""
    if os.environ.get("FEW_CASES"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in _LONG)
    for item in items:
        if item.path.is_relative_to(_CUDA):
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, or scripts/test-cuda")


def _no_skips_in_ci(report):
    # Other projects' schemas are no part of this one, and no registry has them.
    may_skip = {"real_card", "crds"} & set(getattr(report, "keywords", ()))
    if report.skipped and os.environ.get("CI") and not may_skip:
        report.outcome = "failed"
        report.longrepr = f"nothing may skip in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.restagings, restaging.reasons = restaging.reasons, []
    return _no_skips_in_ci(report)


def pytest_terminal_summary(terminalreporter):
    reports = (report for alike in terminalreporter.stats.values() for report in alike)
    lines = [f"{r.nodeid}: {why}" for r in reports for why in getattr(r, "restagings", ())]
    if lines:
        terminalreporter.section("staged again")
        terminalreporter.line("\n".join(lines))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _no_skips_in_ci((yield))
