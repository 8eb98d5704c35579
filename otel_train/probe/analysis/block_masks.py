"""Finds how far a token attends under flex_attention's BlockMask, with no sync.

A token's span is the most keys seen by any query that sees it. That gives its document, its
sliding window or, under a plain causal mask, its row. The blocks only bound it: a block that is
partly masked may let anything from one pair to nearly all through.
"""

from __future__ import annotations

import inspect
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_MAX_RULES = 32


def span_bounds(mask: Any) -> tuple[Tensor, Tensor]:
    """The least and the most that the mean span can be."""
    keys = mask.shape[-1]
    size = mask.BLOCK_SIZE[-1]
    columns = -(-keys // size)
    partial = _dense(mask.kv_num_blocks, mask.kv_indices, columns)
    if mask.full_kv_num_blocks is None:
        full = torch.zeros_like(partial)
    else:
        full = _dense(mask.full_kv_num_blocks, mask.full_kv_indices, columns)
    # The causal half of a block counts whole, if a full block beside it shows nothing else cuts it.
    left_is_full = functional.pad(full, (1, 0))[..., :-1]
    below_is_full = functional.pad(full, (0, 0, 0, 1))[..., 1:, :]
    diagonal = torch.eye(*partial.shape[-2:], dtype=torch.bool, device=partial.device)
    sure = full | (partial & diagonal & (left_is_full | below_is_full))
    least, most = (_mean_span(blocks) * size for blocks in (sure, full | partial))
    return least.clamp(max=keys), most.clamp(max=keys)


def _dense(counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    """Each row lists its blocks first. The rest of the list goes to a column that is cut off."""
    is_listed = torch.arange(indices.size(-1), device=indices.device) < counts.unsqueeze(-1)
    places = torch.where(is_listed, indices, columns).clamp(0, columns).long()
    dense = torch.zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool, device=places.device)
    return dense.scatter(-1, places, True)[..., :columns]


def _mean_span(blocks: Tensor) -> Tensor:
    seen_by_row = blocks.sum(-1, keepdim=True, dtype=torch.int32)
    return (blocks * seen_by_row).amax(-2).float().mean()


def window_of(mask: Any) -> int | None:
    """A sliding window that the mask's rule holds. It is believed only if the blocks fit it."""
    rules = [mask.mask_mod]
    for rule in islice(rules, _MAX_RULES):
        held = inspect.getclosurevars(rule).nonlocals if inspect.isfunction(rule) else {}
        for name, value in held.items():
            if "window" in name and type(value) is int and value > 0:
                return value
            rules += filter(callable, value if isinstance(value, tuple | list) else [value])
    return None
