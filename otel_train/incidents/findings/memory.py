"""What filled the memory at an OOM, and memory that is growing towards one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from otel_train.core import formats
from otel_train.core.memory import GRAPH_POOLS, PARTS, size
from otel_train.incidents import oom_causes
from otel_train.incidents.evidence import Rank, RunEvidence
from otel_train.incidents.finding import Finding, Section, numbers, subject, verb

# Growth that would take longer than this to fill the device is not worth a word.
_HORIZON_SECONDS = 24 * 3600.0
_GROWING = {
    "other": "tensors that are not the model's or the optimizer's",
    "optimizer": "the optimizer's state",
}


def elaborate(finding: Finding, run: RunEvidence) -> Finding:
    if finding.kind != "oom" or finding.incident is None or finding.origin is None:
        return finding
    evidence = finding.incident.evidence
    said, verdict = [finding.sentence], oom_causes.verdict(evidence)
    if (request := oom_causes.request(evidence)) is not None:
        said.append(f"Rank {finding.origin.number} {request}.")
    if verdict is None:
        return replace(finding, sentence=" ".join(said))
    details, parts = finding.details, evidence.get("part_bytes", {})
    if sizes := [
        f"{part} {size(parts[part])}" for part in (*PARTS, GRAPH_POOLS) if parts.get(part)
    ]:
        details = (f"Memory by part: {', '.join(sizes)}.", *details)
    sentence = " ".join([*said, verdict.figures]).strip()
    return replace(finding, sentence=sentence, details=details, advice=verdict.advice)


def find(run: RunEvidence) -> Iterator[Finding]:
    ranks = [rank for rank in run.ranks if _fills_up(rank)]
    if not ranks or any(oom.is_fatal for _, oom in run.incidents("oom")):
        return
    worst = min(ranks, key=_seconds_left)
    [(part, rate)] = worst.snapshot.memory_growth.items()
    is_now = run.is_going and worst.state == "running"
    where = f"On rank {worst.number}, memory" if len(ranks) > 1 else "Memory"
    leaks = verb(ranks, "is", "are") if is_now else verb(ranks, "was", "were")
    grows, full = ("grows", "will be") if is_now else ("grew", "would have been")
    advice = oom_causes.LEAK_ADVICE
    if part == "activations":
        advice = "Check whether the batches are meant to grow, and how large they will get."
    yield Finding(
        "memory_growth",
        Section.CURRENT if is_now else Section.PAST,
        f"{subject(ranks, run)} {leaks} running out of memory. {where} held by "
        f"{_GROWING.get(part, f'the {part}')} {grows} by {size(rate)} a second, and the device "
        f"{full} full in {formats.duration(_seconds_left(worst))}.",
        ranks=numbers(ranks),
        advice=advice,
        origin=worst,
        at=worst.seen_at,
    )


def _seconds_left(rank: Rank) -> float:
    return min(rank.snapshot.memory_seconds_left.values(), default=_HORIZON_SECONDS)


def _fills_up(rank: Rank) -> bool:
    """Before the run reaches its target step."""
    now, horizon = rank.snapshot, _HORIZON_SECONDS
    if now.state == "running" and now.target_steps and now.step_seconds:
        horizon = min(horizon, (now.target_steps - (now.global_step or 0)) * now.step_seconds)
    return _seconds_left(rank) < horizon


ELABORATE = elaborate
FIND = find
