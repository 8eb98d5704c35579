import os
import signal
import tempfile

import pytest
import torch

import otel_train
from otel_train.core import known_secrets
from tests.support import accusations, garbage, restaging
from tests.support.processes import ROOT, fresh_node

torch.set_num_threads(1)
# A shell's background job ignores SIGINT, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

_CUDA = ROOT / "tests" / "cuda"
# Files that mostly wait take turns with files that mostly compute, so that no core stands idle.
_LONG = (
    "stragglers",
    "compile",
    "demo",
    "layouts",
    "hangs",
    "distilgpt2_example",
    "ending",
    "alerts",
    "staged_faults",
    "abort",
    "run_command",
    "stores",
    "install",
    "live_boards",
    "kubernetes",
    "process_faults",
    "libraries",
    "tutorial",
    "evidence",
    "mirrors",
    "signals",
    "lifetime",
    "layer_layouts",
    "restart",
    "differences",
    "running_out",
)
_LAUNCHERS = ("OTEL_", "SLURM_", "OMPI_", "PMI", "PET_", "TORCHELASTIC_", "KUBERNETES_", "MASTER_")


@pytest.fixture(autouse=True, scope="session")
def _runtime_directory():
    """For what has no node of its own, so that no test reads or fills the user's record."""
    with (
        tempfile.TemporaryDirectory(prefix="otel-train-test-", ignore_cleanup_errors=True) as path,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OTEL_TRAIN_RUNTIME_DIR", path)
        yield path


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, _runtime_directory):
    """No launcher's variables, no endpoint unless a test asks for one, and no run left open."""
    for name in list(os.environ):
        if name.startswith(_LAUNCHERS) or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
    monkeypatch.setenv("OTEL_TRAIN_RUNTIME_DIR", _runtime_directory)
    monkeypatch.setattr(known_secrets, "_values", frozenset())
    torch.manual_seed(0)
    yield
    while (run := otel_train.current()) is not None:
        run.close()


@pytest.fixture(autouse=True, scope="session")
def _listening():
    with accusations.listening(lambda one: accusations.found.append((one.kind, one.summary))):
        yield


def pytest_configure(config):
    config.addinivalue_line("markers", "accuses(*kinds): a job has a `bug`, `diverged` or `leak`")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    """Every job in the suites is a test for false alarms, unless it is marked to expect one."""
    try:
        result = yield
    finally:
        found, accusations.found[:] = set(accusations.found), []
    expected = {kind for mark in item.iter_markers("accuses") for kind in mark.args}
    if false_alarms := sorted(one for one in found if one[0] not in expected):
        pytest.fail(f"a job was accused: {false_alarms}", pytrace=False)
    return result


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
    with garbage.lasting_imports():
        return (yield)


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
    places = {f"test_{name}": place for place, name in enumerate(_LONG)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))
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
