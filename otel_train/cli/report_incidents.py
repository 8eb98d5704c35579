"""What the report shows of the account that `why` gives."""

from __future__ import annotations

from collections import defaultdict
from statistics import fmean

from otel_train.cli.log_states import state_of
from otel_train.core.budget import PARTS
from otel_train.core.criteria import is_on_cpu
from otel_train.incidents import markup, words
from otel_train.incidents.account import account_of
from otel_train.incidents.finding import Section
from otel_train.incidents.run_state import RunState
from otel_train.incidents.speed.budget import Budget, budget_of
from otel_train.runlog.offline.report.budgets import RunBudget
from otel_train.runlog.offline.report.marks import Mark
from otel_train.runlog.offline.report.overview import Findings
from otel_train.runlog.offline.sources import Source

_MAX_MARKS = 100


def findings_of(source: Source) -> Findings:
    account = account_of(state_of(source))
    incidents = [*account.section(Section.CURRENT), *account.section(Section.PAST)]
    # The report has a warning of its own for ranks that are missing.
    notes = [note for note in account.section(Section.NOTE) if note.kind != "missing_ranks"]
    others = markup.section_blocks(account, Section.SPEED, account.section(Section.SPEED))
    others += markup.section_blocks(account, Section.NOTE, notes)
    return Findings(
        incidents=markup.html(map(markup.finding_block, incidents)),
        table=markup.html(markup.incident_table(account.run)),
        others=markup.html(others),
        marks=_marks(account.run),
        budget=_budget(account.run),
    )


def _budget(run: RunState) -> RunBudget | None:
    """The mean of its starts' budgets, weighted by their steps."""
    budgets = list(filter(None, [*map(budget_of, run.earlier), run.budget]))
    if not budgets:
        return None
    steps = [budget.paces[0].steps for budget in budgets]

    def mean(values: list[float]) -> float:
        return sum(value * own for value, own in zip(values, steps, strict=True)) / sum(steps)

    names = [part for part in PARTS if any(part in budget.parts for budget in budgets)]
    parts = {part: mean([budget.parts.get(part, 0.0) for budget in budgets]) for part in names}
    waited = mean([_core_wait(budget) * budget.step_seconds for budget in budgets])
    return RunBudget(parts, waited / sum(parts.values()), _lines(budgets[steps.index(max(steps))]))


def _core_wait(budget: Budget) -> float:
    """On a GPU, a thread that has no core shows as starved time or as data loading."""
    uses = [pace.profile.cpu for pace in budget.paces if is_on_cpu(pace.rank.snapshot)]
    shares = [use.waiting_seconds / use.step_seconds for use in uses if use and use.step_seconds]
    return min(fmean(shares), 1.0) if shares else 0.0


def _lines(budget: Budget) -> dict[str, str]:
    """For each part, on the rank where it is longest, a line that has over half of its samples."""
    found = {}
    for part in budget.parts:
        longest = max(budget.paces, key=lambda pace: pace.parts.get(part, 0.0))
        if (lines := longest.profile.lines.get(part)) and lines[0].share > 0.5:
            found[part] = words.line(lines[0]).replace("`", "")
    return found


def _marks(run: RunState) -> list[Mark]:
    """One for each step. Where there are too many, slow steps give way first."""
    ranks: dict[int, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for rank, incident in run.all_incidents():
        for step in {*incident.steps, incident.global_step}:
            if step is not None:
                ranks[step][incident.kind.replace("_", " ")].add(rank.number)
    steps = sorted(ranks, key=lambda step: (list(ranks[step]) == ["slow step"], step))
    return [
        Mark(
            step,
            ", ".join(ranks[step]),
            "; ".join(f"{kind} on {words.ranks(own)}" for kind, own in ranks[step].items()),
        )
        for step in sorted(steps[:_MAX_MARKS])
    ]
