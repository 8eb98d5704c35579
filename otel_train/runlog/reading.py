"""Finds run logs, and reads their rows."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from otel_train.runlog.rows import FORMAT, Row, unix_time

try:
    from orjson import loads as _quick_loads
except ImportError:  # it comes with the report extra
    _quick_loads = json.loads  # type: ignore[assignment]

_NAME = re.compile(r"rank-(\d+)\.jsonl(\.gz)?", re.ASCII)
_MAX_LINE = 64 << 20
_MAPPINGS = ("labels", "info", "values", "learning_rates", "phase_seconds", "total_phase_seconds")


class LogError(Exception):
    """Its text names the file and the cause."""


@dataclass
class Source:
    """A run's files."""

    folder: Path
    # By rank. A compressed file comes before the one that a resumed run has begun beside it.
    files: dict[int, list[Path]] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for paths in self.files.values() for path in paths)


@dataclass(frozen=True)
class Listener:
    warn: Callable[[str], object]
    advance: Callable[[int], object] = lambda _: None  # by this many bytes of a file


def is_log(path: Path) -> bool:
    return _NAME.fullmatch(path.name) is not None


def find_runs(paths: Iterable[Path]) -> list[Source]:
    """Each path is a run's folder, a folder of runs, or one rank's file."""
    found: dict[Path, dict[int, set[Path]]] = defaultdict(lambda: defaultdict(set))
    for path in paths:
        if not path.exists():
            raise LogError(f"{path} does not exist")
        files = [path]
        if path.is_dir():
            files = sorted(filter(is_log, [*path.glob("rank-*"), *path.glob("*/rank-*")]))
        if not files:
            raise LogError(f"{path} holds no rank-N.jsonl, and nor does any folder directly in it")
        for file in files:
            match = _NAME.fullmatch(file.name)
            place = file.parent.resolve() if match else file.resolve()
            found[place][int(match[1]) if match else 0].add(file.parent.resolve() / file.name)
    return [
        Source(folder, {n: sorted(files, reverse=True) for n, files in sorted(ranks.items())})
        for folder, ranks in found.items()
    ]


def read_rank(paths: list[Path], listener: Listener) -> Iterator[Row]:
    """The rows, from a `run` row on, each with its Unix time added as `at`."""
    for path in paths:
        try:
            with path.open("rb") as file:
                yield from _rows(path, file, listener)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            listener.warn(f"{path} is cut short or damaged; it is read as far as it goes.")
        except OSError as error:
            raise LogError(f"{path} cannot be read: {error.strerror or error}") from None


def _text(file: io.BufferedReader) -> IO[str]:
    data: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
    is_wide = data.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(data, "utf-16" if is_wide else "utf-8", errors="replace")


def _rows(path: Path, file: io.BufferedReader, listener: Listener) -> Iterator[Row]:
    text, position, has_opened = _text(file), 0, False
    bad: list[int] = []
    torn: int | None = None  # the last line, if it was no row
    first = ""
    for number, line in enumerate(iter(lambda: text.readline(_MAX_LINE), ""), 1):
        if number % 2048 == 0:
            listener.advance(file.tell() - position)
            position = file.tell()
        # A crash can leave zeros, and joining files leaves a byte-order mark inside.
        if not (line := line.strip("\ufeff\0\x1a \t\r\n")):
            continue
        first = first or line
        row = _parse(line, path)
        # A kill tears the last line of a process's part, and nothing is wrong with the file.
        if torn is not None and (row is None or row["type"] != "run"):
            bad.append(torn)
        torn = number if row is None else None
        if row is not None:
            has_opened = has_opened or row["type"] == "run"
            if not has_opened:
                raise LogError(f"{path} is no run log: line {number} comes before any `run` row")
            yield row
        elif len(bad) > 100 and not has_opened:
            break
    listener.advance(file.tell() - position)
    if not has_opened and (bad or not '{"type":"run"'.startswith(first[:13])):
        raise LogError(f"{path} is no run log: it does not begin with a `run` row in JSON")
    if bad:
        more = f" and {len(bad) - 1} more" * (len(bad) > 1)
        listener.warn(f"{path}: line {bad[0]}{more} cannot be read as a row, and is left out.")


def _loads(line: str) -> Any:
    try:
        return _quick_loads(line)
    except ValueError:
        return json.loads(line)  # which also takes a lone surrogate, as a config may hold


def _parse(line: str, path: Path) -> Row | None:
    try:
        row: Row = _loads(line)
        kind = row["type"]
        if kind == "run" and (version := row["format"]) != FORMAT:
            cause = f"has format {version!r}, and this otel-train reads up to {FORMAT}"
            is_newer = isinstance(version, int) and version > FORMAT
            raise LogError(f"{path} {cause}{': upgrade it' * is_newer}")
        row["at"] = unix_time(row["created_at"])
        if kind in ("step", "scalars") and not abs(int(row["global_step"])) < 2**53:
            return None
        if kind in ("run", "info") and not isinstance(row["labels"]["run_id"], str):
            return None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
        return None
    for name in _MAPPINGS:
        if name in row and type(row[name]) is not dict:
            return None
    return row


def number(value: Any) -> float | None:
    """A row's number, of which the non-finite ones are strings. Anything else is unknown."""
    try:
        return None if value is None else float(value)
    except (TypeError, ValueError, OverflowError):
        return None
