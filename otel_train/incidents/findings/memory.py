"""What filled the memory at an OOM, and memory that is growing towards one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from otel_train.core import formats
from otel_train.core.evidence import Oom
from otel_train.core.memory import GRAPH_POOLS, PARTS, size
from otel_train.core.rank_state import RankState
from otel_train.incidents import oom_causes
from otel_train.incidents.finding import Finding, Section, numbers, subject, verb
from otel_train.incidents.run_state import RunState

_HORIZON_SECONDS = 24 * 3600.0
_GROWING = {
    "other": "tensors that are not the model's or the optimizer's",
    "optimizer": "the optimizer's state",
}


def elaborate(finding: Finding, run: RunState) -> Finding:
    oom = finding.incident and finding.incident.evidence
    if not isinstance(oom, Oom) or finding.kind != "oom" or finding.origin is None:
        return finding
    said = [finding.sentence]
    if (request := oom_causes.request(oom)) is not None:
        who = "It" if run.is_one_process else f"Rank {finding.origin.number}"
        said.append(f"{who} {request}.")
    if (cause := oom_causes.cause_of(oom, finding.place)) is None:
        return replace(finding, sentence=" ".join(said))
    details, parts = finding.details, oom.part_bytes or {}
    if sizes := [
        f"{part} {size(parts[part])}" for part in (*PARTS, GRAPH_POOLS) if parts.get(part)
    ]:
        details = (f"Memory by part: {', '.join(sizes)}.", *details)
    sentence = " ".join([*said, cause.figures]).strip()
    return replace(finding, sentence=sentence, details=details, advice=cause.advice)


def find(run: RunState) -> Iterator[Finding]:
    yield from _growth(run)
    yield from _eval_with_gradients(run)


def _eval_with_gradients(run: RunState) -> Iterator[Finding]:
    steps = [r.profile.eval_with_gradients_in for r in run.ranks if r.profile]
    if any(steps) and not any(seen.evidence.is_eval_with_gradients for seen in run.incidents(Oom)):
        yield Finding(
            "eval_with_gradients",
            Section.NOTE,
            f"An eval before the end of step {min(filter(None, steps)):,} ran with gradients "
            "on, and no backward used them. That takes memory and time for nothing.",
            advice=oom_causes.EVAL_GRADIENTS_ADVICE,
        )


def _growth(run: RunState) -> Iterator[Finding]:
    ranks = [rank for rank in run.ranks if _fills_up(rank)]
    if not ranks or any(seen.incident.is_fatal for seen in run.incidents(Oom)):
        return
    worst = min(ranks, key=_seconds_left)
    [(part, rate)] = worst.snapshot.memory_growth.items()
    is_now = run.is_going and worst.state == "running"
    where = f"On rank {worst.number}, memory" if len(ranks) > 1 else "Memory"
    leaks = verb(ranks, "is", "are") if is_now else verb(ranks, "was", "were")
    who = "The device" if run.is_one_process else subject(ranks, run)
    grows, full = ("grows", "will be") if is_now else ("grew", "would have been")
    advice = oom_causes.LEAK_ADVICE
    if part == "activations":
        advice = "Check whether the batches are meant to grow, and how large they will get."
    yield Finding(
        "memory_growth",
        Section.CURRENT if is_now else Section.PAST,
        f"{who} {leaks} running out of memory. {where} held by "
        f"{_GROWING.get(part, f'the {part}')} {grows} by {size(rate)} a second, and the device "
        f"{full} full in {formats.duration(_seconds_left(worst))}.",
        ranks=numbers(ranks),
        advice=advice,
        origin=worst,
        at=worst.seen_at,
    )


def _seconds_left(rank: RankState) -> float:
    return min(rank.snapshot.memory_seconds_left.values(), default=_HORIZON_SECONDS)


def horizon_seconds(rank: RankState) -> float:
    """What runs out later than this, or after the target step, is not worth a word."""
    now = rank.snapshot
    if now.state == "running" and now.target_steps and now.step_seconds:
        return min(_HORIZON_SECONDS, (now.target_steps - (now.global_step or 0)) * now.step_seconds)
    return _HORIZON_SECONDS


def _fills_up(rank: RankState) -> bool:
    return _seconds_left(rank) < horizon_seconds(rank)


ELABORATE = elaborate
FIND = find
