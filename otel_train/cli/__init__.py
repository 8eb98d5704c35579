"""The `otel-train` command. Each subcommand is a module with `configure` and `main`."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from otel_train.version import __version__

_COMMANDS = ("demo", "run", "top", "why", "serve", "report", "export", "files", "doctor")


class CommandError(Exception):
    """Ends the command with a message and no traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="otel-train", description="Training metrics for PyTorch, through OpenTelemetry."
    )
    parser.add_argument("--version", action="version", version=f"otel-train {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in _COMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        subparser = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(subparser)
        subparser.set_defaults(main=module.main)
    words, rest = list(sys.argv[1:] if argv is None else argv), []
    if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):
        words, rest = words[:1], words[1:]  # all the script's, whatever they look like
    arguments = parser.parse_args(words, argparse.Namespace(rest=rest))
    try:
        code: int = arguments.main(arguments)
    except CommandError as error:
        print(f"otel-train {arguments.command}: {error}", file=sys.stderr)
        return 2
    return code


def positive(text: str) -> int:
    if not (text.isascii() and text.isdigit()) or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
