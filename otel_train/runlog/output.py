"""How a file in sinks/ declares a destination for a run's rows."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

from otel_train.core.settings import Settings
from otel_train.runlog.rows import Row


class Sink(Protocol):
    """It gets a thread of its own, so it may block or raise."""

    name: str  # for messages
    # How long the end of the run may wait for it.
    closing_seconds: float

    def write(self, rows: list[Row]) -> None:
        """The first row is the `run` row, and the last is the `end` row.

        A sink that sets `takes_second_end` gets one more if the run's state is revised at exit.
        """


class OutputContext(NamedTuple):
    """What an output is given in order to open its sink."""

    settings: Settings
    rank: str
    folder: Path  # the run's own, which need not exist
    source: Path  # the script's folder
    # Puts the run's exit handler ahead of all others.
    close_first: Callable[[], object]


class Output(NamedTuple):
    """What a file in `sinks/` declares: when its sink is wanted, and how to open it."""

    is_wanted: Callable[[Settings], object]
    open: Callable[[OutputContext], Sink]
    # Otherwise it is opened only on the first rank that holds a loss, or with `log_all_ranks`.
    on_every_rank: bool = False
