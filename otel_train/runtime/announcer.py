"""The opening line, and later lines on what could not be found out."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

from otel_train.core import messages
from otel_train.core.faults import Faults
from otel_train.core.records import Facts, Layout

# The opening line waits for the first step, to say all in one, but no longer than this.
_WAIT_SECONDS = 10.0
# What one pipeline stage may lack while the node's first rank has it.
_STAGE_TOPICS = ("flops", "tokens", "loss")


class Announcer:
    """Only a node's first rank speaks, and the first of each later pipeline stage."""

    def __init__(
        self, run_id: Callable[[], str], faults: Faults, where: Callable[[], tuple[str, str]]
    ) -> None:
        """`where` gives the places that the run reports to, and any advice on them."""
        self._run_id = run_id
        self._faults = faults
        self._where = where
        self._due_at = time.monotonic() + _WAIT_SECONDS
        self._has_opened = False
        self._told_id: str | None = None
        self._told: set[str] = set()

    def tell(self, facts: Facts, *, is_due: bool) -> None:
        if not (self._has_opened or is_due or time.monotonic() > self._due_at):
            return
        run_id, told_id = self._run_id(), self._told_id
        if self._has_opened and run_id == told_id and self._faults.unknowns.keys() <= self._told:
            return
        unknowns = {t: s for t, s in self._faults.unknowns.copy().items() if t not in self._told}
        self._told.update(unknowns)
        placement, layout = facts.placement, facts.layout
        is_first = not (placement.rank if placement.local_rank is None else placement.local_rank)
        level = logging.INFO if unknowns.keys() <= self._faults.expected else logging.WARNING
        self._told_id = run_id
        if is_first and told_id not in (None, run_id):
            messages.announce(f"run {told_id} goes on as run {run_id}.")
        if is_first and not self._has_opened:
            line = " ".join([self._opening(facts.model, layout), *unknowns.values()])
            messages.announce(line, level)
        elif is_first and unknowns:
            messages.announce(" ".join(unknowns.values()), level)
        elif layout is not None and not (layout.dp.rank or layout.tp.rank or layout.cp.rank):
            for topic in filter(unknowns.__contains__, _STAGE_TOPICS):
                messages.warn(f"on rank {placement.rank}: {unknowns[topic]}")
        self._has_opened = True

    def _opening(self, model: str, layout: Layout | None) -> str:
        places, advice = self._where()
        axes = layout.axes.items() if layout else ()
        sizes = [f"{name} {a.size}" for name, a in axes if a.size > 1 or name in ("dp", "pp", "tp")]
        shown = ", ".join(sizes) or "layout not known"
        return f"run {self._run_id()} of {model} reports to {places} ({shown}).{advice}"
