"""IPython, and so Jupyter: the time between cells is no part of a step, and a cell may fail."""

from __future__ import annotations

from otel_train.core.patches import Args, Kwargs, Patch, Wrap, argument
from otel_train.core.versions import Versions
from otel_train.probe.library import Library
from otel_train.probe.reporter import Reporter

_EVENTS = "IPython.core.events"


def _before_event(report: Reporter, args: Args, kwargs: Kwargs) -> None:
    # Unlike pre_run_cell and post_run_cell, these also surround a widget's callback.
    if (event := argument(args, kwargs, 1, "event")) in ("pre_execute", "post_execute"):
        report.cell(begin=event == "pre_execute")
    elif event == "post_run_cell" and (error := getattr(args[2], "error_in_exec", None)):
        report.cell_raised(error)


LIBRARY = Library(
    Patch(
        "ipython",
        "idle time or failed cell in a notebook, so the time between cells counts as step time",
        (Wrap(_EVENTS, "EventManager.trigger", _before_event),),
        Reporter,
        only_with=_EVENTS,
    ),
    versions=Versions("ipython", "8.0", "9.19"),
)
