"""MFU against published runs: the real models on the meta device, at the published step times."""

import pytest
import torch

import otel_train
from otel_train.aggregate.steps import StepTotals
from otel_train.core.peaks import peak_flops
from otel_train.core.records import StepRecord
from tests.support.models import Gpt, clean, gpt_flops, model_t, train

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
# PaLM has a gated MLP and one key-value head, so a Llama of its sizes has the same matrices.
PALM_540B = {
    "vocab_size": 256000,
    "hidden_size": 18432,
    "intermediate_size": 73728,
    "num_hidden_layers": 118,
    "num_attention_heads": 48,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "tie_word_embeddings": True,
}


def flops_per_token(sizes, length):
    with torch.device("meta"):
        model = model_t(**sizes)
    with otel_train.instrument(model) as run:
        train(model, 1, lambda: torch.zeros(1, length, dtype=torch.long, device="meta"))
    return clean(run).token_flops


def mfu(token_flops, tokens_per_second, peak):
    totals = StepTotals()
    step = StepRecord(2, 2, 0, 1.0, tokens=tokens_per_second, peak_flops=peak)
    totals.add(step._replace(flops=tokens_per_second * token_flops))
    return 100 * totals.values(0, 0)["mfu"]


def test_llama_8b_matches_nvidia_and_torchtitan():
    token_flops, h100 = (
        flops_per_token(LLAMA_8B, 8192),
        peak_flops("NVIDIA H100 80GB HBM3", "bfloat16"),
    )
    assert token_flops == 57_912_852_480
    found = [mfu(token_flops, rate, h100) for rate in (85_459 / 8, 5_762, 6_667)]
    assert found == pytest.approx([62.5, 33.7, 39.0], abs=0.06)


def test_palm_540b_matches_its_paper():
    assert mfu(flops_per_token(PALM_540B, 2048), 238_300 / 6144, 275e12) == pytest.approx(
        46.2, abs=0.05
    )


def test_an_unknown_device_gives_no_mfu_and_one_line_on_peak_flops(capfd):
    model = Gpt()
    with otel_train.instrument(model) as run:
        train(model, 3)
    assert (clean(run).mfu, clean(run).peak_flops) == (None, None)
    assert clean(run).flops_per_second == pytest.approx(gpt_flops() / clean(run).step_seconds)
    assert capfd.readouterr().err.count("peak_flops") == 1
