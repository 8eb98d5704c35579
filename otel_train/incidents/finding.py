"""One thing that `why` has to say of a run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from otel_train.core import formats, stacks
from otel_train.core.incidents import Incident
from otel_train.core.rank_state import RankState
from otel_train.core.stacks import Frame
from otel_train.core.timestamps import timestamp
from otel_train.incidents import words
from otel_train.incidents.run_state import RunState, is_alone


class Section(IntEnum):
    """The parts of an account, in their order."""

    CURRENT = 0  # it ended the run, or is wrong with it now
    PAST = 1  # the run got over it
    SPEED = 2
    GOODPUT = 3
    NOTE = 4


# The first section needs none.
SECTION_TITLES = {
    Section.PAST: "Earlier",
    Section.SPEED: "Speed",
    Section.GOODPUT: "Goodput",
    Section.NOTE: "Notes",
}
_FRAMES_SHOWN = 6
_TARGETS_NAMED = 3
_PROCESS = "the process"


class Cause(NamedTuple):
    """Why a run hangs, as far as that is known."""

    sentence: str
    ranks: Sequence[RankState] = ()  # that hold the others up
    advice: str | None = None
    is_harmless: bool = False
    detail: str | None = None


class StackGroup(NamedTuple):
    """A stack, and the ranks that share it."""

    ranks: tuple[int, ...]
    title: str  # what follows the ranks' numbers, such as "waiting in all_reduce 12"
    stack: Sequence[Frame]
    is_alone: bool = False  # the job has one process

    @property
    def heading(self) -> str:
        if self.is_alone:
            return "Its stack:"
        return f"{words.capitalised(words.ranks(self.ranks))}, {self.title}:"

    @property
    def shown_frames(self) -> list[Frame]:
        """The script's frames and the innermost one. The rest are in the JSON."""
        own = [frame for frame in self.stack[:-1] if frame.owner == stacks.SCRIPT]
        return [*own, *self.stack[-1:]][-_FRAMES_SHOWN:]


@dataclass(frozen=True)
class Finding:
    """A file in findings/ makes it, and the account puts it in its place."""

    kind: str  # an incident's, or a word for what limits the speed
    section: Section
    sentence: str  # or two or three, which can stand alone
    ranks: tuple[int, ...] = ()  # where the cause lies
    affected: tuple[int, ...] = ()  # those that only suffered from it
    details: tuple[str, ...] = ()
    advice: str | None = None
    stacks: tuple[StackGroup, ...] = ()  # the odd one first
    # The incident that it chiefly rests on, and that incident's rank.
    incident: Incident | None = None
    origin: RankState | None = None
    place: Frame | None = None
    # Within a section, findings go by their time, or by the share of the run's time that they cost.
    at: float | None = None
    cost: float | None = None
    only_slows: bool = False  # it is current, but the run goes on training

    def to_json(self) -> dict[str, Any]:
        incident, is_on_speed = self.incident, self.section == Section.SPEED or self.only_slows
        return {
            "kind": self.kind,
            "section": self.section.name.lower(),
            "sentence": self.sentence,
            "ranks": list(self.ranks),
            "affected_ranks": list(self.affected),
            "host": self.origin and self.origin.host,
            "pod": self.origin and self.origin.snapshot.labels.get("pod"),
            "pid": incident and incident.pid,
            "global_step": incident and incident.global_step,
            "began_at": incident and timestamp(incident.began_at),
            "place": self.place and self.place.to_json(),
            "details": list(self.details),
            "advice": self.advice,
            "cost": self.cost and round(self.cost, 4),
            "saving": self.cost and round(self.cost, 4) if is_on_speed else None,
            "stacks": [
                {"ranks": list(g.ranks), "title": g.title, "stack": stacks.to_json(g.stack)}
                for g in self.stacks
            ],
            "evidence": incident and incident.evidence.to_json(),
        }


def numbers(ranks: Sequence[RankState]) -> tuple[int, ...]:
    return tuple(sorted({rank.number for rank in ranks}))


def subject(ranks: Sequence[RankState], run: RunState) -> str:
    """To begin a sentence: "Rank 3 on gpu-1", "Ranks 0-7 on gpu-1" or "All 64 ranks".

    The only rank of a job is "The process", here and in `name_of` and `mention`.
    """
    if run.is_one_process:
        return words.capitalised(_PROCESS)
    own, hosts = numbers(ranks), {rank.host for rank in ranks}
    if len(own) == run.world_size > 1:
        return "Both ranks" if len(own) == 2 else f"All {len(own):,} ranks"
    where = hosts.pop() if len(hosts) == 1 else f"{len(hosts):,} hosts"
    return f"{words.capitalised(words.ranks(own))} on {where}"


def name_of(rank: RankState) -> str:
    """As in "rank 3 on gpu-1"."""
    return _PROCESS if is_alone(rank) else rank.name


def mention(ranks: Sequence[RankState]) -> str:
    """With no host, as in "rank 3" or "ranks 0-7"."""
    return _PROCESS if len(ranks) == 1 and is_alone(ranks[0]) else words.ranks(numbers(ranks))


def whose(rank: RankState) -> str:
    """To begin a sentence that follows one on this rank: "Rank 3's" or "Its"."""
    return "Its" if is_alone(rank) else f"Rank {rank.number}'s"


def on_ranks(ranks: Sequence[RankState], run: RunState) -> str:
    """To end a clause: " on rank 3 on gpu-1", or nothing where there is only one place."""
    return "" if run.is_one_process else f" on {words.uncapitalised(subject(ranks, run))}"


def look_elsewhere(run: RunState, unseen: Sequence[RankState]) -> Cause | None:
    """Where the cause lies if every rank that can be seen only suffers from it, and some cannot be.

    `unseen` are the ranks out of reach that may hold it. They are blamed only if they share a host
    that went as the steps ceased, and no other rank is unknown.
    """
    if unseen and not run.missing and set(unseen) <= set(run.vanished):
        # Their own count is as old as their last scrape.
        step = max(rank.snapshot.global_step or 0 for rank in run.ranks)
        went = f"{subject(unseen, run)} went out of reach after step {step:,}"
        if len({rank.host for rank in unseen}) > 1:
            return Cause(f"{went}, so look there.")
        advice = f"Check whether {unseen[0].host} is up, and what became of the job there."
        return Cause(f"{went}, as when a node dies or is cut off.", unseen, advice)
    unknown = [f"is known of {words.ranks(run.missing)}"] if run.missing else []
    if unseen:
        unknown.append(f"has come from {words.uncapitalised(subject(unseen, run))} lately")
    if not unknown:
        return None
    sentence = f"Nothing {', and nothing '.join(unknown)}, so look there."
    if idle := run.idle_targets:
        named = formats.listed(idle[:_TARGETS_NAMED], len(idle) - _TARGETS_NAMED)
        sentence += f" No rank has reported from {named}."
    return Cause(sentence)


def first_of(ranks: Sequence[RankState], predicate: str) -> str:
    """A sentence on the first of these ranks, which says how many more do the same."""
    sentence = f"{words.capitalised(name_of(ranks[0]))} {predicate}"
    if rest := ranks[1:]:
        sentence += f" (as {verb(rest, 'does', 'do')} {formats.count(len(rest), 'other rank')})"
    return f"{sentence}."


def others(ranks: Sequence[RankState], named: int, run: RunState) -> str:
    """Those beside the `named` ones: "the other 63 ranks" if that is all of them."""
    own = numbers(ranks)
    if len(own) > 1 and len(own) + named == run.world_size:
        return f"the other {len(own):,} ranks"
    return words.ranks(own)


def verb(ranks: Sequence[object], singular: str, plural: str) -> str:
    return singular if len(ranks) == 1 else plural
