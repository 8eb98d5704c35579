"""What the report shows of the account that `why` gives."""

from __future__ import annotations

from collections import defaultdict

from otel_train.cli.log_states import state_of
from otel_train.incidents import markup, words
from otel_train.incidents.account import account_of
from otel_train.incidents.finding import Section
from otel_train.incidents.run_state import RunState
from otel_train.runlog.offline.report.marks import Mark
from otel_train.runlog.offline.report.page import Findings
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
    )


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
