"""What the library says to the user."""

from __future__ import annotations

import contextlib
import logging
import os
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
    """Log a line, and see that it reaches the job's output once however logging is set up."""
    with clear_of_bars():
        _log_to_output(f"otel-train: {message}", level)


def _log_to_output(line: str, level: int) -> None:
    handlers = _handlers() if _logger.isEnabledFor(level) else []
    if handlers:
        _logger.log(level, "%s", line)
    if not any(h.level <= level and _writes_to_output(h) for h in handlers):
        with tolerating(OSError, ValueError, AttributeError):  # stderr may be closed
            sys.stderr.write(line + "\n")
            sys.stderr.flush()


def _writes_to_output(handler: logging.Handler) -> bool:
    """Whether it writes to stdout or stderr. A terminal and a scheduler's log show both as one."""
    # rich's handler has a console in place of a stream.
    holder = getattr(handler, "console", handler)
    stream = getattr(holder, "stream", None) or getattr(holder, "file", None)
    if stream is None:
        return False
    if stream is sys.stdout or stream is sys.stderr:
        return True
    # The script may have replaced those two since, or have opened /dev/stdout.
    with tolerating(OSError, ValueError, AttributeError):
        own = os.fstat(stream.fileno())
        return any(os.path.samestat(own, os.fstat(descriptor)) for descriptor in (1, 2))
    return False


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
