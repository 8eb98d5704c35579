"""Counts a live forward as it runs, and steps aside before torch.compile could notice."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn

from otel_train.capture import model as structure
from otel_train.capture import private
from otel_train.capture.flops.counter import Counter

COMPILED = "it is compiled"


def obstacle(module: nn.Module) -> str | None:
    """Why this forward must not, or cannot usefully, be watched."""
    dynamo = sys.modules.get(private.DYNAMO)
    if not private.can_use_modes or private.under_compile():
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
    def __init__(self) -> None:
        self.counter = Counter(live=True)
        self._dynamo = sys.modules.get(private.DYNAMO)
        self._name = private.compile_entry(self._dynamo) or ""
        self._original = original = getattr(self._dynamo, self._name, None)
        if original is not None:

            def entering(callback: Any) -> Any:
                # Dynamo would trace the mode into its graph, and recompile once it is gone.
                if callback is not None:
                    self.counter.failure = COMPILED
                    self.stop()
                return original(callback)

            private.skip_frames(entering, callees=True)
            setattr(self._dynamo, self._name, entering)
        self.counter.__enter__()  # type: ignore[no-untyped-call]

    def finish(self, output: Any) -> None:
        self.stop()
        self.counter.check_output(output)

    def stop(self) -> None:
        private.remove_mode(self.counter)
        if self._original is not None:
            setattr(self._dynamo, self._name, self._original)
            self._original = None
