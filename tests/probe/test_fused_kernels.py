"""A fused kernel is one operator with a known cost, and the rest of the model is still observed."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import otel_train
from tests.support.counting import count_by
from tests.support.models import clean, ids, train

WIDTH, HEADS, HIDDEN, WORDS, LENGTH = 32, 4, 96, 32, 24
WEIGHT_FLOPS = 6 * WIDTH * (4 * WIDTH + 3 * HIDDEN + WORDS)


@torch.library.custom_op("test_fused_kernels::flash_attn_forward", mutates_args=())
def flash(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, cu_seqlens_q: torch.Tensor | None = None
) -> torch.Tensor:
    return v.clone()


flash.register_fake(lambda q, k, v, cu_seqlens_q=None: torch.empty_like(v))
flash.register_autograd(lambda ctx, grad: (grad, grad, grad, None)[: len(ctx.needs_input_grad)])


class FlashAttnFunc(torch.autograd.Function):
    """As in flash-attn, it calls an operator that is named like it."""

    @staticmethod
    def forward(ctx, q, k, v):
        return flash(q.contiguous(), k, v)

    @staticmethod
    def backward(ctx, grad):
        return grad, grad, grad


class FlashAttnQKVPackedFunc(torch.autograd.Function):
    @staticmethod
    def forward(ctx, qkv):
        return qkv.sum(2)

    @staticmethod
    def backward(ctx, grad):
        return torch.stack([grad] * 3, 2)


class PlainAttentionFunc(FlashAttnFunc):
    @staticmethod
    def forward(ctx, q, k, v):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return (q @ k.mT @ v).transpose(1, 2)


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()


class ChunkGatedDeltaRuleFunction(FlashAttnFunc):
    @staticmethod
    def forward(ctx, q, k, v):
        return Normalise.apply(q.clone()) + Normalise.apply(k) + v


class Stacked(nn.Linear):
    """torchtitan keeps the gate's and the up projection's weights in one (2, out, in) tensor."""

    def __init__(self):
        super().__init__(WIDTH, HIDDEN, bias=False)
        self.weight = nn.Parameter(torch.randn(2, HIDDEN, WIDTH) / WIDTH)

    def forward(self, x):
        return functional.linear(x, self.weight.flatten(0, 1)).chunk(2, -1)


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.wqkv, self.wo = (nn.Linear(WIDTH, n * WIDTH, bias=False) for n in (3, 1))
        self.attend = attend

    def forward(self, x, *masks):
        qkv = self.wqkv(x).unflatten(-1, (3, HEADS, -1))
        return self.wo(self.attend(*qkv.unbind(2), *masks).flatten(2))


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attention, self.w13 = Attention(attend), Stacked()
        self.w2, self.activate = nn.Linear(HIDDEN, WIDTH, bias=False), swiglu

    def forward(self, x, *masks):
        x = x + self.attention(x, *masks)
        return x + self.w2(self.activate(*self.w13(x)))


class Decoder(nn.Module):
    def __init__(self, attend=flash):
        super().__init__()
        self.tok_embeddings = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList([Block(attend)])
        self.lm_head = nn.Linear(WIDTH, WORDS, bias=False)

    def forward(self, input_ids, cu_seqlens=None, attention_mask=None):
        masks = [mask for mask in (cu_seqlens, attention_mask) if mask is not None]
        return self.lm_head(self.layers[0](self.tok_embeddings(input_ids), *masks))


def swiglu(gate, up):
    return functional.silu(gate) * up


def transposed(first, second):
    def attend(*tensors):
        return flash(*(tensor.transpose(first, second) for tensor in tensors)).transpose(
            first, second
        )

    return attend


def varlen(q, k, v, bounds):
    return flash(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), bounds).view_as(v)


def counted(model, batch=lambda: ids(2, LENGTH), steps=3):
    run = otel_train.instrument(model)
    train(model, steps, batch)
    now = clean(run)
    return now.token_flops, now.info.get("flops_source")


KERNELS = {
    "operator": flash,
    "heads first": transposed(1, 2),
    "positions first": transposed(0, 1),
    "function around an operator": FlashAttnFunc.apply,
    "one tensor": lambda *qkv: FlashAttnQKVPackedFunc.apply(torch.stack(qkv, 2)),
    "function with plain products": PlainAttentionFunc.apply,
}


@pytest.mark.parametrize("source", ["observed", "twin"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_attention_is_charged_once_however_its_kernel_is_called(monkeypatch, kernel, source):
    count_by(monkeypatch, source)
    assert counted(Decoder(KERNELS[kernel])) == (WEIGHT_FLOPS + 12 * WIDTH * LENGTH, source)


def test_the_formula_charges_stacked_matrices_in_full(monkeypatch):
    count_by(monkeypatch, "formula")
    assert counted(Decoder()) == (WEIGHT_FLOPS + 12 * WIDTH * LENGTH, "formula")


def test_the_delta_rule_costs_three_products_with_its_state():
    flops, _ = counted(Decoder(ChunkGatedDeltaRuleFunction.apply))
    assert flops == WEIGHT_FLOPS + 18 * HEADS * (WIDTH // HEADS) ** 2


def test_a_kernel_for_documents_is_charged_for_each_document():
    bounds = torch.tensor([0, 6, 24, 48], dtype=torch.int32)
    flops, _ = counted(Decoder(varlen), lambda: (ids(2, LENGTH), bounds))
    assert flops == pytest.approx(WEIGHT_FLOPS + 12 * WIDTH * (6**2 + 18**2 + 24**2) / 48)


def test_padding_that_is_taken_out_for_the_kernel_still_counts():
    def unpadded(q, k, v, mask):
        bounds = functional.pad(mask.sum(1).cumsum(0), (1, 0))
        return v.index_put((mask,), flash(q[mask], k[mask], v[mask], bounds))

    def batch():
        return ids(2, LENGTH), None, torch.arange(LENGTH) < torch.randint(2, LENGTH, (2, 1))

    assert counted(Decoder(unpadded), batch, 12) == (WEIGHT_FLOPS + 12 * WIDTH * LENGTH, "observed")


def test_documents_that_the_model_makes_up_itself_give_no_flops(capfd):
    model = Decoder(lambda *qkv: varlen(*qkv, torch.tensor([0, 6, 48])))
    assert counted(model) == (None, None)
    otel_train.current().close()
    assert "documents whose bounds are no argument" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("activate", "more", "source"),
    [
        (swiglu, 0, "observed"),
        (lambda gate, up: (gate @ torch.eye(HIDDEN)) * up, 4 * HIDDEN**2, "twin"),
    ],
    ids=["elementwise", "with a product"],
)
def test_a_compiled_function_in_an_eager_model_is_compiled_once_and_counted(activate, more, source):
    torch.compiler.reset()
    model, graphs = Decoder(), []
    model.layers[0].activate = torch.compile(
        activate, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert counted(model, steps=10) == (WEIGHT_FLOPS + 12 * WIDTH * LENGTH + more, source)
    assert len(graphs) == 1


def test_a_compiled_function_that_closes_over_a_module_leaves_no_trace_in_it():
    torch.compiler.reset()
    model = Decoder()
    (block := model.layers[0]).register_buffer("calls", torch.zeros(()))

    def activate(gate, up):
        block.calls = block.calls + 1
        return swiglu(gate, up)

    block.activate = torch.compile(activate, backend="eager")
    flops, _ = counted(model)
    assert (type(block.calls), block.calls.item()) == (torch.Tensor, 3)
    assert flops == WEIGHT_FLOPS + 12 * WIDTH * LENGTH


def test_the_scripts_own_modes_keep_their_order_around_a_compiled_function():
    torch.compiler.reset()
    compiled, model = torch.compile(swiglu, backend="eager"), Decoder()

    def activate(gate, up):
        with torch.device("meta"):
            result = compiled(gate, up)
            assert torch.empty(1).is_meta
        assert torch.empty(1).is_cpu
        return result

    model.layers[0].activate = activate
    assert counted(model) == (WEIGHT_FLOPS + 12 * WIDTH * LENGTH, "observed")
