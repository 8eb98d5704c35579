"""Writes readings to W&B: to a run of our own, or to the one that the script opened."""

from __future__ import annotations

import json
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from otel_train.runlog.readings import Reading
from otel_train.runlog.rows import Row

CONFIG_FILE = "otel-train-config.json"
_MAX_HELD = 100_000


def scripts_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def _attach_config(run: Any, config: Mapping[str, Any]) -> None:
    path = Path(run.dir, CONFIG_FILE)
    path.write_text(json.dumps(config, indent=2), encoding="utf-8")
    run.save(str(path), base_path=run.dir, policy="now")


class OwnRun:
    def __init__(self, opening: Row, arguments: Mapping[str, Any]) -> None:
        import wandb

        merged: dict[str, Any] = {"name": opening["labels"]["run_id"], **arguments}
        merged["tags"] = [*opening.get("tags", ()), *(arguments.get("tags") or ())] or None
        run: Any = wandb.init(**merged)
        self._run = run
        self._run.config.setdefaults(opening.get("config") or {})
        # W&B's own step only rises, whereas a resume and run.log(step=) go back.
        self._run.define_metric("*", step_metric="global_step")
        _attach_config(self._run, opening.get("config") or {})

    @property
    def place(self) -> str:
        return str(Path(self._run.dir).parent if self._run.offline else self._run.url)

    def write(self, readings: Iterable[Reading]) -> None:
        for reading in readings:
            self._run.log({**reading.named(), "global_step": reading.step})

    def finish(self, state: str) -> None:
        self._run.finish(exit_code=int(state in ("failed", "lost")))


class ScriptsRun:
    """Every commit of ours would move the script's step, so a reading rides on one of the script's.

    Those that find no commit to ride on are held until the run ends.
    """

    def __init__(self, run: Any, opening: Row) -> None:
        self._run = run
        self._held: deque[dict[str, float]] = deque(maxlen=_MAX_HELD)
        self._ridden: int | None = None
        run.config.setdefaults(opening["config"])
        if opening["tags"]:
            run.tags = tuple(dict.fromkeys([*(run.tags or ()), *opening["tags"]]))
        run.define_metric("otel_train/*", step_metric="otel_train/global_step")
        _attach_config(run, opening["config"])

    def write(self, readings: Iterable[Reading]) -> None:
        for reading in readings:
            values = reading.named("otel_train/", "otel_train/custom/")
            values["otel_train/global_step"] = reading.step
            if self._held and self._held[-1]["otel_train/global_step"] == reading.step:
                values = self._held.pop() | values
            self._held.append(values)
        if self._held and (step := self._run.step) != self._ridden:
            self._ridden = step
            self._run.log(self._held.pop(), commit=False)

    def finish(self, state: str) -> None:
        if self._held:
            self._run.log({})  # the script's last row, and ours that rides on it
            while self._held:
                self._run.log(self._held.popleft())
