"""What is known of a module that the script may call."""

from __future__ import annotations

import weakref

from torch import nn

from otel_train.probe.analysis import structure
from otel_train.probe.analysis.batches import positional_names


class HookedModule:
    """The model itself, or a part of it through which the script may bypass the model's hooks.

    The thread that runs the model uses it.
    """

    def __init__(
        self, module: nn.Module, model: nn.Module, *, whole: bool, counts_batch: bool
    ) -> None:
        self.module = weakref.ref(module)
        self.model = weakref.ref(model)
        self.whole = whole
        # Of several stages on one rank, only the first counts tokens and samples.
        self.counts_batch = counts_batch
        self.is_stage = False
        # It is a stage of a vision model, so the positions in its input are no tokens.
        self.is_vision_stage = False
        # Into how many parts sequence parallelism has cut a later stage's input.
        self.sequence_shards: int | None = None
        self.called = False

    def describe(self, *, listed: bool) -> None:
        """Look at the module, as it is now. `listed` says that it is one of a list of layers."""
        module = self.module()
        assert module is not None
        self.names = positional_names(structure.adapted(module) or module)
        embeddings = structure.token_embeddings(module)
        self.has_embedding = bool(embeddings)
        self.encoder_decoder = bool(
            getattr(vars(module).get("config"), "is_encoder_decoder", False)
            or getattr(getattr(structure.adapted(module), "config", 0), "is_encoder_decoder", False)
        )
        self.names_its_tokens = structure.names_its_tokens(module)
        # Then some of them may be for positions or other features.
        self.unnamed_embeddings = len(embeddings) > 1 and not self.names_its_tokens
        # With an encoder and a decoder, the targets are a second text.
        self.two_sided = structure.is_two_sided(module)
        self.has_conv2d = any(isinstance(part, nn.Conv2d) for part in module.modules())
        # With layers that take (length, rows), only watching tells which way the inputs lie.
        self.batch_first: bool | None = None if structure.has_length_first_layers(module) else True
        self.is_lookup = structure.is_embedding(module)
        self.is_plain_lookup = type(module) is nn.Embedding and self.has_embedding
        # Its hooks may come off while the script calls the whole model.
        self.may_rest = not self.whole and (listed or self.is_plain_lookup)
        # The spans that its attention layers let a token see. None is the whole row.
        self.windows = {None, *map(structure.sliding_window, module.modules())}
