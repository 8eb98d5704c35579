"""Tells a batch's tokens and samples from the shapes of its tensors."""

from __future__ import annotations

import math
import re

import torch
from torch import Tensor

from otel_train.core.patches import Args
from otel_train.probe.analysis.batches import Inputs, Shaped, is_integral, shape_of
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.compat import private

Shape = tuple[int, ...]

_IDS = (torch.int64, torch.int32)
_TEXT_NAME = re.compile(r"(?!decoder_)\w*input_ids(_\w+)?")
_EDGES_NAME = re.compile(r"edge_(index|indices|src|dst)|adj|adj_t|adjacency|senders")
_MASK_NAME = re.compile(r"mask")
_LABEL_NAME = re.compile(r"label|target|^y$")
_FEATURE_NAME = re.compile(r"pos|type|segment")


class Ragged(tuple[int, ...]):
    """The shape of ids whose rows differ in length. It reads as that of all their tokens."""

    rows: int


def ids_shape(ids: Shaped, features: int = 0) -> Shape:
    """Without the last `features` dimensions."""
    if not (isinstance(ids, Tensor) and ids.is_nested):
        return tuple(ids.shape[: len(ids.shape) - features])
    shape = Ragged((ids.numel() // (ids.size(-1) if features else 1),))
    shape.rows = ids.size(0)
    return shape


def token_shapes(hooked: HookedModule, inputs: Inputs, embedded: list[Shape]) -> list[Shape]:
    """The shape of each token input: as the arguments name it, else as the embedding saw it."""
    if hooked.encoder_decoder and len(embedded) == 2:
        return embedded
    named = inputs.named
    texts = [ids_shape(t) for name, t in inputs.found if _TEXT_NAME.fullmatch(str(name))]
    if len(texts) > 1 and embedded:
        # They may have been joined for one lookup, or some may not have been used.
        is_each_used = sum(map(math.prod, texts)) == sum(map(math.prod, embedded))
        if is_each_used or len(embedded) == 1:
            return texts if is_each_used else embedded
        return _matched(texts, embedded)[0] or embedded
    if "input_ids" in named or "inputs_embeds" in named:
        shapes = texts or [ids_shape(named["inputs_embeds"], 1)]
        decoder = named.get(
            "decoder_input_ids", named.get("labels") if hooked.encoder_decoder else None
        )
        return shapes if decoder is None else [*shapes, ids_shape(decoder)]
    if is_graph(inputs):
        return []
    # One id for each row of floats is a class or a time step, not a text.
    has_floats = any(not is_integral(t) and len(shape_of(t)) > 1 for t in inputs.tensors)
    if not embedded:
        # The embedding is no module, was compiled before it was hooked, or has been replaced.
        found = next((t for t in inputs.tensors if t.dtype in _IDS and len(shape_of(t)) == 2), None)
        is_text = hooked.has_embedding or not has_floats
        return [ids_shape(found)] if is_text and found is not None else []
    # Multi-token prediction may be given shifted copies of the ids, which share their positions.
    positions = [shape_of(tensor) for name, tensor in inputs.found if name == "positions"]
    if len(set(embedded)) == 1 and embedded[:1] == positions:
        return embedded[:1]
    if len(embedded) > 1 or hooked.unnamed_embeddings:
        embedded = _that_were_given(embedded, hooked, inputs)
    if has_floats and not hooked.names_its_tokens and not any(map(is_integral, inputs.tensors)):
        # It made the ids up from the floats, as a codebook does, unless the floats are ids.
        embedded = [s for s in embedded if any(s == shape_of(t) for t in inputs.tensors)]
    return [s for s in embedded if len(s) > 1 or isinstance(s, Ragged) or (s and not has_floats)]


def _matched(given: list[Shape], embedded: list[Shape]) -> tuple[list[Shape], ...]:
    """A lookup for each of the ids that have one, the other ids, and the other lookups."""
    found, unmatched, rest = [], [], list(embedded)
    for ids in given:
        if fitting := [shape for shape in rest if _is_lookup_of(ids, shape)]:
            found.append(max(fitting, key=math.prod))
            rest.remove(found[-1])
        else:
            unmatched.append(ids)
    return found, unmatched, rest


def _that_were_given(embedded: list[Shape], hooked: HookedModule, inputs: Inputs) -> list[Shape]:
    """One lookup for each input of ids. The others are of positions, or of the same ids again."""
    patterns = [_MASK_NAME, *([] if hooked.two_sided else [_LABEL_NAME])]
    patterns += [_FEATURE_NAME] if hooked.unnamed_embeddings else []
    given = [
        ids_shape(tensor)
        for name, tensor in inputs.found
        if tensor.dtype in _IDS and not any(pattern.search(str(name)) for pattern in patterns)
    ]
    found, unmatched, rest = _matched(given, embedded)
    # A recurrent decoder looks its input up one position at a time.
    for ids in (ids for ids in unmatched if len(ids) == 2):
        columns = [s for s in rest if math.prod(s) in ids and math.prod(s) == max(s, default=0)]
        rows = math.prod(columns[0]) if len(columns) > 1 else 0
        if rows and len(columns) * rows <= math.prod(ids):
            found.append((rows, len(columns)) if hooked.batch_first else (len(columns), rows))
            rest = [shape for shape in rest if shape not in columns]
    return found or ([max(embedded, key=math.prod)] if hooked.unnamed_embeddings else embedded)


def _is_lookup_of(ids: Shape, shape: Shape) -> bool:
    """It may be transposed or flattened. A decoder is often given all but the last position."""
    if len(shape) == len(ids):
        return 0 <= sum(ids) - sum(shape) <= 1
    return math.prod(shape) == math.prod(ids)


def stage_shape(hooked: HookedModule, inputs: Inputs) -> Shape | None:
    """A later stage is given (rows, length, width), or (tokens, width) beside their positions."""
    states = inputs.tensors[0] if hooked.is_stage and inputs.tensors else None
    if states is None or hooked.is_vision_stage:
        return None
    if is_integral(states):  # a first stage, perhaps traced into operators with no embedding
        return None if hooked.has_embedding or len(states.shape) != 2 else tuple(states.shape)
    indexed = (t for t in inputs.tensors if is_integral(t) and len(t.shape) == 1)
    if len(states.shape) == 2 and (positions := next(indexed, None)) is not None:
        return tuple(positions.shape)
    if len(states.shape) != 3:
        return None
    positions = inputs.named.get("positions")
    if positions is not None and len(positions.shape) == 2:
        # Sequence parallelism cuts the states, and leaves their positions whole.
        hooked.sequence_shards = max(positions.shape[1] // states.shape[1], 1)
    if hooked.sequence_shards is None:
        module = hooked.module()
        is_whole = hasattr(states, "placements")
        hooked.sequence_shards = (
            1 if module is None or is_whole else private.sequence_shards(module)
        )
    return (states.shape[0], states.shape[1] * hooked.sequence_shards)


def is_graph(inputs: Inputs) -> bool:
    """Whether it is given edges: by their name, or as two rows of indices into unbatched nodes."""
    if any(_EDGES_NAME.fullmatch(str(name)) and len(shape_of(t)) < 3 for name, t in inputs.found):
        return True
    shapes = [(t.dtype in _IDS, shape_of(t)) for t in inputs.tensors]
    has_nodes = any(not is_ids and len(s) == 2 and s[0] != 2 for is_ids, s in shapes[:1])
    return has_nodes and any(is_ids and len(s) == 2 and s[0] == 2 for is_ids, s in shapes)


def samples_without_tokens(hooked: HookedModule, inputs: Inputs, args: Args) -> int | None:
    """The rows of the first input that is more than a vector, the images in a list, or graphs."""
    named = inputs.named
    if is_graph(inputs):
        return shape_of(named["ptr"])[0] - 1 if "ptr" in named else None
    if "batch_sizes" in named:  # a PackedSequence, whose data has a row for each position
        return shape_of(named["sorted_indices"])[0] if "sorted_indices" in named else None
    images = args[0] if args and isinstance(args[0], list | tuple) and hooked.has_conv2d else ()
    if images and all(isinstance(i, Tensor) and i.dim() == 3 and len(i) in (1, 3) for i in images):
        return len(images)
    if len(sizes := inputs.leading_sizes()) > 1:
        return rows_and_length(sizes, hooked.batch_first)[0]
    return sizes[0] if sizes else None


def rows_and_length(shape: Shape, batch_first: bool | None) -> tuple[int | None, int]:
    if len(shape) < 2:
        return getattr(shape, "rows", None), shape[0]
    if batch_first is None:
        return (shape[0] if shape[0] == shape[1] else None), shape[0]
    return (shape[0], shape[-1]) if batch_first else (shape[1], shape[0])
