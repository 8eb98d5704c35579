"""Counts a live forward as it runs, and steps aside wherever torch.compile could notice."""

from __future__ import annotations

import sys
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import nn

from otel_train.core.users import Undo, Users
from otel_train.probe.analysis import structure
from otel_train.probe.analysis.flops.counter import Counter
from otel_train.probe.analysis.flops.regions import Region
from otel_train.probe.compat import private, stack

COMPILED = "it is compiled"


def obstacle(module: nn.Module) -> str | None:
    """Why this forward must not, or cannot usefully, be watched."""
    dynamo = sys.modules.get(stack.DYNAMO)
    if not private.can_use_modes or stack.under_compile():
        return COMPILED
    can_step_aside = dynamo is None or private.compile_entry(dynamo) is not None
    for part in module.modules():
        if isinstance(part, torch.jit.ScriptModule) and next(part.parameters(), None) is not None:
            return f"{part.original_name} is TorchScript"
        if isinstance(part, nn.DataParallel):
            return "DataParallel runs it on other threads"
        # Any function mode takes these off their fused inference path, which changes results.
        if isinstance(part, nn.MultiheadAttention) and not part.training:
            return "it holds nn.MultiheadAttention in eval mode"
        if not can_step_aside and (
            private.is_compiled_in_place(part) or structure.is_a(part, "OptimizedModule")
        ):
            return COMPILED
    return None


class Watch:
    """Keeps a Counter on a live call. Only the thread that starts it can stop it."""

    def __init__(self, model: nn.Module) -> None:
        self.counter = Counter(model, live=True)
        self.thread = get_ident()
        # While a compiled function runs: its frame, and where the mode was on the stack.
        self._aside: tuple[FrameType, int] | None = None

    def start(self) -> None:
        watches.add(self)
        self.counter.__enter__()  # type: ignore[no-untyped-call]

    def stop(self) -> None:
        self.counter.is_off, self._aside = True, None
        remove_stopped()

    def see_dynamo(self, frame: FrameType, is_entering: bool) -> None:
        """Dynamo would trace the mode into its graph, and recompile once it is gone."""
        counter = self.counter
        if self._aside is not None:
            if frame is self._aside[0]:
                private.insert_mode(counter, self._aside[1])
                self._aside = None
                counter.blind_spots.begin()
        elif is_entering and not (counter.is_off or counter.is_in_call):
            call, depth = stack.compiled_call(frame), private.remove_mode(counter)
            is_module = any(structure.is_a(m, "OptimizedModule") for m in stack.running_modules())
            if call is None or depth is None or is_module or Region(*call).code is None:
                counter.failure = COMPILED
                self.stop()
            else:
                self._aside = frame, depth
                counter.blind_spots.end()
                counter.see_region(Region(*call))


def remove_stopped() -> None:
    """While a mode handles a call it is off the stack, and cannot be removed until later."""
    for watch in watches.all:
        counter = watch.counter
        if counter.is_off and not counter.is_in_call and watch.thread == get_ident():
            private.remove_mode(counter)
            watches.remove(watch)


def _prepare_torch() -> Undo:
    """The two changes that are in place for as long as any forward is being watched."""
    dynamo = sys.modules.get(stack.DYNAMO)
    name = private.compile_entry(dynamo) or ""
    original: Any = getattr(dynamo, name, None)

    def entering(callback: Any) -> Any:
        for watch in watches.all:
            if watch.thread == get_ident():
                watch.see_dynamo(sys._getframe(1), callback is not None)
        return original(callback)

    # A module calls its `always_call` hooks under `except Exception`. With this name for that,
    # the hook that stops the watch also runs after Ctrl-C and sys.exit.
    scope = vars(sys.modules[nn.Module.__module__])
    scope["Exception"] = BaseException
    if original is not None:
        private.skip_frames(entering, callees=True)
        setattr(dynamo, name, entering)

    def undo() -> None:
        scope.pop("Exception", None)
        if original is not None:
            setattr(dynamo, name, original)

    return undo


watches: Users[Watch] = Users(_prepare_torch)
