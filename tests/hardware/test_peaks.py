import pytest

from otel_train.hardware.peaks import peak_flops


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
        ("Tesla V100-SXM2-32GB", "bfloat16"),
        ("NVIDIA A100-SXM4-80GB", "float8_e4m3fn"),
        ("NVIDIA A100-SXM4-80GB", "float64"),
    ],
)
def test_a_lookalike_a_slice_or_an_unlisted_dtype_has_none(device, dtype):
    assert peak_flops(device, dtype) is None
