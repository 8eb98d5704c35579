"""Dense peak FLOP/s by device and matmul dtype."""

from __future__ import annotations

import re
from typing import NamedTuple


class Peak(NamedTuple):
    """TFLOP/s without sparsity. `pattern` must match the device's whole name, less its brand."""

    pattern: str
    fp16: float
    bf16: float | None
    tf32: float | None
    fp32: float | None
    fp8: float | None
    source: str


# No row has been compared with a vendor's data sheet. TORCHTITAN marks a row whose half-precision
# figure for its first card agrees with torchtitan 0.4.0's get_peak_flops. The rest is COMPILED.
TORCHTITAN = "torchtitan's table"
COMPILED = "compiled from open-source trainers' tables"
DISPUTED = f"{COMPILED}, which differ by 2x on this card"
FP32_ACCUMULATE = f"{COMPILED}; with fp32 accumulation, as torch uses"

_MEMORY = r"( \d+G[B]?)?( HBM\w+)?"
# fmt: off
PEAKS = (
    Peak(rf"V100 SXM2{_MEMORY}", 125, None, None, 15.7, None, COMPILED),
    Peak(rf"V100 PCIE{_MEMORY}", 112, None, None, 14, None, COMPILED),
    Peak("T4", 65, None, None, 8.1, None, COMPILED),
    Peak("A10", 125, 125, 62.5, 31.2, None, DISPUTED),
    Peak("A10G", 70, 70, 35, 35, None, COMPILED),
    Peak("A40", 149.7, 149.7, 74.8, 37.4, None, COMPILED),
    Peak(rf"A[18]00( SXM4?| PCIE)?{_MEMORY}( PCIE)?", 312, 312, 156, 19.5, None, TORCHTITAN),
    Peak("L4", 121, 121, 60, 30.3, 242, DISPUTED),
    Peak("L40", 181, 181, 90.5, 90.5, 362, COMPILED),
    Peak("L40S", 362, 362, 183, 91.6, 733, DISPUTED),
    Peak("RTX 3090", 71, 71, 35.6, 35.6, None, FP32_ACCUMULATE),
    Peak("RTX 4090", 165.2, 165.2, 82.6, 82.6, 330.3, FP32_ACCUMULATE),
    Peak("RTX 5090", 209.5, 209.5, 104.8, 104.8, 419, FP32_ACCUMULATE),
    Peak("RTX A6000", 154.8, 154.8, 77.4, 38.7, None, TORCHTITAN),
    Peak("RTX 6000 ADA( GENERATION)?", 364, 364, 182, 91.1, 728, DISPUTED),
    # The SXM card calls itself "H100 80GB HBM3".
    Peak(rf"(H100|H800|H200|GH200)( SXM5?)?{_MEMORY}", 989, 989, 494.5, 67, 1979, TORCHTITAN),
    Peak(rf"H100 PCIE{_MEMORY}", 756, 756, 378, 51, 1513, TORCHTITAN),
    Peak(rf"(H100|H200) NVL{_MEMORY}", 835, 835, 417.5, 60, 1670, TORCHTITAN),
    Peak("H20( 3E)?", 148, 148, 74, 44, 296, TORCHTITAN),
    # The fp32 figure is approximate.
    Peak(rf"B[23]00( SXM6( AC)?)?{_MEMORY}", 2250, 2250, 1125, 80, 4500, TORCHTITAN),
    # NVIDIA's own benchmarks divide by 2450.
    Peak("GB200", 2500, 2500, 1250, 80, 5000, TORCHTITAN),
    # Per die: each of the card's two is a device of its own.
    Peak("MI250X", 191.5, 191.5, None, None, None, TORCHTITAN),
    Peak("MI3(00|25)X( OAM)?", 1307, 1307, 653.7, 163.4, 2610, COMPILED),
    Peak("MI355X( OAM)?", 2500, 2500, None, 157.3, 5000, TORCHTITAN),
)
# fmt: on

_COLUMNS = {"float16": "fp16", "bfloat16": "bf16", "tf32": "tf32", "float32": "fp32"}


def peak_flops(device: str, dtype: str) -> float | None:
    """The peak in FLOP/s. None for an unlisted device, such as a MIG slice, or dtype."""
    name = re.sub(r"[-_\s]+", " ", device.upper()).strip()
    name = re.sub(r"^((NVIDIA|TESLA|GEFORCE|AMD|INSTINCT) )+", "", name)
    column = "fp8" if dtype.startswith("float8") else _COLUMNS.get(dtype)
    for peak in PEAKS:
        if column and re.fullmatch(peak.pattern, name):
            # A card without TF32 runs in fp32 even where TF32 is allowed.
            teraflops = getattr(peak, column) or (peak.fp32 if column == "tf32" else None)
            return None if teraflops is None else teraflops * 1e12
    return None
