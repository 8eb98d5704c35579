"""The products inside the fused kernels whose cost is known, read from their arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from otel_train.probe.analysis.flops.products import Product
from otel_train.probe.compat import stack

Arguments = Mapping[str, Any]

ATTENTION = re.compile(r"attn(?!_gym)|attention|flash", re.I)
# These attend to fewer keys than their sizes show, or to none.
_OTHER_ATTENTION = re.compile(r"sparse|linear|lightning|nsa|block|chunk|recurrent|natten", re.I)
_DELTA_RULE = re.compile(r"delta_?rule|gdn|kda", re.I)
_SHORT_CONVOLUTION = re.compile(r"(causal|short)_?conv", re.I)
_DOCUMENT_BOUNDS = re.compile(r"cum?_seq")


def products_of(name: str, arguments: Arguments) -> list[Product] | None:
    """None if it is no kernel that we know, or is called in a way that we do not."""
    tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
    floats = [tensor for tensor in tensors if tensor.is_floating_point()]
    if _SHORT_CONVOLUTION.search(name):
        return _short_convolution(floats)
    if _DELTA_RULE.search(name):
        return _delta_rule([tensor for tensor in floats if tensor.dim() > 2])
    # A table of whole numbers picks the keys or their blocks.
    picks_keys = any(t.dim() > 1 and not t.is_floating_point() for t in tensors)
    if ATTENTION.search(name) and not _OTHER_ATTENTION.search(name) and not picks_keys:
        return _attention([tensor for tensor in floats if tensor.dim() > 2], arguments)
    return None


def _attention(tensors: list[Tensor], arguments: Arguments) -> list[Product] | None:
    """The heads may come before or after the positions, which leaves the cost of a key the same."""
    stacked = [tensor.size(-3) if tensor.dim() > 3 else 1 for tensor in tensors]
    if "qkv" in arguments and stacked[:1] == [3]:
        query = key = value = tensors[0]
    elif "kv" in arguments and stacked[1:2] == [2]:
        query, key, value = tensors[0], tensors[1], tensors[1]
    elif len(tensors) > 2 and tensors[0].dim() == tensors[1].dim() == tensors[2].dim():
        query, key, value = tensors[:3]
    else:
        return None
    if query.size(-1) != key.size(-1):
        return None
    heads = query.numel() // query.size(-1) // (3 if "qkv" in arguments else 1)
    is_packed = any(v is not None for n, v in arguments.items() if _DOCUMENT_BOUNDS.match(n))
    is_flat = query.dim() == 3 + ("qkv" in arguments)
    scores = Product(2 * heads * query.size(-1), [query], [key], key.shape[:-1], True)
    scores = scores._replace(
        is_per_key=True,
        window=window_in(arguments),
        packed_queries=len(query) if is_packed and is_flat else None,
    )
    mixing = scores._replace(flops=2 * heads * value.size(-1), left=[query, key], right=[value])
    return [scores, mixing]


def _delta_rule(tensors: list[Tensor]) -> list[Product] | None:
    """Each token reads, updates and reads again a state of keys by values, for each head."""
    if len(tensors) < 3:
        return None
    query, key, value = tensors[:3]
    return [Product(3 * 2 * value.numel() * key.size(-1), [query, key], [value], is_by_head=True)]


def _short_convolution(tensors: list[Tensor]) -> list[Product] | None:
    """Each channel has a filter of its own."""
    if len(tensors) < 2 or len(tensors[1]) not in tensors[0].shape:
        return None
    data, filters = tensors[:2]
    flops = 2 * data.numel() * filters.numel() // len(filters)
    return [Product(flops, [data], [filters], is_by_head=True)]


def window_in(arguments: Arguments) -> int | None:
    """How many positions a token sees, from FlashAttention's limits to its left and right."""
    sides = arguments.get("window_size")
    if not isinstance(sides, tuple | list) or len(sides) != 2:
        sides = arguments.get("window_size_left"), arguments.get("window_size_right")
    left, right = (side if type(side) is int and side >= 0 else None for side in sides)
    if arguments.get("causal") is True or arguments.get("is_causal") is True:
        right = 0
    return None if left is None or right is None else left + 1 + right


def window_on_stack() -> int | None:
    """That of a function, inside the running module, that takes FlashAttention's arguments."""
    for frame in stack.frames():
        if stack.module_of(frame) is not None:
            break
        names = frame.f_code.co_varnames
        if "window_size" in names or "window_size_left" in names:
            return window_in(stack.arguments_of(frame))
    return None
