"""The runs as the report lists them, and the table that a report of several opens with."""

from __future__ import annotations

import colorsys
import html
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from otel_train.core import formats
from otel_train.core.budget import PARTS
from otel_train.runlog.offline.history import History
from otel_train.runlog.offline.report import budgets, configs, labels, results
from otel_train.runlog.offline.report.budgets import RunBudget, Timed
from otel_train.runlog.offline.report.marks import Mark

# Okabe and Ito's colours, which stay apart for the colour-blind.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#8c6d31")
_MAX_SETTINGS = 6
_CORE_WAIT_SHOWN = 0.05  # of a step
_ENDS = {"finished": "Finished", "failed": "Failed", "stopped": "Stopped", "lost": "Killed"}
# A crash shows in how the run ended or in its restarts, and a slow step spoils no result.
_MINOR_INCIDENTS = {"crash", "slow step"}


class Findings(NamedTuple):
    """A run's account. The first three are HTML, in which users' text has been escaped."""

    incidents: str
    table: str
    others: str
    marks: Sequence[Mark]
    budget: RunBudget | None


def colour_of(index: int) -> str:
    """Beyond the palette, each hue is a golden angle on from the last."""
    if index < len(COLOURS):
        return COLOURS[index]
    shades = colorsys.hls_to_rgb(index * 0.382 % 1, 0.4 + 0.1 * (index % 3), 0.55)
    return "#" + "".join(f"{round(255 * shade):02x}" for shade in shades)


@dataclass
class Run:
    """One row of the table."""

    name: str  # its id, and its folder if another run has the same id
    label: str  # the settings that tell it from the others, or else its name
    history: History
    findings: Findings
    eval_loss: results.EvalLoss | None
    final_loss: float | None
    speed: results.Speed | None
    budget: RunBudget | None

    @property
    def heading(self) -> str:
        return self.label if self.name in self.label else f"{self.label} ({self.name})"

    @property
    def in_bold(self) -> str:
        return f"<b>{html.escape(self.label)}</b>"

    @property
    def ending(self) -> str:
        steps = self.history.steps.steps
        end = _ENDS.get(str(self.history.state), "Running or killed")
        return f"{end} at step {steps[-1]:,}" if len(steps) else f"{end} before step 1"

    @property
    def troubles(self) -> str:
        kinds = dict.fromkeys(k for mark in self.findings.marks for k in mark.name.split(", "))
        words = [kind for kind in kinds if kind not in _MINOR_INCIDENTS]
        if not math.isfinite(self.final_loss or 0.0):
            words = ["loss not finite", *(kind for kind in words if kind != "nonfinite")]
        if restarts := len(self.history.all_parts) - 1:
            words.insert(0, formats.count(restarts, "restart"))
        if notes := len(self.history.source.notes):
            words.append(formats.count(notes, "warning"))
        return ", ".join(words)


class Overview:
    """The runs, with the lowest eval loss first, or else the lowest training loss."""

    def __init__(self, histories: Sequence[History], findings: Sequence[Findings]) -> None:
        self.eval_name = results.eval_loss_name(histories)
        ids = Counter(history.run_id for history in histories)
        runs = []
        for history, own in zip(histories, findings, strict=True):
            name = history.run_id
            if ids[name] > 1:
                name = f"{name} ({history.source.folder})"
            losses = results.eval_loss_of(history, self.eval_name), results.final_loss(history)
            speed = results.speed_of(history)
            budget = own.budget.fitted(speed) if own.budget else None
            runs.append(Run(name, name, history, own, *losses, speed, budget))
        self.runs = runs = sorted(runs, key=lambda run: (_best_eval_loss(run), _final_loss(run)))
        self._starts = [configs.last_start(run.history) for run in runs]
        self._settings = labels.differing(list(map(configs.settings_of, self._starts)))
        self.settings = self._settings[:_MAX_SETTINGS]
        names = [run.name for run in runs]
        for run, label in zip(runs, labels.labels(self._settings, names), strict=True):
            run.label = label
        self.longest_step = max((run.speed.step_seconds for run in runs if run.speed), default=0)
        used = {p for run in runs if run.budget for p, s in run.budget.parts.items() if s}
        self.parts = {part: look for part, look in PARTS.items() if part in used}
        self.has_core_waits = any(r.budget and r.budget.core_wait >= _CORE_WAIT_SHOWN for r in runs)
        # An image model has no tokens.
        units = {unit for run in runs if run.speed for unit in run.speed.per_second}
        self.unit = "samples" if "samples" in units and "tokens" not in units else "tokens"

    def verdict(self, part_words: Mapping[str, str]) -> list[str]:
        """Which run has won, and why some were slower, as HTML."""
        timed = [
            Timed(run.in_bold, run.speed, run.budget, start.opening.get("parameters"))
            for run, start in zip(self.runs, self._starts, strict=True)
            if run.speed
        ]
        slower = budgets.slower_runs(timed, part_words)
        return [*self._winner(), *slower]

    def _winner(self) -> list[str]:
        first, second = map(_best_eval_loss, self.runs[:2])
        if (own := self.runs[0].eval_loss) is None or not math.isfinite(second):
            return []
        lowest = f"the lowest {html.escape(str(self.eval_name))}, {formats.loss(first)}"
        if formats.loss(first) == formats.loss(second):
            tied = [
                r.label
                for r in self.runs
                if formats.loss(_best_eval_loss(r)) == formats.loss(first)
            ]
            return [f"{formats.count(len(tied), 'run')} share {lowest}."]
        return [
            f"{self.runs[0].in_bold} has {lowest} at step {own.best_step:,}. "
            f"The next is {formats.loss(second)}, for {self.runs[1].in_bold}."
        ]

    def notes(self) -> list[str]:
        """What the table cannot show, and why."""
        said = []
        if unknown := sum(not start.settings for start in self._starts):
            whose = "these runs" if unknown == len(self.runs) else formats.count(unknown, "run")
            said.append(
                f"The arguments and the trainer's and optimizer's settings of {whose} are not "
                "known. Logs from before otel-train 0.3 hold only what was passed as config=."
            )
        elif not self._settings:
            said.append("No recorded setting differs, apart from names, folders and resuming.")
        if more := len(self._settings) - len(self.settings):
            said.append(f"The table leaves out {formats.count(more, 'further difference')}.")
        if self.eval_name is None:
            said.append('No run has an eval loss. Log one with run.log({"eval_loss": ...}).')
        without = [run.history for run in self.runs if run.eval_loss is None]
        if (other := results.eval_loss_name(without)) is not None:
            said.append(f"The eval loss is {self.eval_name}, so {other} is not compared with it.")
        if not any(run.speed and run.speed.mfu is not None for run in self.runs):
            said.append("MFU needs the model's FLOPs and the device's peak.")
        return said


def _best_eval_loss(run: Run) -> float:
    return math.inf if run.eval_loss is None or run.eval_loss.best is None else run.eval_loss.best


def _final_loss(run: Run) -> float:
    return math.inf if run.final_loss is None or math.isnan(run.final_loss) else run.final_loss
