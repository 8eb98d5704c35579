import pytest

from otel_train.core.peaks import peak_flops


@pytest.mark.parametrize(
    ("device", "dtype", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", "bfloat16", 989),
        ("NVIDIA H100 80GB HBM3", "float8_e4m3fn", 1979),
        ("NVIDIA H100 80GB HBM3", "tf32", 494.5),
        ("NVIDIA H100 80GB HBM3", "float32", 67),
        ("NVIDIA H100 PCIe", "float16", 756),
        ("NVIDIA H100 NVL", "float16", 835),
        ("NVIDIA H200", "bfloat16", 989),
        ("NVIDIA GH200 480GB", "bfloat16", 989),
        ("NVIDIA H20", "bfloat16", 148),
        ("NVIDIA A100-SXM4-80GB", "bfloat16", 312),
        ("NVIDIA A100 80GB PCIe", "bfloat16", 312),
        ("NVIDIA A100-PCIE-40GB", "tf32", 156),
        ("NVIDIA A10G", "float16", 70),
        ("NVIDIA L40S", "float16", 362),
        ("NVIDIA GB200", "bfloat16", 2500),
        ("NVIDIA GeForce RTX 4090", "bfloat16", 165.2),
        ("NVIDIA RTX 6000 Ada Generation", "bfloat16", 364),
        ("Tesla V100-SXM2-32GB", "float16", 125),
        ("Tesla T4", "tf32", 8.1),
        ("AMD Instinct MI300X", "bfloat16", 1307),
        ("AMD Instinct MI300X", "float8_e4m3fnuz", 2615),
        ("AMD Instinct MI350X", "bfloat16", 2300),
        ("AMD Instinct MI350X", "float8_e4m3fn", 4600),
        ("Tesla V100-PCIE-16GB", "tf32", 14),
        ("NVIDIA GB300", "bfloat16", 2500),
        ("NVIDIA B300 SXM6 AC", "bfloat16", 2250),
        ("NVIDIA B200", "float32", 75),
        ("NVIDIA H800", "bfloat16", 989),
        ("NVIDIA H800 PCIe", "bfloat16", 756),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "bfloat16", 503.8),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "bfloat16", 438.9),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "bfloat16", 467.8),
        ("NVIDIA L20", "bfloat16", 119.5),
        ("NVIDIA L20", "float8_e4m3fn", 239),
        ("NVIDIA A30", "bfloat16", 165),
        ("NVIDIA A30", "tf32", 82.6),
    ],
)
def test_a_listed_device_has_a_peak_for_each_dtype(device, dtype, teraflops):
    assert peak_flops(device, dtype) == pytest.approx(teraflops * 1e12)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", "float32"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "bfloat16"),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", "bfloat16"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "bfloat16"),
        ("NVIDIA GeForce RTX 4090 D", "bfloat16"),
        ("NVIDIA T400 4GB", "float16"),
        ("NVIDIA RTX A4000", "float16"),
        ("NVIDIA RTX A3000 Laptop GPU", "bfloat16"),
        ("NVIDIA A30 MIG 1g.6gb", "bfloat16"),
        ("NVIDIA L2", "bfloat16"),
        ("NVIDIA H800 NVL", "bfloat16"),
        ("NVIDIA GB10", "bfloat16"),
        ("NVIDIA RTX PRO 5000 Blackwell", "bfloat16"),
        ("NVIDIA RTX PRO 6000 Blackwell", "bfloat16"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 1g.24gb", "bfloat16"),
        ("NVIDIA RTX 6000D", "bfloat16"),
        ("AMD Instinct MI350P", "bfloat16"),
        ("AMD Instinct MI350X", "tf32"),
        ("AMD Instinct MI355X", "tf32"),
        ("NVIDIA GeForce RTX 5090", "float8_e4m3fn"),
        ("NVIDIA A30", "float8_e4m3fn"),
        ("Tesla V100-SXM2-32GB", "bfloat16"),
        ("NVIDIA A100-SXM4-80GB", "float8_e4m3fn"),
        ("NVIDIA A100-SXM4-80GB", "float64"),
    ],
)
def test_a_lookalike_a_slice_or_an_unlisted_dtype_has_none(device, dtype):
    assert peak_flops(device, dtype) is None


@pytest.mark.parametrize(
    ("device", "compute_units", "flops_per_unit"),
    [
        # AMD gives 1,024 FLOPs a clock at 1.7 GHz for the MI200s, and 2,048 at 2.1 for the MI300s.
        ("AMD Instinct MI250X/MI250", 110, 1024 * 1.7e9),
        ("AMD Instinct MI250X / MI250", 104, 1024 * 1.7e9),
        ("AMD Instinct MI300X VF", 304, 2048 * 2.1e9),
        ("AMD Instinct Mi325X VF", 304, 2048 * 2.1e9),
        ("AMD Instinct MI250X/MI250", None, None),
        ("AMD Instinct MI300X", 38, None),
        ("AMD Instinct MI355X VF", 128, None),
    ],
)
def test_an_amd_cards_peak_goes_by_its_compute_units(device, compute_units, flops_per_unit):
    peak = flops_per_unit and pytest.approx(compute_units * flops_per_unit, rel=0.001)
    assert peak_flops(device, "bfloat16", compute_units) == peak
