"""Joins what a run's ranks have recorded into the account that every view of the run shows."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from otel_train.core import formats, messages
from otel_train.core.plugins import declared_in
from otel_train.incidents import words
from otel_train.incidents.finding import Finding, Section
from otel_train.incidents.run_state import RunState
from otel_train.incidents.speed.budget import Budget
from otel_train.incidents.verdict import Verdict, verdict_on

_FINDINGS = "otel_train.incidents.findings"
_OF_A_KIND = 3
_EARLIER_STARTS = 3
# What a finding raises on values that make no sense, as from a damaged log.
_BAD_EVIDENCE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass(frozen=True)
class Account:
    """The diagnosis of one run."""

    run: RunState
    verdict: Verdict  # the first current finding, or else how the run is doing
    findings: tuple[Finding, ...]
    # In words, if time was lost, and in figures. Only logs go back to a run's first start.
    goodput: tuple[Finding | None, dict[str, Any]] | None = None

    def section(self, section: Section) -> list[Finding]:
        findings = (*self.findings, self.goodput[0] if self.goodput else None)
        return [finding for finding in findings if finding and finding.section == section]

    @property
    def budget(self) -> Budget | None:
        """To show above the findings on speed, unless the run is broken."""
        shows_speed = any(f.section == Section.SPEED or f.only_slows for f in self.findings)
        return self.run.budget if shows_speed else None

    def to_json(self) -> dict[str, Any]:
        budget = self.run.budget
        return {
            "run_id": self.run.run_id,
            "verdict": self.verdict.sentence,
            "healthy": bool(self.verdict.healthy),
            "ranks": list(self.verdict.ranks),
            "world_size": self.run.world_size,
            "missing_ranks": self.run.missing,
            "budget": budget and {part: round(s, 7) for part, s in budget.parts.items()},
            "findings": [finding.to_json() for finding in self.findings],
            "goodput": self.goodput and self.goodput[1],
        }


def account_of(run: RunState) -> Account:
    findings = [*_findings(run), *_before_restarts(run)]
    findings.sort(key=lambda f: (f.section, f.at or 0.0, f.only_slows, -(f.cost or 0.0)))
    # The speed of a run that is broken is beside the point.
    wrong = {f.kind for f in findings if f.section == Section.CURRENT and not f.only_slows}
    if wrong - {"bug"}:
        findings = [f for f in findings if f.section != Section.SPEED and not f.only_slows]
    elif wrong:  # it steps on, so what slows it still counts
        findings = [f for f in findings if f.kind not in ("nothing", "too_few_steps")]
    return Account(run, verdict_on(run, findings), tuple(_shortened(findings)))


@functools.cache
def _declared(name: str) -> list[Callable[..., Any]]:
    return declared_in(_FINDINGS, name)


def _findings(run: RunState) -> list[Finding]:
    findings: list[Finding] = []
    for find in _declared("FIND"):
        try:
            findings += find(run)
        except _BAD_EVIDENCE as error:
            findings.append(_unreadable(find, error))
    for elaborate in _declared("ELABORATE"):
        try:
            findings = [elaborate(finding, run) for finding in findings]
        except _BAD_EVIDENCE as error:
            findings.append(_unreadable(elaborate, error))
    return findings


def _unreadable(function: Callable[..., Any], error: Exception) -> Finding:
    topic = function.__module__.rpartition(".")[2].replace("_", " ")
    sentence = f"The evidence on {topic} cannot be read ({messages.describe(error)})."
    return Finding("unreadable", Section.NOTE, sentence)


def _before_restarts(run: RunState) -> Iterator[Finding]:
    """What ended each of the latest earlier starts."""
    for number, ranks in list(enumerate(run.earlier, 1))[-_EARLIER_STARTS:]:
        start = RunState(run.run_id, ranks, is_going=False)
        ends = [finding for finding in _findings(start) if finding.section == Section.CURRENT]
        if first := min(ends, key=lambda finding: finding.at or 0.0, default=None):
            is_numbered = run.has_every_start and len(run.earlier) > 1
            restart = f"restart {number}" if is_numbered else "a restart"
            sentence = f"Before {restart}, {words.uncapitalised(first.sentence)}"
            yield replace(first, section=Section.PAST, sentence=sentence, stacks=(), advice=None)


def _shortened(findings: list[Finding]) -> Iterator[Finding]:
    """Of many alike, the costliest are kept, or else the first."""
    alike = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: -(finding.cost or 0.0)):
        alike[finding.section, finding.kind].append(id(finding))
    yield from (f for f in findings if id(f) in alike[f.section, f.kind][:_OF_A_KIND])
    for (_, kind), own in alike.items():
        if len(own) > _OF_A_KIND:
            more = formats.count(len(own) - _OF_A_KIND, "more finding")
            yield Finding("more", Section.NOTE, f"This leaves out {more} of the kind `{kind}`.")
