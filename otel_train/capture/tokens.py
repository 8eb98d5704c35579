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
from otel_train.capture.patches import Args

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
_MASK_NAME = re.compile(r"mask")
_LABEL_NAME = re.compile(r"label|target|^y$")
_FEATURE_NAME = re.compile(r"pos|type|segment")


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
    if len(embedded) > 1 or entry.unnamed_embeddings:
        embedded = _that_were_given(embedded, entry, inputs)
    if has_floats and not entry.names_its_tokens and not any(map(is_integral, inputs.tensors)):
        # It made the ids up from the floats, as a codebook does, unless the floats are ids.
        embedded = [s for s in embedded if any(s == tuple(t.shape) for t in inputs.tensors)]
    return [shape for shape in embedded if len(shape) > 1 or (shape and not has_floats)]


def _that_were_given(embedded: list[Shape], entry: Entry, inputs: Inputs) -> list[Shape]:
    """One lookup for each input of ids. The others are of positions, or of the same ids again."""
    patterns = [_MASK_NAME, *([] if entry.two_sided else [_LABEL_NAME])]
    patterns += [_FEATURE_NAME] if entry.unnamed_embeddings else []
    others = {id(t) for n, t in inputs.named.items() if any(p.search(str(n)) for p in patterns)}
    rest, found, unmatched = list(embedded), [], []
    for ids in (tuple(t.shape) for t in inputs.tensors if t.dtype in _IDS and id(t) not in others):
        if fitting := [shape for shape in rest if _is_lookup_of(ids, shape)]:
            found.append(max(fitting, key=math.prod))
            rest.remove(found[-1])
        else:
            unmatched.append(ids)
    # A recurrent decoder looks its input up one position at a time.
    for ids in (ids for ids in unmatched if len(ids) == 2):
        columns = [s for s in rest if math.prod(s) in ids and math.prod(s) == max(s, default=0)]
        rows = math.prod(columns[0]) if len(columns) > 1 else 0
        if rows and len(columns) * rows <= math.prod(ids):
            found.append((rows, len(columns)) if entry.batch_first else (len(columns), rows))
            rest = [shape for shape in rest if shape not in columns]
    return found or ([max(embedded, key=math.prod)] if entry.unnamed_embeddings else embedded)


def _is_lookup_of(ids: Shape, shape: Shape) -> bool:
    """It may be transposed or flattened. A decoder is often given all but the last position."""
    if len(shape) == len(ids):
        return 0 <= sum(ids) - sum(shape) <= 1
    return math.prod(shape) == math.prod(ids)


def samples_without_tokens(entry: Entry, inputs: Inputs, args: Args) -> int | None:
    """The rows of the first input that is more than a vector, or the images in a list."""
    images = args[0] if args and isinstance(args[0], list | tuple) and entry.has_conv2d else ()
    if images and all(isinstance(i, Tensor) and i.dim() == 3 and len(i) in (1, 3) for i in images):
        return len(images)
    if len(sizes := inputs.leading_sizes()) > 1:
        return rows_and_length(sizes, entry.batch_first)[0]
    return sizes[0] if sizes else None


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
            mean = (lengths * spans).sum() / lengths.sum()
        elif isinstance(positions, Tensor) and positions.dim() <= 2 and not positions.is_meta:
            spans = 2.0 * private.local_part(positions) + 1
            if window is not None:
                spans = spans.masked_fill(spans > 2 * window, window)
            mean = spans.mean()
        else:
            return
        forward.spans = {**forward.spans, window: stage(mean)}
