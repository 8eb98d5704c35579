"""FLOPs per token of a small Llama and its variants, against answers worked out by hand."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import otel_train
from tests.support.counting import count_by
from tests.support.models import T_FLOPS_PER_TOKEN, clean, ids, model_t, needs_torch, train


def checkpointed(reentrant):
    model = model_t()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def lora():
    return get_peft_model(model_t(), LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))


def head_only():
    model = model_t().requires_grad_(False)
    model.lm_head.requires_grad_(True)
    return model


def packed():
    positions = torch.cat([torch.arange(length) for length in (8, 24, 32)])[None]
    return {"input_ids": ids(1, 64), "position_ids": positions, "use_cache": False}


def mixtral(**changes):
    return model_t("mixtral", num_local_experts=8, num_experts_per_tok=2, **changes)


CASES = {
    "plain": (model_t, ids, {}, T_FLOPS_PER_TOKEN),
    "tied": (lambda: model_t(tie_word_embeddings=True), ids, {}, T_FLOPS_PER_TOKEN),
    "eager": (lambda: model_t(attention="eager"), ids, {}, T_FLOPS_PER_TOKEN),
    "reentrant": (lambda: checkpointed(True), ids, {}, T_FLOPS_PER_TOKEN),
    "non-reentrant": (lambda: checkpointed(False), ids, {}, T_FLOPS_PER_TOKEN),
    "length 8": (model_t, lambda: ids(2, 8), {}, 602_112),
    "causal": (model_t, ids, {"attention": "causal"}, 614_400),
    "causal eager": (lambda: model_t(attention="eager"), ids, {"attention": "causal"}, 614_400),
    "1 KV head": (lambda: model_t(num_key_value_heads=1), ids, {}, 565_248),
    "head_dim 32": (lambda: model_t(head_dim=32), ids, {}, 884_736),
    "LoRA": (lora, ids, {}, 424_960),
    "head only": (head_only, ids, {}, 245_760),
    "Mixtral": (mixtral, ids, {}, 940_032),
    "Mixtral, expert by expert": (
        lambda: mixtral(experts_implementation="eager"),
        ids,
        {},
        940_032,
    ),
    "window": (lambda: model_t("mistral", sliding_window=8), ids, {}, 602_112),
    "window eager": (
        lambda: model_t("mistral", sliding_window=8, attention="eager"),
        ids,
        {},
        602_112,
    ),
    "packed": (model_t, packed, {}, 629_760),
    # Documents of 8, 24 and 32 see 8, 16 and 16 positions: 15 on average.
    "packed window": (lambda: model_t("mistral", sliding_window=16), packed, {}, 612_864),
}


@pytest.mark.parametrize("source", ["observed", "twin", "formula"])
@pytest.mark.parametrize("case", CASES)
def test_flops_per_token(monkeypatch, case, source):
    build, batch, options, expected = CASES[case]
    if case == "window":
        needs_torch("2.6", "transformers' sliding mask for SDPA")
    if source == "twin" and "Mixtral" in case:
        source = "formula"  # fake tensors can run neither a loop over experts nor these fp32 ones
    count_by(monkeypatch, source)
    model = build()
    run = otel_train.instrument(model, **options)
    train(model, 5, batch)
    now = clean(run)
    assert (now.token_flops, now.info["flops_source"]) == (expected, source)
    assert now.flops == expected * now.tokens


def test_parameters_count_tied_weights_once():
    assert clean(otel_train.instrument(model_t())).parameters == 115_008
    tied = model_t(tie_word_embeddings=True)
    assert clean(otel_train.instrument(tied)).parameters == 115_008 - 256 * 64
    assert clean(otel_train.instrument(lora())).trainable_parameters == 2 * 2 * 2 * 4 * 64
