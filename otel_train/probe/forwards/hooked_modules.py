"""Chooses the modules through which a forward can enter the model, and keeps them hooked."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import torch
from torch import nn

from otel_train.probe.analysis import structure
from otel_train.probe.analysis.hooked_module import HookedModule
from otel_train.probe.analysis.ownership import ModelReference
from otel_train.probe.compiled import CompiledEventQueue
from otel_train.probe.forwards.module_hooks import Callbacks, ModuleHooks, remove_strays
from otel_train.probe.light_steps import LightSteps


def _parts(module: nn.Module, listed: bool = False) -> Iterator[tuple[nn.Module, bool]]:
    """The nearest descendants that have a forward and weights, and whether each is in a list."""
    is_list = _is_list(module)
    for child in module.children():
        child = structure.unwrap(child)
        if inspect.getattr_static(type(child), "forward") is nn.Module.forward:
            yield from _parts(child, listed or len(list(child.children())) > 8 or _is_list(child))
        elif next(child.parameters(), None) is not None:
            yield child, listed or is_list


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential) or any(
        name.isdigit() for name, _ in module.named_children()
    )


class HookedModules:
    """The model and its parts, with their hooks. The script's threads use it."""

    def __init__(
        self, light: LightSteps, eager: Callbacks, traced: Callbacks, compiled: CompiledEventQueue
    ) -> None:
        self.all: list[HookedModule] = []
        self.is_on = False  # set by the patch that allows hooks on the model
        self._new_hooks = partial(
            ModuleHooks, light=light, eager=eager, traced=traced, compiled=compiled
        )
        self._models: list[tuple[ModelReference, bool]] = []
        self._hooks: dict[HookedModule, ModuleHooks] = {}
        self._embeddings: list[ModuleHooks] = []
        # Depth must cost nothing, so most parts stay hooked only if the model is bypassed.
        self._hooks_layers = True
        self._is_bypassed = False

    def add(self, model: nn.Module, *, counts_batch: bool) -> None:
        """It is hooked at the next `scan`."""
        if self.is_on:
            self._models.append((ModelReference(model), counts_batch))

    def wrap_in(self, outer: nn.Module) -> None:
        for model, _ in self._models:
            model.wrap_in(outer)

    def scan(self) -> None:
        """Hook the models as they are now. Hooks that are in place stay, so nothing recompiles."""
        known = {id(hooked.module()): hooked for hooked in self.all}
        modules: dict[int, HookedModule] = {}
        embeddings: dict[int, tuple[nn.Module, bool]] = {}
        for model, counts_batch in ((ref(), counts) for ref, counts in self._models):
            if model is None:
                continue
            remove_strays(model)
            for embedding in structure.token_embeddings(model):
                embeddings.setdefault(id(embedding), (embedding, counts_batch))
            wholes = [model, *filter(None, [structure.adapted(model)])]
            for module, listed in (*((whole, False) for whole in wholes), *_parts(wholes[-1])):
                whole = module in wholes
                # A hook takes an encoder layer off its fused inference path, which changes results.
                if whole or not isinstance(
                    module, torch.jit.ScriptModule | nn.TransformerEncoderLayer
                ):
                    hooked = known.get(id(module))
                    if hooked is None or (whole and not hooked.whole):
                        hooked = HookedModule(module, model, whole=whole, counts_batch=counts_batch)
                    hooked.describe(listed=listed)
                    if whole or id(module) not in modules:
                        modules[id(module)] = hooked
        self._hook_embeddings(embeddings)
        self.all = list(modules.values())
        self._hook_modules()

    def _hook_embeddings(self, wanted: dict[int, tuple[nn.Module, bool]]) -> None:
        kept = []
        for hooks in self._embeddings:
            if hooks.are_in_place() and id(hooks.module()) in wanted:
                del wanted[id(hooks.module())]
                kept.append(hooks)
            else:
                hooks.remove()
        self._embeddings = kept + [
            self._new_hooks(module, counts_batch).on_embedding()
            for module, counts_batch in wanted.values()
        ]

    def _hook_modules(self) -> None:
        wanted = dict.fromkeys(
            hooked for hooked in self.all if self._hooks_layers or not hooked.may_rest
        )
        for hooked, hooks in list(self._hooks.items()):
            if hooked not in wanted or not hooks.are_in_place():
                self._hooks.pop(hooked).remove()
        for hooked in wanted:
            if hooked not in self._hooks and (module := hooked.module()) is not None:
                hooks = self._new_hooks(module, hooked)
                self._hooks[hooked] = hooks.around_forward(whole=hooked.whole)

    def repair(self) -> bool:
        """True if the hooks of a whole model or its embedding had been taken away."""
        vital = [*self._embeddings, *(h for hooked, h in self._hooks.items() if hooked.whole)]
        if is_broken := any(h.module() is not None and not h.are_in_place() for h in vital):
            self.scan()
        return is_broken

    def resting(self, module: nn.Module) -> HookedModule | None:
        """Find a part whose hooks had come off. The model is bypassed, so they go back on."""
        hooked = next((hooked for hooked in self.all if hooked.module() is module), None)
        if hooked is None or hooked in self._hooks or not hooked.is_plain_lookup:
            return None
        self.note_call(hooked)
        return hooked

    def note_call(self, hooked: HookedModule) -> None:
        # A head that is called on its own, as for a chunked loss, says nothing of the layers.
        self._is_bypassed |= not hooked.whole and (
            hooked.has_embedding or not self.all[0].has_embedding
        )
        if self._hooks_layers != self._is_bypassed:
            self._hooks_layers = self._is_bypassed
            self._hook_modules()

    def lift(self) -> ExitStack:
        """Take every hook off, until the result is closed."""
        lifted = ExitStack()
        for hooks in (*self._embeddings, *self._hooks.values()):
            lifted.enter_context(hooks.lifted())
        return lifted

    def remove(self) -> None:
        for hooks in (*self._embeddings, *self._hooks.values()):
            hooks.remove()
        self._embeddings, self._hooks = [], {}
        for hooked in self.all:
            if hooked.whole and (module := hooked.module()) is not None:
                remove_strays(module)
        self._models = []
