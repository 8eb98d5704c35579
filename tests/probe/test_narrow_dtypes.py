"""Layers that run in FP8 or FP4 where no matmul shows it. They imitate their libraries' own."""

import pytest
import torch
from torch import nn

import otel_train
from otel_train.core.peaks import peak_flops
from tests.support.models import clean, sgd


def engine_layer(recipe, *, is_on=True, **options):
    """As Transformer Engine 2.21 leaves a layer, with a recipe that the script has subclassed."""
    layer = nn.Linear(8, 8)
    layer.fp8 = is_on
    layer.fp8_meta = {"recipe": type("Mine", (type(recipe, (), options),), {})()}
    return layer


def layer_of(package, name):
    return type(name, (nn.Linear,), {"__module__": f"{package}.linear"})(8, 8)


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (engine_layer("DelayedScaling"), "float8"),
        (engine_layer("MXFP8BlockScaling"), "float8"),
        (engine_layer("NVFP4BlockScaling"), "float4"),
        (engine_layer("CustomRecipe"), None),
        (engine_layer("NVFP4BlockScaling", is_on=False), "float32"),
        (engine_layer("MXFP8BlockScaling", backward_override="high_precision"), "float32"),
        (layer_of("torchao", "NVFP4Linear"), "float4"),
        (layer_of("torchao", "NVFP4FakeQuantizedLinear"), "float32"),
        (layer_of("torchtitan", "MXFP8Linear"), "float8"),
        (layer_of("mine", "NVFP4Linear"), "float32"),
    ],
)
def test_the_dtype_is_that_of_the_layers_recipe(layer, dtype):
    model = nn.Sequential(layer, nn.Linear(8, 2))
    with otel_train.instrument(model) as run:
        for _ in range(2):
            model(torch.ones(4, 8)).sum().backward()
            sgd(model).step()
    assert (clean(run).info.get("dtype") or None) == dtype


def test_fp4_is_not_measured_against_another_dtypes_peak():
    assert peak_flops("NVIDIA B200", "float4") is None
