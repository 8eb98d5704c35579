"""What only a real card can show. Run with `pytest -m gpu`."""

import subprocess
import sys
import time

import pytest
import torch

import otel_train
from tests.support.models import Gpt, clean, gpt_flops, ids, loss_of, model_t, sgd, train
from tests.support.processes import ROOT, eventually

pytestmark = pytest.mark.gpu


def on_gpu():
    return ids().cuda()


def settled(run):
    torch.cuda.synchronize()
    return clean(run)


def test_a_real_oom_and_retry():
    model = Gpt().cuda()
    before = torch.cuda.memory_stats()
    with otel_train.instrument(model) as run:
        train(model, 1, on_gpu)
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2 * torch.cuda.mem_get_info()[1], dtype=torch.uint8, device="cuda")
        train(model, 1, on_gpu)
    assert clean(run).ooms == before.get("num_ooms", 0) + 1
    assert clean(run).alloc_retries == torch.cuda.memory_stats()["num_alloc_retries"] > 0


def test_peaks_equal_torchs_own_even_with_a_reset_at_each_step():
    model, peaks = Gpt().cuda(), []
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with otel_train.instrument(model) as run:
        for step in range(10):
            train(model, 1, on_gpu)
            torch.empty(2**28 if step == 4 else 1, device="cuda")
            peaks.append((torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))
            torch.cuda.reset_peak_memory_stats()
    now = clean(run)
    assert (now.peak_allocated_bytes, now.peak_reserved_bytes) == tuple(
        map(max, zip(*peaks, strict=True))
    )


class Masked(Gpt):
    def forward(self, input_ids, attention_mask, labels):
        return super().forward(input_ids)


def test_a_whole_run_makes_no_sync_and_its_late_loss_equals_item():
    model, batch = Masked().cuda(), on_gpu()
    mask, scaler = torch.arange(32, device="cuda").expand(2, -1) < 20, torch.amp.GradScaler()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler.scale(torch.ones((), device="cuda"))
    torch.cuda.set_sync_debug_mode("error")
    try:
        with otel_train.instrument(model) as run:
            for _ in range(20):
                loss = loss_of(model(batch, mask, batch))
                scaler.scale(loss).backward()
                scaler.unscale_(optimizer)
                norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                run.log({"loss": loss})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    now = clean(run)
    assert (now.steps, now.padding_tokens) == (20, 20 * 24)
    assert (now.loss, now.custom["loss"], now.grad_norm) == (loss.item(), loss.item(), norm.item())


def test_phase_times_agree_with_a_synchronised_reference():
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096) for _ in range(8))).cuda()
    batch, optimizer = torch.randn(8192, 4096, device="cuda"), sgd(model)

    def timed(action):
        torch.cuda.synchronize()
        started, result = time.perf_counter(), action()
        torch.cuda.synchronize()
        return time.perf_counter() - started, result

    for _ in range(5):
        forward, output = timed(lambda: model(batch))
        backward, _ = timed(output.mean().backward)
    run = otel_train.instrument(model)
    for _ in range(31):
        model(batch).mean().backward()
        optimizer.step()
    phases = settled(run).phase_seconds
    assert phases["forward"] == pytest.approx(30 * forward, rel=0.25)
    assert phases["backward"] == pytest.approx(30 * backward, rel=0.25)


def test_a_captured_step_counts_at_each_replay():
    model, batch, graph, side = Gpt().cuda(), on_gpu(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    run, optimizer = otel_train.instrument(model), sgd(model)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(model, 3, lambda: batch, optimizer)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        loss = loss_of(model(batch))
        loss.backward()
        optimizer.step()
    for _ in range(5):
        graph.replay()
    now = settled(run)
    assert (now.steps, now.flops, now.loss) == (8, 8 * gpt_flops(), loss.item())


def test_a_graphed_callable_counts_as_its_model():
    model = Gpt().cuda()
    run = otel_train.instrument(model)
    train(torch.cuda.make_graphed_callables(model, (on_gpu(),)), 4, on_gpu)
    now = settled(run)
    assert (now.steps, now.tokens, now.flops) == (4, 256, 4 * gpt_flops())


def test_reduce_overhead_whose_outputs_the_next_step_overwrites():
    model = Gpt().cuda()
    run, optimizer, losses = otel_train.instrument(model), sgd(model), []
    step = torch.compile(lambda batch: loss_of(model(batch)), mode="reduce-overhead")
    for _ in range(8):
        loss = step(on_gpu())
        loss.backward()
        losses.append(loss.detach().clone())
        optimizer.step()
        optimizer.zero_grad()
    now = settled(run)
    assert (now.steps, now.tokens, now.loss) == (8, 512, losses[-1].item())
    assert now.loss_mean == pytest.approx(torch.stack(losses).mean().item())


def test_nvml_knows_the_card_by_our_uuid():
    if torch.version.hip:
        pytest.skip("ROCm has no NVML")
    model = Gpt().cuda()
    run = otel_train.instrument(model)
    train(model, 2, on_gpu)
    assert eventually(lambda: run.snapshot().gpu_temperature_celsius, 20) > 0
    listed = subprocess.check_output(["nvidia-smi", "-L"], text=True)
    assert run.snapshot().info["gpu_uuid"] in listed


def test_no_context_is_made_before_the_script_makes_one():
    code = "import time, torch, otel_train; otel_train.instrument(torch.nn.Linear(1, 1))\n"
    code += "time.sleep(3); assert not torch.cuda.is_initialized()"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_mfu_of_a_large_bf16_model_is_plausible():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 8}
    with torch.device("cuda"):
        model = model_t(**sizes, num_attention_heads=16, num_key_value_heads=16).bfloat16()
    run = otel_train.instrument(model)
    train(model, 30, lambda: ids(8, 1024).cuda())
    if (now := settled(run)).peak_flops is None:
        pytest.skip(f"no bf16 peak is listed for {now.info['device']}")
    assert 0.15 < now.mfu < 0.95
