"""What the account could not go by."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from otel_train.core import formats
from otel_train.core.evidence import Evidence
from otel_train.core.rank_state import Lacks, RankState
from otel_train.core.timestamps import timestamp
from otel_train.incidents import words
from otel_train.incidents.finding import Finding, Section, mention, whose
from otel_train.incidents.run_state import RunState


def find(run: RunState) -> Iterator[Finding]:
    if run.missing:
        sentence = f"This account lacks {words.ranks(run.missing)}."
        if not any("instance" in rank.snapshot.labels for rank in run.ranks):  # as Prometheus adds
            sentence += " Give `why` every node's endpoint or logs, or --prometheus."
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
    elif unread := [rank for rank in run.ranks if Lacks.INCIDENTS in rank.lacks]:
        sentence = f"The incidents of {mention(unread)} could not be read."
        yield Finding("missing_incidents", Section.NOTE, sentence)
    if unwatched := [rank for rank in run.unreached if Lacks.COUNTERS in rank.lacks]:
        who, last = mention(unwatched), _last_seen(unwatched)
        yield Finding("open_end", Section.NOTE, f"What {who} did after {last} is not known.")
    if bare := [rank for rank in run.ranks if Lacks.EVIDENCE in rank.lacks]:
        yield Finding("missing_evidence", Section.NOTE, _without_evidence(bare))


def _last_seen(ranks: list[RankState]) -> str:
    return timestamp(max(rank.seen_at for rank in ranks))[:19].replace("T", " ") + " UTC"


def _without_evidence(ranks: list[RankState]) -> str:
    sentence = (
        f"Only metrics are known of {mention(ranks)}. The latest are from "
        f"{_last_seen(ranks)}. They give no stack, exception or profile, and no earlier incident."
    )
    counts = (rank.snapshot.incidents.items() for rank in ranks)
    kinds = {kind for own in counts for kind, count in own if count}
    kinds -= {incident.kind for rank in ranks for incident in rank.incidents}
    if kinds:
        named = formats.listed(f"`{kind}`" for kind in sorted(kinds))
        sentence += f" Their counters show that there were some: {named}."
    return sentence


def elaborate(finding: Finding, run: RunState) -> Finding:
    """The sentence names the machine, and this the pod on it."""
    origin = finding.origin
    if origin is None or origin.number not in finding.ranks or finding.section > Section.PAST:
        return finding
    if (pod := origin.snapshot.labels.get("pod")) is None:
        return finding
    return replace(finding, details=(*finding.details, f"{whose(origin)} pod is {pod}."))


ELABORATE = elaborate
FIND = find
