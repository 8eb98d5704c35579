"""What the account could not go by."""

from __future__ import annotations

from collections.abc import Iterator

from otel_train.core import formats
from otel_train.core.evidence import Evidence
from otel_train.core.rank_state import Lacks
from otel_train.incidents import words
from otel_train.incidents.finding import Finding, Section, numbers
from otel_train.incidents.run_state import RunState


def find(run: RunState) -> Iterator[Finding]:
    if run.missing:
        remedy = "Give `why` every node's endpoint or logs."
        sentence = f"This account lacks {words.ranks(run.missing)}. {remedy}"
        yield Finding("missing_ranks", Section.NOTE, sentence)
    if kinds := {i.kind for _, i in run.all_incidents() if type(i.evidence) is Evidence}:
        named = formats.listed(f"`{kind}`" for kind in sorted(kinds))
        sentence = f"Some evidence on {named} is damaged or from a later release, and is not used."
        yield Finding("unreadable", Section.NOTE, sentence)
    # The pid came with the same version as incidents did.
    described = [rank.snapshot.info for rank in run.ranks if "version" in rank.snapshot.info]
    if described and not any("pid" in info for info in described):
        sentence = "The run used a version of otel-train that records no incidents."
        yield Finding("old_version", Section.NOTE, sentence)
    elif unread := numbers([rank for rank in run.ranks if Lacks.INCIDENTS in rank.lacks]):
        sentence = f"The incidents of {words.ranks(unread)} could not be read."
        yield Finding("missing_incidents", Section.NOTE, sentence)


FIND = find
