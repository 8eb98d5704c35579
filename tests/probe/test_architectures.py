"""FLOPs against torch's FlopCounterMode on an eager twin, both watched and as if compiled."""

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import otel_train
from tests.support.counting import count_by
from tests.support.models import T_SIZES, clean, ids, model_t, torch_flops, train

SMALL = {k: v for k, v in T_SIZES.items() if k != "num_key_value_heads"}
VISION = {**SMALL, "image_size": 32, "patch_size": 8}
MOE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "experts_implementation": "eager"}
LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
}
SEQ2SEQ = {"vocab_size": 256, "d_model": 64, "decoder_start_token_id": 0, "pad_token_id": 0}
LAYERS = {
    f"{side}_{k}": v
    for side in ("encoder", "decoder")
    for k, v in {"layers": 2, "attention_heads": 4, "ffn_dim": 128}.items()
}


def hf(name, **sizes):
    kind = getattr(transformers, name)
    return lambda: kind(kind.config_class(**sizes)).train()


def text(length=32, **others):
    return {"input_ids": ids(2, length), "labels": ids(2, length), **others}


def images():
    return torch.randn(2, 3, 32, 32)


def classified_images():
    return {"pixel_values": images(), "labels": torch.tensor([0, 1])}


def translation():
    return {"input_ids": ids(2, 32), "labels": ids(2, 12)}


def text_with_images():
    batch = text(pixel_values=images())
    batch["input_ids"][:, :16] = 255
    return batch


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.src_embed, self.tgt_embed = nn.Embedding(32, 32), nn.Embedding(32, 32)
        self.transformer = nn.Transformer(32, 4, 2, 2, 64)
        self.head = nn.Linear(32, 32)

    def forward(self, source, target):
        return self.head(self.transformer(self.src_embed(source), self.tgt_embed(target)))


class Einsums(nn.Module):
    """Raw parameters, one layer used three times, and a tied head that is no module."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 16)
        self.qkv = nn.Parameter(torch.randn(3, 16, 2, 8) / 8)

    def forward(self, tokens):
        x = self.embed(tokens)
        for _ in range(3):
            q, k, v = torch.einsum("...ld,ndhe->n...hle", x, self.qkv)
            scores = torch.einsum("bhqe,bhke->bhqk", q, k).softmax(-1)
            x = (scores @ v).transpose(1, 2).flatten(2)
        return functional.linear(x, self.embed.weight)


def autoencoder():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, stride=2, padding=1),
        nn.ReLU(inplace=True),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 3, dilation=2)),
        nn.ConvTranspose2d(8, 3, 4, stride=2),
    )


ARCHITECTURES = {
    "Llama, grouped queries": (lambda: model_t(num_key_value_heads=2), text),
    "GPT-2, fused Conv1D": (
        hf("GPT2LMHeadModel", **{k: v for k, v in SMALL.items() if "inter" not in k}),
        text,
    ),
    "GPT-NeoX": (hf("GPTNeoXForCausalLM", **SMALL), text),
    "Phi-3, fused projections": (lambda: model_t("phi3", pad_token_id=0), text),
    "Gemma 2": (lambda: model_t("gemma2", head_dim=16, attention="eager"), text),
    "Falcon": (
        hf(
            "FalconForCausalLM",
            vocab_size=256,
            hidden_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
        ),
        text,
    ),
    "BLOOM": (hf("BloomForCausalLM", vocab_size=256, hidden_size=64, n_layer=2, n_head=4), text),
    "OPT": (
        hf(
            "OPTForCausalLM",
            **{k: v for k, v in SMALL.items() if "inter" not in k},
            ffn_dim=128,
            word_embed_proj_dim=32,
        ),
        text,
    ),
    "Qwen2 MoE, shared expert": (
        lambda: model_t("qwen2_moe", num_experts=4, shared_expert_intermediate_size=64, **MOE),
        text,
    ),
    "DeepSeek-V3, latent attention": (
        lambda: model_t(
            "deepseek_v3",
            n_routed_experts=4,
            n_group=1,
            topk_group=1,
            first_k_dense_replace=1,
            **LATENT,
            **MOE,
        ),
        text,
    ),
    "Differential attention": (lambda: model_t("diffllama"), text),
    "BERT": (hf("BertForMaskedLM", **SMALL), text),
    "DistilBERT classifier": (
        hf(
            "DistilBertForSequenceClassification",
            vocab_size=256,
            dim=64,
            n_layers=2,
            n_heads=4,
            hidden_dim=128,
        ),
        lambda: {"input_ids": ids(), "labels": torch.tensor([0, 1])},
    ),
    "T5": (
        hf("T5ForConditionalGeneration", **SEQ2SEQ, d_kv=16, d_ff=128, num_layers=2, num_heads=4),
        translation,
    ),
    "BART": (hf("BartForConditionalGeneration", **SEQ2SEQ, **LAYERS), translation),
    "Whisper": (
        hf(
            "WhisperForConditionalGeneration",
            **SEQ2SEQ,
            **LAYERS,
            num_mel_bins=8,
            max_source_positions=20,
        ),
        lambda: {"input_features": torch.randn(2, 8, 40), "labels": ids(2, 12)},
    ),
    "ViT": (hf("ViTForImageClassification", **VISION), classified_images),
    "SigLIP, with an unused attention head": (
        hf("SiglipForImageClassification", vision_config=VISION),
        classified_images,
    ),
    "ResNet": (
        hf("ResNetForImageClassification", embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]),
        classified_images,
    ),
    "CLIP": (
        hf("CLIPModel", text_config=SMALL, vision_config=VISION, projection_dim=16),
        lambda: {"input_ids": ids(), "pixel_values": images(), "return_loss": True},
    ),
    "LLaVA": (
        hf(
            "LlavaForConditionalGeneration",
            text_config={"model_type": "llama", **T_SIZES},
            vision_config={"model_type": "clip_vision_model", **VISION},
            image_token_index=255,
        ),
        text_with_images,
    ),
    "nn.Transformer": (Translator, lambda: (ids(20, 2), ids(12, 2))),
    "einsum": (Einsums, ids),
    "autoencoder": (autoencoder, images),
}


@pytest.mark.parametrize("source", ["observed", "twin"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_flops_are_within_one_percent_of_torchs_count(monkeypatch, name, source):
    build, batch = ARCHITECTURES[name]
    count_by(monkeypatch, source)
    model = build()
    expected = torch_flops(model, batch())
    run = otel_train.instrument(model)
    train(model, 2, batch)
    assert clean(run).flops == pytest.approx(2 * expected, rel=0.01), run._faults.unknowns


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("T5", 88),
        ("BART", 88),
        ("Whisper", 24),
        ("nn.Transformer", 64),
        ("LLaVA", 64),
        ("CLIP", 64),
        ("BERT", 64),
        ("ViT", None),
        ("ResNet", None),
    ],
)
def test_tokens_are_the_positions_of_every_text_input(name, tokens):
    build, batch = ARCHITECTURES[name]
    model = build()
    run = otel_train.instrument(model)
    train(model, 1, batch)
    assert (clean(run).tokens, clean(run).samples) == (tokens, 2)
