"""Models and loops that several tests share."""

import contextlib
import copy
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

# 6 x 98,304 matmul weights + 12 x 2 layers x 64 wide x 32 long
T_FLOPS_PER_TOKEN = 638_976
T_SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}


def model_t(family="llama", **changes):
    """A Llama of 115,008 parameters, or another family at the same sizes."""
    from transformers import AutoConfig, AutoModelForCausalLM

    attention = changes.pop("attention", "sdpa")
    config = AutoConfig.for_model(family, **{**T_SIZES, **changes})
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention).train()


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    """Hand-written, with no config, and with more positions than words."""

    def __init__(self, layers=2, width=16, dropout=0.0):
        super().__init__()
        self.wpe = nn.Embedding(128, width)
        self.wte = nn.Embedding(32, width)
        self.drop = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Linear(width, 32)

    def forward(self, ids):
        x = self.drop(self.wte(ids) + self.wpe(torch.arange(ids.size(1), device=ids.device)))
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def gpt_flops(rows=2, length=32, layers=2, width=16):
    weights = layers * 8 * width**2 + 32 * width
    return rows * length * (6 * weights + 12 * layers * width * length)


def ids(rows=2, length=32, vocabulary=32):
    return torch.randint(vocabulary, (rows, length))


def loss_of(output):
    """Some scalar that depends on a model's whole output."""
    if isinstance(output, torch.Tensor):
        return output.float().square().mean()
    return loss_of(output[0]) if getattr(output, "loss", None) is None else output.loss


def sgd(model, **options):
    return torch.optim.SGD(model.parameters(), **{"lr": 0.01, **options})


def train(model, steps=1, batch=ids, optimizer=None):
    """A plain loop. `batch` gives a tensor, a tuple or keywords. Returns the losses."""
    optimizer = optimizer or sgd(model)
    losses = []
    for _ in range(steps):
        loss = loss_of(call(model, batch()))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(None if loss.is_meta else loss.item())
    return losses


def call(model, inputs):
    if isinstance(inputs, dict):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def torch_flops(model, inputs):
    """torch's own count of a forward and backward, on a copy with attention left unfused."""
    twin = copy.deepcopy(model)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        loss_of(call(twin, inputs)).backward()
    return counter.get_total_flops()


def clean(run):
    """The run's snapshot, which must show no failure of ours."""
    snapshot = run.snapshot()
    assert not any(snapshot.errors.values()), snapshot.errors
    return snapshot


def our_calls(action):
    """How many functions of ours it calls, which a busy machine does not change."""
    modules = []

    def note(frame, event, _):
        if event == "call":
            modules.append(frame.f_globals.get("__name__") or "")

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return sum(name.startswith("otel_train") for name in modules)


def needs_torch(version, feature):
    if torch.__version__ < version:
        pytest.skip(f"{feature} needs torch {version}")


def pretended_ddp(model):
    """For a pretended world, whose all-reduce gives DDP no result."""
    from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

    ddp = nn.parallel.DistributedDataParallel(model)
    ddp.register_comm_hook(None, noop_hook)
    return ddp


@contextlib.contextmanager
def pretended_world(rank, size):
    """This process as one rank of several. Its collectives move no data."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()
