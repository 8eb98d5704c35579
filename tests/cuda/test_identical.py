"""On a real card, a Llama with dropout and padding trains to the same bits with us as without."""

import contextlib

import pytest
import torch
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import otel_train
from tests.support.cuda import settled
from tests.support.models import model_t

pytestmark = pytest.mark.real_card

STEPS, ROWS, LENGTH, PADDING = 24, 4, 64, 9


@pytest.fixture(autouse=True)
def _deterministic(monkeypatch):
    """Some kernels otherwise add in any order, and two bare runs differ too."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def outcome(kind, is_instrumented):
    torch.manual_seed(1)
    torch.compiler.reset()
    model = call = model_t(attention_dropout=0.1, use_cache=False).cuda()
    if kind == "checkpointed":
        model.gradient_checkpointing_enable()
    elif kind == "ddp":
        call = torch.nn.parallel.DistributedDataParallel(model)
    elif kind == "fsdp2":
        for module in (*model.model.layers, model):
            fully_shard(module, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    elif kind in ("default", "reduce-overhead"):
        call = torch.compile(model, mode=kind)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler, losses = torch.amp.GradScaler(enabled=kind == "fp16"), []
    mask = (torch.arange(LENGTH, device="cuda") < LENGTH - PADDING).long().repeat(ROWS, 1)
    with contextlib.ExitStack() as stack:
        if is_instrumented:
            run = stack.enter_context(otel_train.instrument(model, layer_stats_every=5))
        for _ in range(STEPS):
            ids = torch.randint(model.config.vocab_size, mask.shape, device="cuda")
            with torch.autocast("cuda", torch.float16 if kind == "fp16" else torch.bfloat16):
                loss = call(input_ids=ids, attention_mask=mask, labels=ids).loss
            losses.append(loss.item())
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    weights = [p.full_tensor() if kind == "fsdp2" else p for p in model.parameters()]
    if is_instrumented:
        now = settled(run)
        assert (now.steps, now.loss) == (STEPS, losses[-1])
        assert (now.tokens, now.padding_tokens) == (STEPS * ROWS * LENGTH, STEPS * ROWS * PADDING)
    return losses, [tensor.tolist() for tensor in (*weights, torch.cuda.get_rng_state())]


@pytest.mark.parametrize(
    "kind", ["bf16", "fp16", "checkpointed", "ddp", "fsdp2", "default", "reduce-overhead"]
)
def test_losses_weights_and_random_state_are_bit_identical(group, kind):
    assert outcome(kind, True) == outcome(kind, False)


def test_the_layers_norms_are_those_of_torch():
    model, batch = model_t().cuda(), torch.randint(100, (ROWS, LENGTH), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with otel_train.instrument(model, layer_stats_every=2) as run:
        for _ in range(4):
            optimizer.zero_grad()
            model(input_ids=batch, labels=batch).loss.backward()
            optimizer.step()
    now, weights = settled(run), list(model.parameters())
    for squares, tensors in (
        (now.layer_weight_squares, weights),
        (now.layer_grad_squares, [weight.grad for weight in weights]),
    ):
        expected = sum(tensor.double().square().sum().item() for tensor in tensors)
        assert sum(squares.values()) == pytest.approx(expected, rel=1e-4)
