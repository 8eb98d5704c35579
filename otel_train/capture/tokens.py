"""Counts a batch's tokens, padding, labels and packed documents."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from otel_train.capture import private
from otel_train.capture.batches import Inputs, is_integral
from otel_train.capture.drafts import Forward
from otel_train.capture.entries import Entry
from otel_train.capture.late import Scalar

Shape = tuple[int, ...]
Stage = Callable[[Any], Scalar]

# Each mask's name, and whether it marks the real positions rather than the padding.
_MASKS = {
    "attention_mask": True,
    "decoder_attention_mask": True,
    "src_key_padding_mask": False,
    "tgt_key_padding_mask": False,
    "key_padding_mask": False,
}
_LABELS = ("labels", "targets", "target")
_IDS = (torch.int64, torch.int32)
_NOT_IDS = re.compile(r"label|^targets?$|^y$|mask|pos|type|segment")


def token_shapes(entry: Entry, inputs: Inputs, embedded: list[Shape]) -> list[Shape]:
    """The shape of each token input: as the arguments name it, else as the embedding saw it."""
    if entry.encoder_decoder and len(embedded) == 2:
        return embedded
    named = inputs.named
    if "input_ids" in named or "inputs_embeds" in named:
        ids = named.get("input_ids")
        shape = tuple(named["inputs_embeds"].shape[:-1] if ids is None else ids.shape)
        decoder = named.get(
            "decoder_input_ids", named.get("labels") if entry.encoder_decoder else None
        )
        return [shape] if decoder is None else [shape, tuple(decoder.shape)]
    # One id for each row of floats is a class or a time step, not a text.
    has_floats = any(not is_integral(t) and len(t.shape) > 1 for t in inputs.tensors)
    if not embedded:
        # The embedding is no module, was compiled before it was hooked, or has been replaced.
        found = next((t for t in inputs.tensors if t.dtype in _IDS and len(t.shape) == 2), None)
        is_text = entry.has_embedding or not has_floats
        return [tuple(found.shape)] if is_text and found is not None else []
    if entry.unnamed_embeddings:
        embedded = _that_were_given(embedded, inputs)
    return [shape for shape in embedded if len(shape) > 1 or (shape and not has_floats)]


def _that_were_given(embedded: list[Shape], inputs: Inputs) -> list[Shape]:
    """One lookup for each input of ids. The others are of positions, which the model made up."""
    others = {id(t) for name, t in inputs.named.items() if _NOT_IDS.search(str(name))}
    rest, found = list(embedded), []
    for ids in (t for t in inputs.tensors if t.dtype in _IDS and id(t) not in others):
        # A decoder is often given its input less the last position.
        fitting = [
            s for s in rest if len(s) == len(ids.shape) and 0 <= sum(ids.shape) - sum(s) <= 1
        ]
        if fitting:
            found.append(max(fitting, key=math.prod))
            rest.remove(found[-1])
    return found or [max(embedded, key=math.prod)]


def rows_and_length(shape: Shape, batch_first: bool | None) -> tuple[int | None, int]:
    if len(shape) < 2:
        return None, shape[0]
    if batch_first is None:
        return (shape[0] if shape[0] == shape[1] else None), shape[0]
    return (shape[0], shape[-1]) if batch_first else (shape[1], shape[0])


def add_tokens(forward: Forward, shapes: list[Shape], *, batch_first: bool | None) -> None:
    if shapes:
        if forward.tokens is None:
            forward.samples, forward.length = rows_and_length(shapes[0], batch_first)
        forward.tokens = (forward.tokens or 0) + sum(map(math.prod, shapes))


def add_masks(forward: Forward, inputs: Inputs, shapes: list[Shape], stage: Stage) -> None:
    sizes = [math.prod(shape) for shape in shapes]
    for name, tensor in inputs.named.items():
        if name not in _MASKS and name not in _LABELS:
            continue
        if not isinstance(tensor, Tensor) or tensor.numel() not in sizes or tensor.is_meta:
            continue
        tensor = private.local_part(tensor)
        if name in _LABELS:
            if is_integral(tensor):
                forward.labels += (stage(torch.count_nonzero(tensor >= 0)),)
        elif tensor.dim() <= 2:
            real = tensor if _MASKS[name] else tensor == 0
            forward.padding += ((tensor.numel(), stage(torch.count_nonzero(real))),)


def add_documents(
    forward: Forward, inputs: Inputs, windows: Collection[int | None], stage: Stage
) -> None:
    """Find how far tokens attend in rows that are packed with documents.

    Over a document of d tokens, 2·position + 1 adds up to d², so the mean of that over the
    batch is the mean length of a token's document. Past a window of w, each token adds w.
    """
    named = inputs.named
    mask = named.get("attention_mask")
    if mask is not None and len(mask.shape) == 2:
        return  # then positions restart for the padding's sake, and attention is not cut
    positions = named.get("position_ids", named.get("positions"))
    bounds = named.get("cu_seq_lens_q", named.get("cu_seqlens"))
    for window in windows:
        if isinstance(bounds, Tensor) and bounds.dim() == 1 and not bounds.is_meta:
            lengths = bounds.diff().float()
            spans = lengths if window is None else lengths.clamp(max=window)
            forward.spans = {
                **forward.spans,
                window: stage((lengths * spans).sum() / lengths.sum()),
            }
        elif isinstance(positions, Tensor) and positions.dim() <= 2 and not positions.is_meta:
            spans = 2.0 * private.local_part(positions) + 1
            if window is not None:
                spans = spans.masked_fill(spans > 2 * window, window)
            forward.spans = {**forward.spans, window: stage(spans.mean())}
