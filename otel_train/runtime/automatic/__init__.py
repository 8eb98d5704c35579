"""Instruments a script without an edit, for `otel-train run` and `opentelemetry-instrument`."""

from __future__ import annotations

from types import ModuleType
from typing import TYPE_CHECKING, Any

from otel_train.core.faults import Faults
from otel_train.core.imports import ImportWatcher
from otel_train.core.settings import disabled_patches
from otel_train.runtime import ending

if TYPE_CHECKING:
    from otel_train.runtime.automatic.chooser import Chooser


class _Installation:
    """Imports nothing heavy: the script may yet set variables that torch reads as it loads."""

    def __init__(self, meter_provider: Any) -> None:
        self._meter_provider = meter_provider
        self._faults = Faults()
        self._chooser: Chooser | None = None
        self._imports = ImportWatcher()
        self._imports.when_imported("torch", self._faults.guard("capture", self._start))
        # From the start, so that `sys.exit(main())` finds the wrapper.
        self._exit_listener = ending.ExitListener()
        if "exit" not in disabled_patches():
            ending.exit_listeners.add(self._exit_listener)

    def _start(self, _: ModuleType) -> None:
        from otel_train.runtime.automatic.chooser import Chooser

        self._chooser = Chooser(self._faults, self._meter_provider)

    def remove(self) -> None:
        self._imports.cancel()
        ending.exit_listeners.remove(self._exit_listener)
        if self._chooser is not None:
            self._chooser.close()


class Instrumentor:
    """What the `opentelemetry_instrumentor` entry point names."""

    _installation: _Installation | None = None

    def instrumentation_dependencies(self) -> tuple[str, ...]:
        return ("torch >= 2.4",)

    def instrument(self, *, meter_provider: Any = None, **_: Any) -> None:
        if Instrumentor._installation is None:
            Instrumentor._installation = _Installation(meter_provider)

    def uninstrument(self, **_: Any) -> None:
        if Instrumentor._installation is not None:
            Instrumentor._installation.remove()
            Instrumentor._installation = None
