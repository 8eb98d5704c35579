"""The peak is the one for the device and the dtype that the matmuls really run on."""

import ctypes

import pytest
import torch
from torch import nn
from torch.distributed import fsdp

import otel_train
from otel_train.core.peaks import peak_flops
from tests.support.cuda import NET_FLOPS, ON_STANDIN, Net, ids, settled, shard, standin, train
from tests.support.models import model_t

BF16 = torch.bfloat16


def assert_runs_in(run, dtype):
    now = settled(run)
    peak = peak_flops(torch.cuda.get_device_name(), dtype)
    assert (now.info["dtype"], now.peak_flops) == (dtype, peak)
    if ON_STANDIN:
        teraflops = {"bfloat16": 989, "float32": 67, "tf32": 494.5}.get(dtype, 1979)
        assert now.peak_flops == teraflops * 1e12
        assert now.mfu == pytest.approx(now.flops_per_second / now.peak_flops)


def compiled(function):
    torch._dynamo.reset()
    return torch.compile(function, backend="aot_eager")


def under_autocast(function):
    def call(batch):
        with torch.autocast("cuda", BF16):
            return function(batch)

    return call


class AutocastAfterEmbedding(Net):
    def forward(self, x):
        return under_autocast(self.head)(self.embed(x))


class Fp32UnderAutocast(Net):
    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            return super().forward(x)


class CastsByHand(Net):
    def forward(self, x):
        return nn.functional.linear(self.embed(x).to(BF16), self.head.weight.to(BF16))


def decorated(model):
    """As accelerate does it."""
    model.forward = torch.autocast("cuda", BF16)(model.forward)
    return model


CASES = {
    "plain": (Net, lambda model: model, "float32"),
    "bf16 weights": (lambda: Net().to(BF16), lambda model: model, "bfloat16"),
    "autocast outside": (Net, under_autocast, "bfloat16"),
    "autocast inside": (AutocastAfterEmbedding, lambda model: model, "bfloat16"),
    "autocast turned off inside": (Fp32UnderAutocast, under_autocast, "float32"),
    "cast by hand": (CastsByHand, lambda model: model, "bfloat16"),
    "decorated": (Net, decorated, "bfloat16"),
}


@pytest.mark.parametrize("flops_per_token", [None, 1e6])
@pytest.mark.parametrize("prepare", [lambda call: call, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("case", CASES)
def test_the_dtype_is_that_of_the_matmuls(case, prepare, flops_per_token):
    build, wrap, dtype = CASES[case]
    model = build().cuda()
    run = otel_train.instrument(model, flops_per_token=flops_per_token)
    train(model, 3, call=prepare(wrap(model)))
    assert_runs_in(run, dtype)


@pytest.mark.parametrize("is_decorated", [False, True])
def test_autocast_inside_a_compiled_function_around_a_model_with_no_embedding(is_decorated):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).cuda()
    run = otel_train.instrument(model)
    call = decorated(model) if is_decorated else under_autocast(model)
    train(model, 4, torch.zeros(8, 16, 64, device="cuda"), compiled(call))
    assert_runs_in(run, "bfloat16")


def fsdp2(model):
    policy = fsdp.MixedPrecisionPolicy(param_dtype=BF16)
    return fsdp.fully_shard(model, mp_policy=policy)


def fsdp1(model):
    policy = fsdp.MixedPrecision(param_dtype=BF16)
    return fsdp.FullyShardedDataParallel(model, mixed_precision=policy, use_orig_params=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flops_per_token", [None, 1e6])
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("build", [Net, model_t])
@pytest.mark.parametrize("wrap", [fsdp1, fsdp2])
def test_fsdps_mixed_precision(group, wrap, build, is_compiled, flops_per_token):
    inner = build().cuda()
    if is_compiled:
        torch._dynamo.reset()
        (inner.head if build is Net else inner.lm_head).compile(backend="eager")
    model = wrap(inner)
    run = otel_train.instrument(model, flops_per_token=flops_per_token)
    train(model, 3, call=model if build is Net else lambda batch: model(batch).logits)
    assert_runs_in(run, "bfloat16")


@pytest.mark.parametrize(("precision", "dtype"), [("highest", "float32"), ("high", "tf32")])
def test_fp32_uses_the_tf32_peak_only_where_tf32_is_allowed(precision, dtype):
    run = otel_train.instrument(model := Net().cuda())
    torch.set_float32_matmul_precision(precision)
    try:
        train(model, 2)
        assert_runs_in(run, dtype)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_convolutions_are_allowed_tf32_by_default():
    run = otel_train.instrument(model := nn.Conv2d(3, 4, 3).cuda())
    train(model, 2, torch.zeros(2, 3, 8, 8, device="cuda"))
    assert_runs_in(run, "tf32")


@pytest.mark.parametrize("is_compiled", [False, True])
def test_torchaos_float8(is_compiled):
    float8 = pytest.importorskip("torchao.float8")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no FP8")
    torch._dynamo.reset()
    model = float8.convert_to_float8_training(Net().to("cuda", BF16))
    run = otel_train.instrument(model, flops_per_token=1e6)
    train(model, 2, call=torch.compile(model, backend="eager") if is_compiled else model)
    assert_runs_in(run, "float8")


def test_with_an_unknown_dtype_there_is_no_mfu_and_one_line_says_so(capfd):
    class DependsOnItsData(Net):
        def forward(self, x):
            return under_autocast(self.head)(self.embed(x)) * float(x.sum().item() + 1 > 0)

    model = DependsOnItsData().cuda()
    with otel_train.instrument(model, flops_per_token=1e6) as run:
        train(model, 3, call=compiled(model))
    now = settled(run)
    assert now.flops == 3 * 6 * 32 * 1e6
    assert (now.mfu, now.peak_flops, now.info.get("dtype")) == (None, None, None)
    assert "the dtype that the matmuls run in" in capfd.readouterr().err


@pytest.mark.standin
def test_an_unknown_card_gives_no_mfu_and_one_line_on_peak_flops(script):
    source = """
        with otel_train.instrument(model := Net().cuda()) as run:
            train(model, 3)
        now = run.snapshot()
        assert (now.mfu, now.peak_flops) == (None, None)
        assert abs(now.flops_per_second * now.step_seconds / NET_FLOPS - 1) < 1e-6
    """
    job = script(source, STANDIN_NAME="NVIDIA GeForce GTX 1080").finish()
    assert job.err.count("peak_flops") == 1


def offloaded_by_fsdp2():
    return shard(Net(), offload_policy=fsdp.CPUOffloadPolicy(pin_memory=False))


def offloaded_by_fsdp1():
    offload = fsdp.CPUOffload(offload_params=True)
    return fsdp.FullyShardedDataParallel(Net(), cpu_offload=offload, device_id=0)


class OffloadedByHand(Net):
    """Its parameters and its inputs are on the host, and only its output shows the device."""

    def forward(self, x):
        x = nn.functional.embedding(x.cuda(), self.embed.weight.cuda())
        for layer in (*self.blocks, self.head):
            x = nn.functional.linear(x, layer.weight.cuda())
        return x


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("build", [offloaded_by_fsdp2, offloaded_by_fsdp1, OffloadedByHand])
def test_cpu_offload_keeps_the_gpus_identity_memory_and_timing(group, build):
    run = otel_train.instrument(model := build())
    train(model, 4, ids().cpu() if build is OffloadedByHand else ids())
    assert_runs_in(run, "float32")
    now = run.snapshot()
    assert (now.info["device"], now.flops) == (torch.cuda.get_device_name(), 4 * NET_FLOPS)
    assert now.peak_allocated_bytes == torch.cuda.max_memory_allocated()
    assert run._session.probe.recorder.device_clock is not None


@pytest.mark.standin
def test_the_mfu_is_what_the_stand_ins_matmul_rate_implies():
    model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(2))).to("cuda", BF16)
    run = otel_train.instrument(model)
    standin().standin_set_flops_per_second(ctypes.c_double(0.05e12))
    try:
        train(model, 10, torch.zeros(4096, 512, dtype=BF16, device="cuda"))
    finally:
        standin().standin_set_flops_per_second(ctypes.c_double(500e12))
    assert settled(run).mfu == pytest.approx(0.05 / 989, rel=0.1)


@pytest.mark.real_card
def test_the_mfu_of_a_large_bf16_model_is_plausible():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
    with torch.device("cuda"):
        model = model_t(**sizes, num_attention_heads=16, num_key_value_heads=16).bfloat16()
    run = otel_train.instrument(model)
    train(model, 30, ids(8, 1024), lambda batch: model(batch).logits)
    if (now := settled(run)).peak_flops is None:
        pytest.skip(f"no bf16 peak is listed for {now.info['device']}")
    assert 0.15 < now.mfu < 0.95
