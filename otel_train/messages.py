"""What the library says to the user."""

from __future__ import annotations

import contextlib
import logging
import sys

_logger = logging.getLogger("otel_train")


def warn(message: str) -> None:
    _logger.warning("otel-train: %s", message)


def announce(message: str, level: int = logging.INFO) -> None:
    """Log a line, and see that it reaches stderr once however logging is set up."""
    line = f"otel-train: {message}"
    handlers = _handlers() if _logger.isEnabledFor(level) else []
    if handlers:
        _logger.log(level, "%s", line)
    if not any(h.level <= level and getattr(h, "stream", None) is sys.stderr for h in handlers):
        with contextlib.suppress(OSError, ValueError, AttributeError):  # stderr may be closed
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
    first_line = str(error).strip().partition("\n")[0][:200]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
