"""Make one HTML page of plots from run logs."""

from __future__ import annotations

import argparse
from pathlib import Path

from otel_train import extras
from otel_train.cli import logs
from otel_train.runlog.reading import Listener, find_runs


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="LOG_DIR", help="a run's folder, or one of runs"
    )
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="the page (LOG_DIR/report.html)"
    )


def main(arguments: argparse.Namespace) -> int:
    with logs.plain_errors():
        extras.require("report", "this command")
        from otel_train.runlog.history import History
        from otel_train.runlog.report.page import render

        sources = find_runs(arguments.folders)
        path = logs.destination(arguments.output, arguments.folders[0], "report.html")
        with logs.writing(path) as file:
            with logs.progress("Reading", sum(source.size for source in sources)) as advance:
                histories = [History(source, Listener(logs.warn, advance)) for source in sources]
            file.write(render(histories))
    print(f"Wrote {path}")
    return 0
