"""What torchtitan needs in order to run with no GPU and no network. Import it before torchtitan.

With CUDA_VISIBLE_DEVICES empty the ranks are CPU ranks, whose values are real. Otherwise they run
on the stand-in.
"""

import json
import os
import random
import types
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled", TOKENIZERS_PARALLELISM="false")

import tokenizers
import torch
from torch.distributed import fsdp
from torch.nn import attention
from torch.nn.attention import flex_attention

ON_CPU = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
_kernels = torch.library.Library("aten", "IMPL")


def _attend(q, k, v, *_, **__):
    """It attends to nothing. Attention stays the one fused operator that it is on a GPU."""
    output, log_sums = q.new_zeros(*q.shape[:-1], v.size(-1)), torch.zeros(q.size(1), q.size(0))
    return output, log_sums, torch.zeros(2, dtype=torch.uint64), torch.zeros(0), torch.zeros(0)


def _attend_backward(_, q, k, v, *__, **___):
    return tuple(map(torch.zeros_like, (q, k, v)))


def _shard_with_sums(modules, shard=fsdp.fully_shard, **options):
    """gloo has no scaled sum."""
    result = shard(modules, **options)
    for module in modules if isinstance(modules, list) else [modules]:
        module.set_force_sum_reduction_for_comms(True)
    return result


def _make_the_cpu_a_device():
    torch._utils._get_available_device_type = lambda: "cpu"
    vars(torch.cpu).update(
        get_device_name=lambda *_: "cpu",
        get_device_properties=lambda *_: types.SimpleNamespace(total_memory=1 << 34),
        memory_stats=lambda *_: {},
        reset_peak_memory_stats=lambda *_: None,
        empty_cache=lambda: None,
    )
    _kernels.impl("_flash_attention_forward", _attend, "CPU")
    _kernels.impl("_flash_attention_backward", _attend_backward, "CPU")
    fsdp.fully_shard = _shard_with_sums
    flex_attention._validate_device = lambda *_: None
    os.environ["LOCAL_RANK"] = "0"
    from torchtitan.distributed import utils

    utils.set_pg_timeouts = lambda *_, **__: None


def write_assets(folder, words_in_a_document):
    """A made-up vocabulary and text, where torchtitan's debug recipes look for theirs."""
    words, draw = [f"w{number}" for number in range(200)], random.Random(0)
    vocabulary = {word: index for index, word in enumerate(["<s>", "</s>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    assets = Path(folder, "tests", "assets")
    for name in ("tokenizer", "c4_test"):
        (assets / name).mkdir(parents=True)
    tokenizer.save(str(assets / "tokenizer" / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    (assets / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(special))
    count = 160_000 // words_in_a_document
    texts = (" ".join(draw.choices(words, k=words_in_a_document)) for _ in range(count))
    lines = (json.dumps({"text": text}) + "\n" for text in texts)
    (assets / "c4_test" / "data.json").write_text("".join(lines))


attention.activate_flash_attention_impl = lambda *_, **__: None
if ON_CPU:
    _make_the_cpu_a_device()
