"""Replay run logs to W&B, TensorBoard, CSV or OpenMetrics."""

from __future__ import annotations

import argparse
from pathlib import Path

from otel_train import extras, messages
from otel_train.cli import CommandError, logs
from otel_train.runlog.reading import Listener, Source, find_runs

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
        sources = find_runs([arguments.folder])
        path = logs.destination(arguments.output, arguments.folder, _NAMES[target])
        (_by_time if target == "openmetrics" else _by_step)(sources, target, path)
    print(f"Wrote {path / 'wandb' if target == 'wandb' else path}")
    return 0


def _by_time(sources: list[Source], target: str, path: Path) -> None:
    from otel_train.runlog.openmetrics import to_openmetrics

    size = sum(source.size for source in sources)
    with logs.writing(path) as file, logs.progress("Exporting", size) as advance:
        to_openmetrics(sources, file, Listener(logs.warn, advance))


def _by_step(sources: list[Source], target: str, path: Path) -> None:
    from otel_train.runlog import exports
    from otel_train.runlog.history import History

    with logs.progress("Reading", sum(source.size for source in sources)) as advance:
        histories = [History(source, Listener(logs.warn, advance)) for source in sources]
    with logs.progress("Exporting", sum(len(h.steps.steps) for h in histories)) as advance:
        if target == "csv":
            with logs.writing(path) as file:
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
