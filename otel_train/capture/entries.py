"""Chooses the modules through which a forward can enter the model, and hooks them."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from otel_train.capture import model as structure
from otel_train.capture import private
from otel_train.capture.batches import positional_names, traceable
from otel_train.capture.patches import Args, Kwargs, Patches
from otel_train.capture.taps import Tap
from otel_train.capture.traced import Mailbox

# These would make our hooks a part of the model that they produce, or refuse a hooked one.
_CONVERTERS = (
    ("torch.jit._recursive", "create_script_module"),
    ("torch.export._trace", "_export"),
    ("torch.cuda", "make_graphed_callables"),
    ("torch.cuda.graphs", "make_graphed_callables"),
    ("torch.xpu", "make_graphed_callables"),
    ("transformer_engine.pytorch.graph", "_make_graphed_callables"),
)


class Entry:
    """A module that the script may call: the model, or a part of it that bypasses its hooks."""

    def __init__(self, module: nn.Module, model: nn.Module, *, whole: bool, first: bool) -> None:
        self.module = weakref.ref(module)
        self.model = weakref.ref(model)
        self.whole = whole
        # Of several stages on one rank, only the first counts tokens and samples.
        self.counts_batch = first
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
        self.is_stage = False
        # Into how many parts sequence parallelism has cut a later stage's input.
        self.sequence_shards: int | None = None
        self.called = False
        self.tap: Tap | None = None
        self.routines: dict[Hashable, Any] = {}


class Listener(NamedTuple):
    enter: Callable[..., Any]
    leave: Callable[..., Any]
    embed: Callable[..., Any]


def autocast_dtype(device_type: str) -> torch.dtype | None:
    if device_type in ("cuda", "cpu", "xpu") and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def _parts(module: nn.Module, listed: bool = False) -> Iterator[tuple[nn.Module, bool]]:
    """The nearest descendants that have a forward and weights, and whether each is in a list."""
    for child in module.children():
        child = structure.unwrap(child)
        if inspect.getattr_static(type(child), "forward") is nn.Module.forward:
            yield from _parts(child, listed or len(list(child.children())) > 8 or _is_list(child))
        elif next(child.parameters(), None) is not None:
            yield child, listed or _is_list(module)


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential) or any(
        name.isdigit() for name, _ in module.named_children()
    )


class Entries:
    def __init__(self, patches: Patches, mailbox: Mailbox, listener: Listener) -> None:
        self.all: list[Entry] = []
        self._mailbox = mailbox
        self._listener = listener
        self._layers: list[int] = []
        self._layers_hooked = True
        self._bypassed = False
        self._embedding_taps: list[Tap] = []
        patches.on_undo(self._remove)
        for module, name in _CONVERTERS:
            patches.wrap_when_imported(
                module, name, "", before=self._lift, after=lambda lifted, _: lifted.close()
            )

    def add(self, model: nn.Module, *, first: bool) -> None:
        wholes = [model, *filter(None, [structure.adapted(model)])]
        for embedding in structure.token_embeddings(model):
            self._embedding_taps.append(Tap(embedding, None, self._embedding_hook(first)))
        for module in wholes:
            self._add(Entry(module, model, whole=True, first=first))
        for part, listed in dict(_parts(wholes[-1])).items():
            # A hook takes an encoder layer off its fused inference path, which changes results.
            if not isinstance(part, torch.jit.ScriptModule | nn.TransformerEncoderLayer):
                self._layers += [len(self.all)] if listed else []
                self._add(Entry(part, model, whole=False, first=first))

    def note_call(self, entry: Entry) -> None:
        """Listed layers stay hooked only if the model is ever bypassed: depth must cost nothing."""
        # A head that is called on its own, as for a chunked loss, says nothing of the layers.
        self._bypassed |= not entry.whole and (entry.has_embedding or not self.all[0].has_embedding)
        if self._layers_hooked != self._bypassed:
            self._hook_layers(self._bypassed)

    def _hook_layers(self, wanted: bool) -> None:
        self._layers_hooked = wanted
        for index in self._layers:
            entry = self.all[index]
            if entry.tap is not None:
                entry.tap.remove()
            entry.tap = self._tap(index, entry) if wanted else None

    def _add(self, entry: Entry) -> None:
        entry.tap = self._tap(len(self.all), entry)
        self.all.append(entry)

    def _tap(self, index: int, entry: Entry) -> Tap | None:
        if (hooked := entry.module()) is None:
            return None
        mailbox, (enter, leave, _), whole = self._mailbox, self._listener, entry.whole

        def before(module: nn.Module, args: Args, kwargs: Kwargs) -> None:
            if not is_dynamo_compiling():
                enter(entry, module, args, kwargs)
            elif torch.is_grad_enabled():
                kept = {name: traceable(value) for name, value in kwargs.items()}
                mailbox.post("enter", index, module.training, [traceable(a) for a in args], kept)
            elif whole and not module.training:
                mailbox.post_eval()

        def after(module: nn.Module, args: Args, output: Any) -> None:
            if not is_dynamo_compiling():
                leave(entry, module, output)
            elif torch.is_grad_enabled():
                mailbox.post("leave", index)

        private.skip_frames(before, callees=True)
        private.skip_frames(after, callees=True)
        return Tap(hooked, before, after)

    def _embedding_hook(self, first: bool) -> Callable[..., None]:
        mailbox, embed = self._mailbox, self._listener.embed

        def after(module: nn.Module, args: Args, output: Any) -> None:
            if not is_dynamo_compiling():
                embed(first, module, args, output)
            elif torch.is_grad_enabled() and isinstance(output, torch.Tensor):
                dtype = autocast_dtype(output.device.type) or output.dtype
                mailbox.post("embed", tuple(output.shape[:-1]), dtype)

        private.skip_frames(after, callees=True)
        return after

    def _taps(self) -> list[Tap]:
        return [*self._embedding_taps, *(entry.tap for entry in self.all if entry.tap)]

    def _lift(self, args: Args, kwargs: Kwargs) -> ExitStack:
        lifted = ExitStack()
        for tap in self._taps():
            lifted.enter_context(tap.lifted())
        return lifted

    def _remove(self) -> None:
        for tap in self._taps():
            tap.remove()
