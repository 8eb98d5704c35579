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
    # AMD's cards keep their name when they are partitioned, and two of them share one name.
    compute_units: int | None = None


# Only ROCM and ROCM_MI250 are a vendor's own specification pages. Each other source is a table in a
# vendor's code or a third party's copy of a vendor's figures. A figure that includes sparsity is
# halved here. AMD's compute units are from https://rocm.docs.amd.com/en/latest/reference/gpu-specs.html.
ROCM = (
    "AMD's own page, https://github.com/ROCm/ROCm/blob/e396b489/docs/conceptual/gpu-arch/mi300.md"
)
ROCM_MI250 = (
    "AMD's own page, https://github.com/ROCm/ROCm/blob/96e12c94/docs/conceptual/gpu-arch/mi250.md"
)
DYNAMO = "NVIDIA's own code, https://github.com/ai-dynamo/aiconfigurator/tree/095f58a5/aic-core/src/aiconfigurator_core/systems"
PRIMUS = "AMD's own code, https://github.com/AMD-AGI/Primus/blob/main/primus/backends/torchtitan/patches/peak_flops_patches.py"
BEKMAN = (
    "a copy, https://github.com/stas00/ml-engineering/blob/744d01e1/compute/accelerator/README.md"
)
FULL_STACK = "a copy, https://github.com/the-full-stack/the-full-stack-website/blob/main/docs/cloud-gpus/index.md"
GPUMAP = "a copy, https://github.com/lamonoai/gpumap/blob/8d5e174f/nvidia/GPU.md"
LIGHTNING = "a copy, https://github.com/Lightning-AI/pytorch-lightning/blob/7f0c3436/src/lightning/fabric/utilities/throughput.py"
# This copy gives cores and clocks, from which the fp32 figures follow.
LLMQ = "a copy, https://github.com/IST-DASLab/llmq/blob/b77d9691/src/utilities/sol.cpp"
MASSE = "a copy, https://github.com/gmasse/gpu-specs/blob/main/data/specs.json"
MFBZ = "a copy, http://mfbz.cn/a/975234.html"
SHEETS = "a copy, https://github.com/atineoSE/coding-model-seeks-gpu/tree/cbdfc2fb/pipeline/pipeline/sources"
TOMS = "a copy, https://www.tomshardware.com/pc-components/gpus/new-nvidia-ai-gpus-designed-to-get-around-us-export-bans-come-to-china-h20-l20-and-l2-to-fill-void-left-by-restricted-models"
VERDA = "a copy, https://verda.com/blog/gb300-nvl72-architecture"

_MEMORY = r"( \d+G[B]?)?( HBM\w+)?"
# Its form, or the virtual function through which a cloud machine has it.
_AMD_FORM = "( OAM)?( VF)?"
_PRO_6000 = "RTX PRO 6000 BLACKWELL"
# The rates are for fp32 accumulation, which torch uses and which halves them on GeForce cards.
# fmt: off
PEAKS = (
    # These three have no TF32, so they run in fp32 even where TF32 is allowed.
    Peak(rf"V100 SXM2{_MEMORY}", 125, None, 15.7, 15.7, None, LIGHTNING),
    Peak(rf"V100 PCIE{_MEMORY}", 112, None, 14, 14, None, LIGHTNING),
    Peak("T4", 65, None, 8.1, 8.1, None, LIGHTNING),

    Peak("A10", 125, 125, 62.5, 31.2, None, GPUMAP),
    Peak("A10G", 70, 70, 35, 35, None, f"{FULL_STACK}; bf16 is not in it"),
    Peak("A30", 165, 165, 82.6, 10.3, None, f"{GPUMAP}; bf16 is also in {DYNAMO}"),
    Peak("A40", 149.7, 149.7, 74.8, 37.4, None, LLMQ),
    Peak(rf"A[18]00( SXM4?| PCIE)?{_MEMORY}( PCIE)?", 312, 312, 156, 19.5, None,
         f"{GPUMAP}; the A800 is checked only in its 40 GB Active form"),
    Peak("L4", 121, 121, 60, 30.3, 242, f"{LLMQ}; bf16 and fp8 are also in {DYNAMO}"),
    Peak("L20", 119.5, 119.5, 59.8, 59.8, 239, f"{TOMS}; fp32 is unchecked and taken to be tf32's"),
    Peak("L40", 181, 181, 90.5, 90.5, 362, LLMQ),
    Peak("L40S", 362, 362, 183, 91.6, 733, f"{LLMQ}; bf16 and fp8 are also in {DYNAMO}"),
    Peak("RTX 3090", 71, 71, 35.6, 35.6, None, LLMQ),
    Peak("RTX 4090", 165.2, 165.2, 82.6, 82.6, 330.3, LLMQ),
    # NVIDIA's fp8 figure of 419 is no peak: 774 was measured with fp32 accumulation in
    # https://github.com/xzwgit/gpu-flops-bench.
    Peak("RTX 5090", 209.5, 209.5, 104.8, 104.8, None, LLMQ),
    Peak("RTX A6000", 154.8, 154.8, 77.4, 38.7, None, LLMQ),
    Peak("RTX 6000 ADA( GENERATION)?", 364, 364, 182, 91.1, 728, LLMQ),
    Peak(f"{_PRO_6000} WORKSTATION EDITION", 503.8, 503.8, 251.9, 126, 1007.6, LLMQ),
    Peak(f"{_PRO_6000} MAX Q WORKSTATION EDITION", 438.9, 438.9, 219.5, 109.7, 877.9, LLMQ),
    # These are the Workstation Edition's figures, scaled to this card's top clock of 2430 MHz.
    Peak(f"{_PRO_6000} SERVER EDITION", 467.8, 467.8, 233.9, 117, 935.6,
         f"{DYNAMO}; it has only bf16 and fp8, and the rest is scaled in the same way"),
    # The SXM card calls itself "H100 80GB HBM3".
    Peak(rf"(H100|H800|H200|GH200)( SXM5?)?{_MEMORY}", 989, 989, 494.5, 67, 1979,
         f"{BEKMAN}; the H800 is in {MFBZ}; the H100's bf16 and fp8 are also in {DYNAMO}"),
    Peak(rf"H[18]00 PCIE{_MEMORY}", 756, 756, 378, 51, 1513, f"{BEKMAN}; the H800 is in {MFBZ}"),
    Peak(rf"(H100|H200) NVL{_MEMORY}", 835, 835, 417.5, 60, 1670,
         f"{MASSE}; the H100 NVL is the 94 GB card in {MFBZ}"),
    Peak("H20( 3E)?", 148, 148, 74, 44, 296, f"{MFBZ}; the H20-3e is unchecked"),
    # The tf32 figure is half of bf16's, which the copies give as 1100 after rounding.
    Peak(rf"B[23]00( SXM6( AC)?)?{_MEMORY}", 2250, 2250, 1125, 75, 4500,
         f"{SHEETS}; the B300 is in {VERDA}; bf16 and fp8 are also in {DYNAMO}"),
    # NVIDIA's own benchmarks divide by 2450.
    Peak("GB[23]00", 2500, 2500, 1250, 80, 5000,
         f"{SHEETS}; the GB300 is in {VERDA}; bf16 and fp8 are also in {DYNAMO}"),
    # Per die: each of the card's two is a device of its own.
    Peak(f"MI250X(/MI250)?{_AMD_FORM}", 191.5, 191.5, None, None, None, BEKMAN, 110),
    Peak(f"(MI250X/)?MI250{_AMD_FORM}", 181, 181, None, None, None, ROCM_MI250, 104),
    Peak(f"MI3(00|25)X{_AMD_FORM}", 1307, 1307, 653.7, 163.4, 2615,
         f"{ROCM}; the MI325X is in {BEKMAN}", 304),
    # These two emulate TF32 with bf16, so the fp32 peak is no bound on it.
    Peak(f"MI350X{_AMD_FORM}", 2300, 2300, None, 144.2, 4600,
         f"{PRIMUS}; it has only bf16, and the rest follows the MI355X's row in proportion", 256),
    Peak(f"MI355X{_AMD_FORM}", 2500, 2500, None, 157.3, 5000,
         f"{BEKMAN}; bf16 is also in {PRIMUS}", 256),
)
# fmt: on

_COLUMNS = {"float16": "fp16", "bfloat16": "bf16", "tf32": "tf32", "float32": "fp32"}


def peak_flops(device: str, dtype: str, compute_units: int | None = None) -> float | None:
    """The peak in FLOP/s. None for an unlisted dtype or device, such as a slice of a card."""
    name = re.sub(r"[-_\s]+", " ", device.upper()).strip().replace(" / ", "/")
    name = re.sub(r"^((NVIDIA|TESLA|GEFORCE|AMD|INSTINCT) )+", "", name)
    column = "fp8" if dtype.startswith("float8") else _COLUMNS.get(dtype)
    rows = [peak for peak in PEAKS if re.fullmatch(peak.pattern, name)]
    if compute_units is not None:
        rows = [peak for peak in rows if peak.compute_units in (None, compute_units)]
    if column is None or len(rows) != 1:
        return None
    teraflops: float | None = getattr(rows[0], column)
    return None if teraflops is None else teraflops * 1e12
