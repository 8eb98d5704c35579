"""Fits the console's figures into the width of stderr, and prints them."""

from __future__ import annotations

import os
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from otel_train.core import messages

FILE_COLUMNS = 160
_GAP = " | "
_COLOURS = {"step": "1", "loss": "32", "bad": "1;31", "speed": "36", "memory": "35", "rest": "0"}


class Part(NamedTuple):
    """What stands between two bars."""

    colour: str  # a key of _COLOURS
    text: str


def columns() -> int:
    """A terminal's last column stays empty, since some would wrap there."""
    try:
        width = os.get_terminal_size(sys.stderr.fileno()).columns
    except (AttributeError, OSError, ValueError):
        return FILE_COLUMNS
    return width - 1 if width > 1 else FILE_COLUMNS


def fits(parts: Sequence[Part], width: int) -> bool:
    return len(_GAP.join(part.text for part in parts)) <= width


def wrapped(parts: Sequence[Part], width: int) -> Iterator[list[Part]]:
    """As many lines as it takes."""
    line: list[Part] = []
    for colour, text in parts:
        for piece in textwrap.wrap(text, width):
            if line and not fits([*line, Part(colour, piece)], width):
                yield line
                line = []
            line.append(Part(colour, piece))
    yield line


def show(parts: Sequence[Part]) -> None:
    stream = sys.stderr
    coloured = stream.isatty() and not os.environ.get("NO_COLOR")
    coloured = coloured and os.environ.get("TERM") != "dumb"
    lines = [
        _GAP.join(f"\033[{_COLOURS[key]}m{text}\033[0m" if coloured else text for key, text in line)
        for line in wrapped(parts, columns())
    ]
    with messages.clear_of_bars():
        stream.write("\n".join(lines) + "\n")
        stream.flush()
