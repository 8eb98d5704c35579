"""Rank-aware logging, for those who ask for it. Importing this module changes nothing."""

from __future__ import annotations

import logging
import sys
from typing import TextIO

from otel_train.core import launch
from otel_train.core.records import Layout, Placement
from otel_train.run import latest_facts

__all__ = ["RankFormatter", "configure", "log_rank", "warn_once"]

_warned: set[tuple[str, str]] = set()


def _whereabouts() -> tuple[Placement, Layout | None]:
    """Asked at each message: the script may set up logging before it joins its job."""
    facts = latest_facts()
    if facts is not None and facts.layout is not None:
        return facts.placement, facts.layout
    dist = sys.modules.get("torch.distributed")
    joined = dist is not None and getattr(dist, "is_initialized", bool)()
    return launch.placement(
        (dist.get_rank(), dist.get_world_size()) if dist and joined else None
    ), None


class RankFormatter(logging.Formatter):
    """Starts each line of a message, a traceback's too, with `[DP=0|PP=1|TP=0|host]`.

    Until the layout is known the prefix is `[rank=3|host]`, or the host alone.
    """

    def format(self, record: logging.LogRecord) -> str:
        placement, layout = _whereabouts()
        places = [] if placement.rank is None else [f"rank={placement.rank}"]
        if layout is not None:
            axes = layout.axes.items()
            places = [
                f"{n.upper()}={a.rank}" for n, a in axes if a.size > 1 or n not in ("cp", "ep")
            ]
        prefix = f"[{'|'.join([*places, placement.host])}]"
        lines = super().format(record).splitlines() or [""]
        return "\n".join(f"{prefix} {line}" for line in lines)


class _RankHandler(logging.StreamHandler):  # type: ignore[type-arg]
    """Writes log records with one level for rank 0, and another for the other ranks."""

    def __init__(self, stream: TextIO, level: int, replica_level: int) -> None:
        super().__init__(stream)
        self._levels = level, replica_level
        self.setFormatter(RankFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))

    def filter(self, record: logging.LogRecord) -> bool:
        # A rank that log_rank has picked speaks at rank 0's level.
        is_replica = bool(_whereabouts()[0].rank) and not hasattr(record, "_otel_train_chosen")
        return record.levelno >= self._levels[is_replica] and bool(super().filter(record))


def _level(name: str, level: int | str) -> int:
    number = logging.getLevelName(level.upper()) if isinstance(level, str) else level
    if not isinstance(number, int):
        raise ValueError(f"{name} must be a logging level such as 'info', not {level!r}")
    return number


def configure(level: int | str = logging.INFO, replica_level: int | str = logging.WARNING) -> None:
    """Log to stderr with a RankFormatter: rank 0 from `level` up, the rest from `replica_level`.

    This takes the place of the root logger's other handlers for stderr, and leaves the rest.
    """
    levels = _level("level", level), _level("replica_level", replica_level)
    root = logging.getLogger()
    for handler in list(root.handlers):
        if isinstance(handler, _RankHandler) or getattr(handler, "stream", None) is sys.stderr:
            root.removeHandler(handler)
    root.addHandler(_RankHandler(sys.stderr, *levels))
    root.setLevel(min(levels))


def log_rank(logger: logging.Logger, level: int | str, message: str, rank: int = 0) -> None:
    """Log from the one global rank. A process whose rank is not known yet logs too."""
    if _whereabouts()[0].rank in (rank, None):
        chosen = {"_otel_train_chosen": True}
        logger.log(_level("level", level), "%s", message, extra=chosen, stacklevel=2)


def warn_once(logger: logging.Logger, message: str) -> None:
    """Log a warning the first time that this process gives it to this logger."""
    if (logger.name, message) not in _warned:
        _warned.add((logger.name, message))
        logger.warning("%s", message, stacklevel=2)
