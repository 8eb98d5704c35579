"""What the library says to the user."""

from __future__ import annotations

import contextlib
import logging
import sys

from otel_train.core.interruptions import tolerating
from otel_train.core.known_secrets import excerpt

_logger = logging.getLogger("otel_train")


def warn(message: str) -> None:
    # A handler or a bar of the script's may raise, and we may be inside its training step.
    with tolerating(Exception), clear_of_bars():
        _logger.warning("otel-train: %s", message)


def clear_of_bars() -> contextlib.AbstractContextManager[object]:
    """Has tqdm take its bars away for the block's output, and draw them again below it."""
    bars = getattr(sys.modules.get("tqdm"), "tqdm", None)
    if bars is None or not getattr(bars, "_instances", None):
        return contextlib.nullcontext()
    cleared: contextlib.AbstractContextManager[object] = bars.external_write_mode(sys.stderr)
    return cleared


def announce(message: str, level: int = logging.INFO) -> None:
    """Log a line, and see that it reaches stderr once however logging is set up."""
    with clear_of_bars():
        _log_to_stderr(f"otel-train: {message}", level)


def _log_to_stderr(line: str, level: int) -> None:
    handlers = _handlers() if _logger.isEnabledFor(level) else []
    if handlers:
        _logger.log(level, "%s", line)
    if not any(h.level <= level and getattr(h, "stream", None) is sys.stderr for h in handlers):
        with tolerating(OSError, ValueError, AttributeError):  # stderr may be closed
            sys.stderr.write(line + "\n")
            sys.stderr.flush()


def _handlers() -> list[logging.Handler]:
    found: list[logging.Handler] = []
    logger: logging.Logger | None = _logger
    while logger is not None:
        found += logger.handlers
        logger = logger.parent if logger.propagate else None
    return found


def describe(error: BaseException) -> str:
    """An exception on one short line."""
    first_line = excerpt(str(error).strip(), 200).partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
