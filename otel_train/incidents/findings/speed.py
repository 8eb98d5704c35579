"""What limits the speed of a run, from its ranks' profiles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from otel_train.core import formats
from otel_train.core.records import STEP_PHASES, Snapshot
from otel_train.core.stacks import Frame
from otel_train.incidents import words
from otel_train.incidents.evidence import Rank, RunEvidence
from otel_train.incidents.finding import Finding, Section, numbers, subject, verb
from otel_train.incidents.status import STEPS_TO_JUDGE, slow_rank

# The share of the time, or of the tokens, from which each is worth a word.
_SHARES = {
    "data": 0.1,
    "other": 0.15,
    "gc": 0.05,
    "recompiles": 0.05,
    "checkpoint": 0.1,
    "eval": 0.25,
    "padding": 0.2,
    "uneven_tokens": 0.1,
    "pipeline_stage": 0.1,
    "waiting": 0.3,
}


class Pace:
    """One rank's profile."""

    def __init__(self, rank: Rank, profile: Mapping[str, Any]) -> None:
        self.rank = rank
        self.profile = profile
        self.steps: int = profile["steps"]
        self.phases: Mapping[str, float] = defaultdict(float, profile["phase_seconds"])
        self.seconds = sum(self.phases[phase] for phase in STEP_PHASES)  # in steps
        self.busy: float | None = profile["busy_seconds"]
        self.waited = 0.0 if self.busy is None else max(self.seconds - self.busy, 0.0)
        self.stage = rank.snapshot.labels.get("pp_rank", "0")

    @property
    def all_seconds(self) -> float:
        """With the time between the steps."""
        return sum(self.phases.values())

    def of_steps(self, name: str) -> float:
        return min((self.profile.get(name) or 0.0) / self.seconds, 1.0)


def find(run: RunEvidence) -> Iterator[Finding]:
    paces = [Pace(rank, rank.profile) for rank in run.ranks if rank.profile]
    paces = [pace for pace in paces if pace.steps >= STEPS_TO_JUDGE and pace.seconds > 0]
    if not paces:
        yield Finding("too_few_steps", Section.SPEED, "There are too few steps to judge its speed.")
        return
    checks = (_data, _other, _gc, _recompiles, _pauses, _padding, _uneven_tokens, _stage)
    found = [finding for check in checks for finding in check(paces, run)]
    blamed = {
        number for finding in found if len(finding.ranks) < len(paces) for number in finding.ranks
    }
    found += [finding for finding in _straggler(paces, run) if blamed.isdisjoint(finding.ranks)]
    if all(finding.kind != "uneven_tokens" for finding in found):
        found += _waiting(paces)
    yield from found or [_nothing(paces)]


def _worst(
    kind: str, paces: list[Pace], run: RunEvidence, share: Callable[[Pace], float]
) -> Iterator[tuple[Pace, str, str, Finding]]:
    """If the share is large: the worst rank, words for all like it, and a finding to fill in."""
    worst = max(paces, key=share)
    if (cost := share(worst)) >= _SHARES[kind]:
        ranks = [pace.rank for pace in paces if share(pace) >= 0.6 * cost]
        amount = f"{'up to ' * (len(ranks) > 1)}{cost:.0%}"
        finding = Finding(kind, Section.SPEED, "", numbers(ranks), origin=worst.rank, cost=cost)
        yield worst, subject(ranks, run), amount, finding


def _with_lines(finding: Finding, pace: Pace, phase: str) -> Finding:
    if not (lines := pace.profile.get("lines", {}).get(phase)):
        return finding
    return replace(finding, details=(words.lines(lines),), place=Frame.from_json(lines[0]))


def _data(paces: list[Pace], run: RunEvidence) -> Iterator[Finding]:
    for pace, who, amount, finding in _worst(
        "data", paces, run, lambda p: p.phases["data"] / p.seconds
    ):
        wait = verb(finding.ranks, "waits", "wait")
        sentence = f"Data loading limits it. {who} {wait} for data for {amount} of the step time."
        finding = replace(finding, sentence=sentence, advice=words.REMEDIES["data"])
        yield _with_lines(finding, pace, "data")


def _other(paces: list[Pace], run: RunEvidence) -> Iterator[Finding]:
    def share(pace: Pace) -> float:
        """Less what may lie in that phase and has another name."""
        named = pace.of_steps("gc_seconds") + pace.of_steps("recompile_seconds")
        own = pace.phases["other"] / pace.seconds
        waited = pace.waited
        if (outside := pace.profile.get("busy_outside_graphs_seconds")) is not None:
            waited = max(pace.seconds - pace.phases["backward"] - outside, 0.0)  # less the replays
        elif pace.busy is None and len(run.ranks) > 1:
            return 0.0  # all of it may be a wait for another rank
        return own if own - named - waited / pace.seconds >= _SHARES["other"] else 0.0

    for pace, who, amount, finding in _worst("other", paces, run, share):
        spend = verb(finding.ranks, "spends", "spend")
        sentence = (
            f"The script's own code limits it. {who} {spend} {amount} of the step time outside "
            "data loading, the model and the optimizer."
        )
        advice = "Do that work less often, or on another thread."
        if pace.rank.snapshot.capacity_bytes:
            advice += " A line that only waits for the GPU, such as .item(), is sampled too."
        yield _with_lines(replace(finding, sentence=sentence, advice=advice), pace, "other")


def _gc(paces: list[Pace], run: RunEvidence) -> Iterator[Finding]:
    def share(pace: Pace) -> float:
        return min((pace.profile.get("gc_seconds") or 0.0) / pace.all_seconds, 1.0)

    for _, who, amount, finding in _worst("gc", paces, run, share):
        sentence = f"Garbage collection takes {amount} of the time on {words.as_clause(who)}."
        yield replace(finding, sentence=sentence, advice=words.REMEDIES["gc"])


def _recompiles(paces: list[Pace], run: RunEvidence) -> Iterator[Finding]:
    def share(pace: Pace) -> float:
        hit_limit = (pace.profile.get("last_recompile") or {}).get("hit_limit")
        own = pace.profile.get("recompile_seconds", 0.0) / pace.all_seconds
        return max(min(own, 1.0), _SHARES["recompiles"] if hit_limit else 0.0)

    for pace, who, _, finding in _worst("recompiles", paces, run, share):
        last, seconds = pace.profile["last_recompile"], pace.profile["recompile_seconds"]
        sentence = (
            f"Recompiles cost time. {who} recompiled {words.times(pace.profile['recompiles'])}, "
            f"which took {formats.duration(seconds)} of {formats.duration(pace.all_seconds)}."
        )
        place = Frame.from_json(last["place"])
        if last["hit_limit"]:
            sentence += (
                f" {place} reached torch's limit of recompiles, so new cases run uncompiled."
            )
        else:
            sentence += f" Most recently, {words.compiled(last)}."
        details = (f"torch's reason: {last['reason']}",) if last.get("reason") else ()
        advice = words.REMEDIES["compile"]
        yield replace(finding, sentence=sentence, details=details, advice=advice, place=place)


def _pauses(paces: list[Pace], run: RunEvidence) -> Iterator[Finding]:
    pauses = {
        "checkpoint": ("Checkpoints take", "Save less often, or use dcp.async_save."),
        "eval": ("Eval takes", "Evaluate less often, or on fewer batches."),
    }
    for phase, (what, advice) in pauses.items():

        def share(pace: Pace, phase: str = phase) -> float:
            return pace.phases[phase] / pace.all_seconds

        for _, who, amount, finding in _worst(phase, paces, run, share):
            sentence = f"{what} {amount} of the time on {words.as_clause(who)}."
            yield replace(finding, sentence=sentence, advice=advice)


def _padding(paces: list[Pace], run: RunEvidence) -> Iterator[Finding]:
    # Only a pipeline's first stage may see the mask.
    masked = [pace.profile for pace in paces if pace.profile["padding_tokens"]]
    share = sum(p["padding_tokens"] for p in masked) / (sum(p["tokens"] for p in masked) or 1)
    if share >= _SHARES["padding"]:
        sentence = f"Padding makes up {share:.0%} of the tokens."
        advice = "Pack the sequences, or batch those of similar length together."
        yield Finding("padding", Section.SPEED, sentence, advice=advice, cost=share)


def _uneven_tokens(paces: list[Pace], run: RunEvidence) -> Iterator[Finding]:
    peers = [p for p in paces if p.stage == paces[0].stage and p.profile["step_tokens"]]
    if len(peers) < 2:
        return
    steps = set.intersection(*(set(pace.profile["step_tokens"]) for pace in peers))
    batches = [[pace.profile["step_tokens"][step] for pace in peers] for step in steps]
    if len(batches) < STEPS_TO_JUDGE:
        return
    unused = fmean(1 - fmean(tokens) / max(tokens) for tokens in batches)
    waited = fmean(pace.waited / pace.seconds for pace in peers)
    if unused < _SHARES["uneven_tokens"] or waited < _SHARES["uneven_tokens"] / 2:
        return
    ratio = fmean(max(tokens) / fmean(tokens) for tokens in batches)
    sentence = (
        f"Ranks get uneven numbers of tokens. A step's largest batch has {ratio:.1f} times the "
        f"mean, and the ranks wait for each other for {waited:.0%} of the step time."
    )
    # Where one rank has the most all along, it is no straggler of another kind.
    usual = median(pace.profile["tokens"] / pace.steps for pace in peers)
    laden = [p.rank for p in peers if p.profile["tokens"] / p.steps > (1 + unused / 2) * usual]
    advice = "Make batches by their number of tokens, or pack the sequences."
    cost = min(unused, waited)
    yield Finding(
        "uneven_tokens", Section.SPEED, sentence, numbers(laden), advice=advice, cost=cost
    )


def _stage(paces: list[Pace], run: RunEvidence) -> Iterator[Finding]:
    stages = defaultdict(list)
    for pace in paces:
        if pace.busy is not None:
            stages[pace.stage].append(pace)
    if len(stages) < 2:
        return
    busy = {stage: median((p.busy or 0) / p.steps for p in own) for stage, own in stages.items()}
    *rest, slowest = sorted(busy, key=busy.__getitem__)
    usual, step = median(busy[stage] for stage in rest), median(p.seconds / p.steps for p in paces)
    if (cost := (busy[slowest] - usual) / step) >= _SHARES["pipeline_stage"]:
        ranks = numbers([pace.rank for pace in stages[slowest]])
        sentence = (
            f"Pipeline stage {slowest} ({words.ranks(ranks)}) is overloaded. It is busy for "
            f"{formats.duration(busy[slowest])} of each step, against {formats.duration(usual)} "
            "in the other stages."
        )
        advice = "Move layers from that stage to the others."
        yield Finding("pipeline_stage", Section.SPEED, sentence, ranks, advice=advice, cost=cost)


def _straggler(paces: list[Pace], run: RunEvidence) -> Iterator[Finding]:
    """A live run's verdict names it already, from fresher figures."""
    if run.is_live:
        return
    snapshots = [
        Snapshot(
            pace.rank.snapshot.labels,
            start_time=0.0,
            last_step_time=pace.seconds,
            steps=pace.steps + 1,
            step_seconds=pace.seconds / pace.steps,
            busy_seconds=pace.busy,
            busy_outside_graphs_seconds=pace.profile.get("busy_outside_graphs_seconds"),
        )
        for pace in paces
    ]
    if (verdict := slow_rank(snapshots, {})) is not None:
        advice = "Compare its host and its GPU's clock with the others'."
        yield Finding("straggler", Section.SPEED, verdict.sentence, verdict.ranks, advice=advice)


def _waiting(paces: list[Pace]) -> Iterator[Finding]:
    """What even the busiest rank waits is no one rank's doing."""
    if (cost := min(pace.waited / pace.seconds for pace in paces)) < _SHARES["waiting"]:
        return
    sentence = f"Every rank waits for other ranks, for at least {cost:.0%} of the step time."
    if len({pace.stage for pace in paces}) > 1:
        advice = "Use more micro-batches in a step, or an interleaved pipeline schedule."
    else:
        advice = (
            "Give each rank more work between collectives, with a larger batch or with gradient "
            "accumulation, and check that the job uses the fastest network that it has."
        )
    yield Finding("waiting", Section.SPEED, sentence, advice=advice, cost=cost)


def _nothing(paces: list[Pace]) -> Finding:
    step = formats.duration(median(pace.seconds / pace.steps for pace in paces))
    model = fmean(
        sum(p.phases[n] for n in ("forward", "backward", "optimizer")) / p.seconds for p in paces
    )
    sentence = f"Nothing stands out. A step takes {step}, of which {model:.0%} is in the model"
    sentence += " and the optimizer."
    if (waited := fmean(pace.waited / pace.seconds for pace in paces)) >= 0.01:
        sentence += f" Waiting for other ranks takes {waited:.0%} of the step."
    return Finding("nothing", Section.SPEED, sentence)


FIND = find
