"""Notices when the script freezes or thaws parameters, which changes what a backward costs."""

from __future__ import annotations

from time import perf_counter
from typing import Any

from torch import nn

from otel_train.capture import private

# Looking may take this part of the training thread's time, however large the model.
CHECK_SHARE = 0.005


class Trainable:
    """Which parameters require a gradient. Kept beside the module, so it dies with it."""

    def __init__(self, module: nn.Module) -> None:
        self._tables = [t for part in module.modules() if (t := private.parameter_table(part))]
        self.signature = self._read()
        self._due = 0.0
        self._restless = False

    def _read(self) -> int:
        flags: list[Any] = [
            p is not None and p.requires_grad for t in self._tables for p in t.values()
        ]
        return hash(tuple(flags))

    def changed(self) -> bool:
        if (started := perf_counter()) < self._due:
            return False
        signature = self._read()
        changed, self.signature = signature != self.signature, signature
        # A script that has frozen or thawed once may do so at every step, as a GAN does.
        self._restless |= changed
        if not self._restless:
            self._due = started + (perf_counter() - started) / CHECK_SHARE
        return changed
