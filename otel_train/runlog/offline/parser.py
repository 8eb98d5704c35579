"""Reads the lines of a run log, and makes rows of them."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import reprlib
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from otel_train.core.records import AXES
from otel_train.core.timestamps import unix_time
from otel_train.runlog.rows import BY_PART, FORMAT, Row
from otel_train.runlog.sinks.files import MAX_LINE

try:
    from orjson import loads as _quick_loads
except ImportError:  # it comes with the report extra
    _quick_loads = json.loads  # type: ignore[assignment]

# A crash can leave zeros, and joining files leaves a byte-order mark inside.
PADDING = "\ufeff\0\x1a \t\r\n"
_TYPE = re.compile(r"[a-z]([a-z0-9_ ]*[a-z0-9])?")
MAX_WORLD_SIZE = 1 << 20
_MAPPINGS = (
    "labels",
    "info",
    "values",
    "learning_rates",
    "phase_seconds",
    "total_phase_seconds",
    *BY_PART,
    "grad_squares",
    "weight_squares",
)


class LogError(Exception):
    """Its text names the file and the cause."""


@dataclass(frozen=True)
class Listener:
    warn: Callable[[str], object] = lambda _: None
    advance: Callable[[int], object] = lambda _: None  # by this much of the work


def lines(path: Path, listener: Listener) -> Iterator[str]:
    """The listener is advanced by the bytes of the file."""
    try:
        with path.open("rb") as file:
            data: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            is_wide = data.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            text = io.TextIOWrapper(data, "utf-16" if is_wide else "utf-8", errors="replace")
            position = read = 0
            while line := text.readline(MAX_LINE):
                if len(line) == MAX_LINE:
                    line = _without_zeros(line, text, f"line {read + 1:,} of {path}")
                yield line
                if (read := read + 1) % 2048 == 0:
                    listener.advance(file.tell() - position)
                    position = file.tell()
            listener.advance(file.tell() - position)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        listener.warn(f"{path} is cut short or damaged; it is read as far as it goes.")
    except OSError as error:
        raise LogError(f"{path} cannot be read: {error.strerror or error}") from None


def _without_zeros(start: str, text: io.TextIOWrapper, place: str) -> str:
    """The whole of a line that is long only because a crash has left zeros in it."""
    line, piece = "", start
    while piece:
        line += piece.replace("\0", "")
        if len(line) >= MAX_LINE:
            raise LogError(f"{place} is longer than {MAX_LINE >> 20} MB, which no row of a log is")
        piece = "" if piece.endswith("\n") else text.readline(MAX_LINE)
    return line


def _loads(line: str) -> Any:
    try:
        return _quick_loads(line)
    except ValueError:
        return json.loads(line)  # which also takes a lone surrogate, as a config may hold


def parse(line: str, path: Path) -> Row | None:
    """The row, with its Unix time added as `at`, or None if the line is no row."""
    try:
        row: Row = _loads(line.strip(PADDING))
        kind = row["type"]
        if kind != "step" and not _TYPE.fullmatch(kind):  # or it would pass for a later release's
            return None
        if kind == "run" and (version := row["format"]) != FORMAT:
            if type(version) is not int:
                raise LogError(f"{path} has the format {version!r}, where a number should be")
            cause = f"has format {version}, and this otel-train reads up to {FORMAT}"
            advice = ": upgrade it" if version > FORMAT else ""
            raise LogError(f"{path} {cause}{advice}")
        row["at"] = unix_time(row["created_at"])
        if kind in ("step", "scalars", "layers"):
            row["global_step"] = int(row["global_step"])
            if not abs(row["global_step"]) < 2**53:
                return None
        elif kind in ("run", "info") and not isinstance(row["labels"]["run_id"], str):
            return None
        elif saved := row.get("last_checkpoint_at"):
            row["checkpoint_age"] = row["at"] - unix_time(saved)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return None
    for name in _MAPPINGS:
        if name in row and type(row[name]) is not dict:
            return None
    if kind in ("run", "info") and (fault := _fault_of_place(row)):
        raise LogError(f"{path} is damaged: its `{kind}` row gives {fault}")
    return row


def _fault_of_place(row: Row) -> str | None:
    """Tables are as large as the world, and sums go by it, so a wrong size spoils everything."""
    info, world_size = row.get("info", {}), MAX_WORLD_SIZE
    for name in (*(f"{axis}_size" for axis in AXES), "world_size"):
        if (given := info.get(name)) is None:
            continue
        if not 1 <= (size := count(given) or 0) <= MAX_WORLD_SIZE:
            return f"a {name} of {reprlib.repr(given)}, where it must be 1 to {MAX_WORLD_SIZE:,}"
        if name == "world_size":
            world_size = size
    if (rank := count(row["labels"].get("rank"))) is not None and not 0 <= rank < world_size:
        return f"the rank {reprlib.repr(rank)}, where it must be 0 to {world_size - 1:,}"
    return None


def number(value: Any) -> float | None:
    """A row's number, of which the non-finite ones are strings. Anything else is unknown."""
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def count(value: Any) -> int | None:
    """A rank, a size or a number of restarts, which may be written as text."""
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        return None
