"""A small byte-level transformer."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional

VOCABULARY = 256
LENGTH = 64
WIDTH = 128
HEAD_SIZE = 16
LAYERS = 4


class Block(nn.Module):
    """One transformer layer: attention, and then an MLP."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (
            nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4)
        )
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        normed = self.attention_norm(states)
        query, key, value = (
            projection(normed).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.out(attended.transpose(1, 2).flatten(2))
        result: Tensor = states + self.down(functional.gelu(self.up(self.mlp_norm(states))))
        return result


class ByteTransformer(nn.Module):
    """The whole model, or one of `stages` equal parts of it."""

    def __init__(self, stage: int = 0, stages: int = 1) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH) if stage == 0 else None
        self.positions = nn.Embedding(LENGTH, WIDTH) if stage == 0 else None
        self.blocks = nn.ModuleList(Block() for _ in range(max(LAYERS // stages, 1)))
        last = [nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)]
        self.head = nn.Sequential(*last) if stage == stages - 1 else None

    def forward(self, inputs: Tensor) -> Tensor:
        states = inputs
        if self.tokens is not None and self.positions is not None:
            states = self.tokens(inputs) + self.positions(torch.arange(inputs.size(1)))
        for block in self.blocks:
            states = block(states)
        return states if self.head is None else self.head(states)


def next_byte_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())
