"""The watch for XID errors, on a scripted NVML, and the advice on each kind of code."""

import itertools
from types import SimpleNamespace

import pynvml
import pytest

from otel_train.core.faults import Faults
from otel_train.core.rank_state import RankState
from otel_train.core.records import Snapshot
from otel_train.incidents.account import account_of
from otel_train.incidents.run_state import RunState
from otel_train.sources import gpu_errors
from tests.support.processes import eventually

OK, UNKNOWN = pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_UNKNOWN
CARD = SimpleNamespace(on_accelerator=True, device="NVIDIA H100", gpu_uuid="GPU-0")


def watch(monkeypatch, xid=119, **answers):
    """Each call gives its codes in turn, and then the last for good. The twelfth round has the XID.

    Gives the incidents of twenty rounds, and what was said.
    """
    rounds = itertools.count()
    calls = {"round": 0}

    def scripted(name, result=object):
        codes = list(answers.get(name, [OK]))

        def call(*_):
            if name == "read":
                calls["round"] = next(rounds)
            if code := codes.pop(0) if len(codes) > 1 else codes[0]:
                raise pynvml.NVMLError(code)
            return result()

        return call

    def event():
        if calls["round"] != 11:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_TIMEOUT)
        return SimpleNamespace(eventData=xid)

    for function, call in {
        "nvmlInit": scripted("init"),
        "nvmlDeviceGetHandleByUUID": scripted("handle"),
        "nvmlEventSetCreate": scripted("create"),
        "nvmlDeviceRegisterEvents": scripted("register"),
        "nvmlEventSetWait_v2": scripted("wait", event),
        "nvmlDeviceGetUtilizationRates": scripted("read"),
        "nvmlEventSetFree": scripted("free"),
    }.items():
        monkeypatch.setattr(pynvml, function, call)
    monkeypatch.setattr(gpu_errors, "_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(gpu_errors, "_PAUSE_SECONDS", 0.001)
    source = gpu_errors.GpuErrors(faults := Faults())
    source.poll(CARD)
    try:
        eventually(lambda: calls["round"] >= 20, 20)
    finally:
        source.close()
    assert not any(faults.counts.values())
    return source.take_incidents(), " ".join(faults.unknowns.values())


@pytest.mark.parametrize(
    ("answers", "causes", "says_so"),
    [
        ({"init": [UNKNOWN, OK]}, ["119"], False),
        ({"register": [UNKNOWN, OK]}, ["119"], False),
        ({"wait": [UNKNOWN, OK]}, ["119"], False),
        ({"read": [OK, UNKNOWN, UNKNOWN, OK]}, ["119"], False),
        ({"read": [pynvml.NVML_ERROR_NOT_SUPPORTED]}, ["119"], False),
        ({"read": [OK, UNKNOWN]}, ["no answer", "119"], False),
        ({"read": [OK, pynvml.NVML_ERROR_RESET_REQUIRED]}, ["reset", "119"], False),
        ({"wait": [UNKNOWN]}, [], True),
        ({"register": [pynvml.NVML_ERROR_NOT_SUPPORTED]}, [], True),
    ],
)
def test_the_watch_outlives_nvmls_errors_or_says_that_it_is_blind(
    monkeypatch, answers, causes, says_so
):
    incidents, said = watch(monkeypatch, **answers)
    assert [incident.cause for incident in incidents] == causes
    assert said.startswith("No XID errors") == says_so


@pytest.mark.parametrize(
    ("xid", "section", "advice"),
    [
        # By the immediate action in NVIDIA's catalogue.
        (63, "note", "no action"),
        (162, "note", "no action"),
        (31, "current", "a kernel"),
        (94, "current", "restart it"),
        (145, "current", "`dmesg` on gpu-4"),
        (999, "current", "`dmesg` on gpu-4"),
        (158, "current", "Drain gpu-4"),
    ],
)
def test_only_a_code_that_calls_for_it_has_the_node_drained(monkeypatch, xid, section, advice):
    incidents, _ = watch(monkeypatch, xid)
    rank = RankState(
        Snapshot({"run_id": "r", "rank": "0", "host": "gpu-4"}, state="failed"), incidents
    )
    findings = account_of(RunState("r", [rank])).to_json()["findings"]
    [finding] = [finding for finding in findings if finding["kind"] == "gpu_error"]
    assert finding["section"] == section and advice in finding["advice"]
    assert ("Drain" in finding["advice"]) == (xid == 158)
