"""Writes readings to W&B: to a run of our own, or to the one that the script opened."""

from __future__ import annotations

import json
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from otel_train.core.stored import json_number
from otel_train.runlog.downsample import Reading
from otel_train.runlog.rows import Row

CONFIG_FILE = "otel-train-config.json"
# In W&B's config: the names that we have put there, which a resume brings back with old values.
_OUR_NAMES = "_otel_train_names"
_EXIT_CODES = {"finished": 0, "stopped": 255}  # 255 is what W&B itself gives for Ctrl-C
_MAX_HELD = 100_000


def scripts_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def _update_config(run: Any, config: Mapping[str, Any], *, overwrite: bool) -> None:
    """Without `overwrite`, a value that is not from us stays."""
    earlier = run.config.get(_OUR_NAMES) or []
    ours = {
        name: value
        for name, value in config.items()
        if overwrite or name in earlier or name not in run.config
    }
    if ours or earlier:
        old = {name: run.config.get(name) for name in [*earlier, *ours]}
        run.config.update({**_replacing(old, ours), _OUR_NAMES: list(ours)}, allow_val_change=True)


def _replacing(old: Any, new: Any) -> Any:
    """W&B merges mappings and cannot take a name away, so one that has gone is set to null."""
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return dict.fromkeys(old) | {name: _replacing(old.get(name), new[name]) for name in new}


def _attach_config(run: Any, config: Mapping[str, Any]) -> None:
    path = Path(run.dir, CONFIG_FILE)
    path.write_text(json.dumps(config, indent=2), encoding="utf-8")
    run.save(str(path), base_path=run.dir, policy="now")


def _summarise(run: Any, latest: Mapping[str, float]) -> None:
    """W&B leaves a NaN out of the summary, unless it is given as text."""
    run.summary.update({name: json_number(value) for name, value in latest.items()})


class OwnRun:
    def __init__(self, opening: Row, arguments: Mapping[str, Any]) -> None:
        import wandb

        merged: dict[str, Any] = {"name": opening["labels"]["run_id"], **arguments}
        merged["tags"] = [*opening.get("tags", ()), *(arguments.get("tags") or ())] or None
        run: Any = wandb.init(**merged)
        self._run = run
        self._latest: dict[str, float] = {}
        _update_config(run, opening.get("config") or {}, overwrite=True)
        run.config.update(arguments.get("config") or {}, allow_val_change=True)
        # W&B's own step only rises, whereas a resume and run.log(step=) go back.
        self._run.define_metric("*", step_metric="global_step")
        _attach_config(self._run, opening.get("config") or {})

    @property
    def place(self) -> str:
        return str(Path(self._run.dir).parent if self._run.offline else self._run.url)

    def write(self, readings: Iterable[Reading]) -> None:
        for reading in readings:
            self._latest |= (values := reading.named())
            self._run.log({**values, "global_step": reading.step})

    def finish(self, state: str) -> None:
        _summarise(self._run, self._latest)
        self._run.finish(exit_code=_EXIT_CODES.get(state, 1))


class ScriptsRun:
    """Every commit of ours would move the script's step, so a reading rides on one of the script's.

    Those that find no commit to ride on are held until the run ends.
    """

    def __init__(self, run: Any, opening: Row) -> None:
        self._run = run
        self._held: deque[dict[str, float]] = deque(maxlen=_MAX_HELD)
        self._ridden: int | None = None
        self._latest: dict[str, float] = {}
        _update_config(run, opening["config"], overwrite=False)
        if opening["tags"]:
            run.tags = tuple(dict.fromkeys([*(run.tags or ()), *opening["tags"]]))
        run.define_metric("otel_train/*", step_metric="otel_train/global_step")
        _attach_config(run, opening["config"])

    def write(self, readings: Iterable[Reading]) -> None:
        for reading in readings:
            values = reading.named("otel_train/", "otel_train/custom/")
            values["otel_train/global_step"] = reading.step
            self._latest |= values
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
        # W&B's summary is the last row logged, and newer rows may have ridden ahead of those held.
        _summarise(self._run, self._latest)
