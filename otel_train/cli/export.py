"""Replay run logs to W&B, TensorBoard, CSV or OpenMetrics."""

from __future__ import annotations

import argparse
from pathlib import Path

from otel_train.cli import CommandError, logs
from otel_train.core import extras, messages
from otel_train.runlog.offline.sources import Source

# Each target's default place in the log directory.
_NAMES = {
    "wandb": "",
    "tensorboard": "tensorboard-export",
    "csv": "steps.csv",
    "openmetrics": "metrics.om",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="LOG_DIR", help="a run's folder, or one of runs"
    )
    parser.add_argument("--to", required=True, choices=_NAMES)
    parser.add_argument(
        "-o", "--output", type=Path, metavar="PATH", help="the file or folder (one in LOG_DIR)"
    )


def main(arguments: argparse.Namespace) -> int:
    target = arguments.to
    with logs.plain_errors():
        if target == "csv":
            extras.require("report", "--to csv", "numpy")
        elif target != "openmetrics":
            extras.require(target, f"--to {target}")
        path = logs.destination(arguments.output, arguments.folder, _NAMES[target])
        with logs.opened([arguments.folder]) as sources:
            (_by_time if target == "openmetrics" else _by_step)(sources, target, path)
    print(f"Wrote {path / 'wandb' if target == 'wandb' else path}")
    return 0


def _by_time(sources: list[Source], target: str, path: Path) -> None:
    from otel_train.cli.backfill.openmetrics import to_openmetrics

    with logs.writing(path, sources) as file, logs.reading("Exporting", sources) as reader:
        to_openmetrics(sources, file, reader)


def _by_step(sources: list[Source], target: str, path: Path) -> None:
    from otel_train.runlog.offline import exports
    from otel_train.runlog.offline.history import History

    with logs.reading("Reading", sources) as reader:
        histories = [History(source, reader) for source in sources]
    steps = sum(len(curves.steps.steps) for history in histories for curves in history.passes)
    with logs.progress("Exporting", steps) as advance:
        if target == "csv":
            with logs.writing(path, sources) as file:
                exports.to_csv(histories, file, advance)
        elif target == "tensorboard":
            exports.to_tensorboard(histories, path, advance)
        else:
            import wandb

            path.mkdir(parents=True, exist_ok=True)
            try:
                exports.to_wandb(histories, path, advance)
            except wandb.Error as error:
                raise CommandError(f"W&B failed: {messages.describe(error)}") from None
