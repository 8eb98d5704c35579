"""Make one HTML page of plots from run logs."""

from __future__ import annotations

import argparse
from pathlib import Path

from otel_train.cli import logs
from otel_train.core import extras
from otel_train.incidents import markup, words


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
        from otel_train.cli.report_incidents import findings_of
        from otel_train.runlog.offline.history import History
        from otel_train.runlog.offline.report.page import render

        path = logs.destination(arguments.output, arguments.folders[0], "report.html")
        with logs.opened(arguments.folders) as sources, logs.writing(path, sources) as file:
            with logs.reading("Reading", sources) as reader:
                histories = [History(source, reader) for source in sources]
            findings = list(map(findings_of, sources))
            file.write(render(histories, findings, markup.STYLE, words.PARTS))
    print(f"Wrote {path}")
    return 0
