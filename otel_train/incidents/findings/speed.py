"""What limits the speed of a run, from its ranks' profiles."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import fmean, median

from otel_train.core import formats
from otel_train.core.compiles import CompileNote
from otel_train.core.criteria import STEPS_TO_JUDGE
from otel_train.incidents import stragglers, words
from otel_train.incidents.finding import Finding, Section, numbers, subject, verb
from otel_train.incidents.pace import Pace
from otel_train.incidents.run_state import RunState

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


def find(run: RunState) -> Iterator[Finding]:
    # The counters of a run that is stepping are fresher than its profiles.
    is_stepping = run.has_counters and not run.is_overdue
    slow_now = stragglers.at_present(run) if is_stepping else None
    if slow_now is not None:
        yield slow_now
    paces = [Pace(rank, rank.profile) for rank in run.ranks if rank.profile]
    paces = [pace for pace in paces if pace.steps >= STEPS_TO_JUDGE and pace.seconds > 0]
    if not paces:
        has_stepped = any(
            (rank.snapshot.steps or rank.snapshot.global_step or 0) > STEPS_TO_JUDGE
            for rank in run.ranks
        )
        if not has_stepped or any(rank.profile and rank.profile.steps for rank in run.ranks):
            sentence = "There are too few steps to judge its speed."
            yield Finding("too_few_steps", Section.SPEED, sentence)
        return
    checks = (_data, _other, _gc, _recompiles, _pauses, _padding, _uneven_tokens, _stage)
    found = [finding for check in checks for finding in check(paces, run)]
    blamed = {
        number for finding in found if len(finding.ranks) < len(paces) for number in finding.ranks
    }
    straggler = None if is_stepping else stragglers.overall(paces)
    if straggler is not None and blamed.isdisjoint(straggler.ranks):
        found.append(straggler)
    if all(finding.kind != "uneven_tokens" for finding in found):
        found += _waiting(paces, run)
    yield from found
    if not found and slow_now is None:
        yield _nothing(paces, run)


def _worst(
    kind: str, paces: list[Pace], run: RunState, share: Callable[[Pace], float]
) -> Iterator[tuple[Pace, str, str, Finding]]:
    """If the share is large: the worst rank, words for all like it, and a finding to fill in."""
    worst = max(paces, key=share)
    if (cost := share(worst)) >= _SHARES[kind]:
        ranks = [pace.rank for pace in paces if share(pace) >= 0.6 * cost]
        amount = f"up to {cost:.0%}" if len(ranks) > 1 else f"{cost:.0%}"
        finding = Finding(kind, Section.SPEED, "", numbers(ranks), origin=worst.rank, cost=cost)
        yield worst, subject(ranks, run), amount, finding


def _with_lines(finding: Finding, pace: Pace, phase: str) -> Finding:
    if not (lines := pace.profile.lines.get(phase)):
        return finding
    return replace(finding, details=(words.lines(lines),), place=lines[0].frame)


def _data(paces: list[Pace], run: RunState) -> Iterator[Finding]:
    for pace, who, amount, finding in _worst(
        "data", paces, run, lambda p: p.phases["data"] / p.seconds
    ):
        wait = verb(finding.ranks, "waits", "wait")
        sentence = f"Data loading limits it. {who} {wait} for data for {amount} of the step time."
        finding = replace(finding, sentence=sentence, advice=words.REMEDIES["data"])
        yield _with_lines(finding, pace, "data")


def _other(paces: list[Pace], run: RunState) -> Iterator[Finding]:
    def share(pace: Pace) -> float:
        """The least that it can be: less what may lie in that phase and has another name."""
        named = pace.profile.gc_seconds + pace.profile.recompile_seconds
        waited = pace.waited
        if (outside := pace.profile.busy_outside_graphs_seconds) is not None:
            waited = max(pace.seconds - pace.phases["backward"] - outside, 0.0)  # less the replays
        elif pace.busy is None and len(run.ranks) > 1:
            return 0.0  # all of it may be a wait for another rank
        return (pace.phases["other"] - named - waited) / pace.seconds

    for pace, who, amount, finding in _worst("other", paces, run, share):
        blamed = [p for p in paces if p.rank.number in finding.ranks]
        if any(p.phases["other"] / p.seconds - share(p) >= 0.02 for p in blamed):
            amount = f"at least {min(map(share, blamed)):.0%}"
        spend = verb(finding.ranks, "spends", "spend")
        sentence = (
            f"The script's own code limits it. {who} {spend} {amount} of the step time outside "
            "data loading, the model and the optimizer."
        )
        advice = "Do that work less often, or on another thread."
        if pace.rank.snapshot.capacity_bytes:
            advice += " A line that only waits for the GPU, such as .item(), is sampled too."
        yield _with_lines(replace(finding, sentence=sentence, advice=advice), pace, "other")


def _gc(paces: list[Pace], run: RunState) -> Iterator[Finding]:
    def share(pace: Pace) -> float:
        return min(pace.profile.gc_seconds / pace.all_seconds, 1.0)

    for _, who, amount, finding in _worst("gc", paces, run, share):
        sentence = f"Garbage collection takes {amount} of the time on {words.uncapitalised(who)}."
        yield replace(finding, sentence=sentence, advice=words.REMEDIES["gc"])


def _recompiles(paces: list[Pace], run: RunState) -> Iterator[Finding]:
    def share(pace: Pace) -> float:
        if (last := pace.profile.last_recompile) is None:
            return 0.0
        own = pace.profile.recompile_seconds / pace.all_seconds
        return max(min(own, 1.0), _SHARES["recompiles"] if last.hit_limit else 0.0)

    for pace, who, _, finding in _worst("recompiles", paces, run, share):
        last, seconds = pace.profile.last_recompile or CompileNote(), pace.profile.recompile_seconds
        sentence = (
            f"Recompiles cost time. {who} recompiled {words.times(pace.profile.recompiles)}, "
            f"which took {formats.duration(seconds)} of {formats.duration(pace.all_seconds)}."
        )
        place = last.place
        if last.hit_limit:
            sentence += (
                f" {place} reached torch's limit of recompiles, so new cases run uncompiled."
            )
        else:
            sentence += f" Most recently, {words.compiled(last)}."
        details = (f"torch's reason: {last.reason}",) if last.reason else ()
        advice = words.REMEDIES["compile"]
        yield replace(finding, sentence=sentence, details=details, advice=advice, place=place)


def _pauses(paces: list[Pace], run: RunState) -> Iterator[Finding]:
    pauses = {
        "checkpoint": ("Checkpoints take", "Save less often, or use dcp.async_save."),
        "eval": ("Eval takes", "Evaluate less often, or on fewer batches."),
    }
    for phase, (what, advice) in pauses.items():

        def share(pace: Pace, phase: str = phase) -> float:
            return pace.phases[phase] / pace.all_seconds

        for _, who, amount, finding in _worst(phase, paces, run, share):
            sentence = f"{what} {amount} of the time on {words.uncapitalised(who)}."
            yield replace(finding, sentence=sentence, advice=advice)


def _padding(paces: list[Pace], run: RunState) -> Iterator[Finding]:
    # Only a pipeline's first stage may see the mask.
    masked = [pace.profile for pace in paces if pace.profile.padding_tokens]
    share = sum(p.padding_tokens for p in masked) / (sum(p.tokens for p in masked) or 1)
    if share >= _SHARES["padding"]:
        sentence = f"Padding makes up {share:.0%} of the tokens."
        advice = "Pack the sequences, or batch those of similar length together."
        yield Finding("padding", Section.SPEED, sentence, advice=advice, cost=share)


def _uneven_tokens(paces: list[Pace], run: RunState) -> Iterator[Finding]:
    peers = [p for p in paces if p.stage == paces[0].stage and p.profile.step_tokens]
    if len(peers) < 2:
        return
    steps = set.intersection(*(set(pace.profile.step_tokens) for pace in peers))
    batches = [[pace.profile.step_tokens[step] for pace in peers] for step in steps]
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
    usual = median(pace.profile.tokens / pace.steps for pace in peers)
    laden = [p.rank for p in peers if p.profile.tokens / p.steps > (1 + unused / 2) * usual]
    advice = "Make batches by their number of tokens, or pack the sequences."
    cost = min(unused, waited)
    yield Finding(
        "uneven_tokens", Section.SPEED, sentence, numbers(laden), advice=advice, cost=cost
    )


def _stage(paces: list[Pace], run: RunState) -> Iterator[Finding]:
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


def _waiting(paces: list[Pace], run: RunState) -> Iterator[Finding]:
    """What even the busiest rank waits is no one rank's doing."""
    if (cost := min(pace.waited / pace.seconds for pace in paces)) < _SHARES["waiting"]:
        return
    sentence = f"Every rank waits for other ranks, for at least {cost:.0%} of the step time."
    if run.missing:
        sentence = f"Every rank that is known waits for at least {cost:.0%} of the step time."
        advice = f"They may wait for {words.ranks(run.missing)}, of which nothing is known."
    elif len({pace.stage for pace in paces}) > 1:
        advice = "Use more micro-batches in a step, or an interleaved pipeline schedule."
    else:
        advice = (
            "Give each rank more work between collectives, with a larger batch or with gradient "
            "accumulation, and check that the job uses the fastest network that it has."
        )
    yield Finding("waiting", Section.SPEED, sentence, advice=advice, cost=cost)


def _nothing(paces: list[Pace], run: RunState) -> Finding:
    step = formats.duration(median(pace.seconds / pace.steps for pace in paces))
    model = fmean(
        sum(p.phases[n] for n in ("forward", "backward", "optimizer")) / p.seconds for p in paces
    )
    where = " on the ranks that are known" if run.missing else ""
    sentence = (
        f"Nothing stands out{where}. A step takes {step}, of which {model:.0%} is in the model"
    )
    sentence += " and the optimizer."
    if (waited := fmean(pace.waited / pace.seconds for pace in paces)) >= 0.01:
        sentence += f" Waiting for other ranks takes {waited:.0%} of the step."
    return Finding("nothing", Section.SPEED, sentence)


FIND = find
