"""The real pynvml over a C stub of the driver's library, in a rank on the simulated device."""

import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVML is for Linux")

SIMULATED = """
import pytest
from tests.support.simulated import SimulatedDevice
card = os.environ.get("CARD", "NVIDIA H100 80GB HBM3")
SimulatedDevice(card).install(pytest.MonkeyPatch())
"""
RANK = f"""{SIMULATED}
otel_train.instrument(model)
while True:
    train(1)
    time.sleep(0.02)
"""


def gpu_series(scrape):
    return {
        s.name.removeprefix("train_gpu_") + s.labels.get("reason", ""): s.value
        for s in scrape.samples
        if s.name.startswith("train_gpu_")
    }


def test_readings_come_from_the_ranks_own_card_in_base_units(node, driver):
    # As under CUDA_VISIBLE_DEVICES=3,1: the rank's device 1 is the card whose UUID ends in 1.
    node.script(RANK, CUDA_VISIBLE_DEVICES="3,1", **driver)
    scrape = node.scrape_when(lambda scrape: scrape.value("train_gpu_energy_joules_total"))
    reasons = {"power_cap": 1, "hw_slowdown": 0, "sw_thermal": 0, "hw_thermal": 1, "power_brake": 0}
    assert gpu_series(scrape) == {
        "power_watts": 201,
        "power_limit_watts": 700,
        "energy_joules_total": 2.5,
        "temperature_celsius": 62,
        "utilization_ratio": 0.75,
        "sm_clock_hertz": 1.98e9,
        "uncorrected_ecc_errors_total": 1,
        **{f"throttled{reason}": value for reason, value in reasons.items()},
    }
    assert len(scrape.samples) <= 100 - 7  # with room for eight learning rates


@pytest.mark.parametrize(
    ("fault", "others", "said"),
    [
        ({"NVML_STUB": "no power"}, True, None),
        ({"NVML_STUB": "power fails"}, True, "reading NVML failed"),
        ({"NVML_STUB": "blocks"}, False, None),
        ({"NVML_STUB": "no driver"}, False, "No GPU power or health: NVML failed"),
        ({"CARD": "NVIDIA H100 80GB HBM3 MIG 3g.40gb"}, False, "a MIG slice"),
    ],
    ids=["unsupported", "failing", "blocking", "no driver", "MIG"],
)
def test_whatever_nvml_does_the_other_metrics_go_on(node, driver, fault, others, said):
    rank = node.script(RANK, **driver, **fault)
    scrape = node.scrape_when(lambda scrape: (scrape.value("train_steps_total") or 0) > 120)
    assert scrape.value("train_device_memory_capacity_bytes")
    assert "power_watts" not in gpu_series(scrape)
    assert ("temperature_celsius" in gpu_series(scrape)) == others
    assert rank.err.count(said or "NVML") == bool(said)


@pytest.mark.parametrize(
    ("fault", "code", "line"),
    [("", 0, "gives 8 of 8"), ("no driver", 1, "NVIDIA_DRIVER_CAPABILITIES")],
)
def test_doctor_reports_on_the_card(node, driver, fault, code, line):
    source = f"""{SIMULATED}
torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
from otel_train.cli import main
sys.exit(main(["doctor"]))
"""
    doctor = node.script(source, NVML_STUB=fault, **driver).finish(code)
    assert line in doctor.out
    assert "989TFLOP/s" in doctor.out
