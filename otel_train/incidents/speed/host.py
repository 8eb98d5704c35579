"""The time that the host's own code costs: data, the loop, collections, compiles and starvation."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from otel_train.core import formats
from otel_train.core.profile import Sync
from otel_train.incidents import words
from otel_train.incidents.finding import Finding
from otel_train.incidents.run_state import RunState
from otel_train.incidents.speed.budget import Budget
from otel_train.incidents.speed.pace import Pace
from otel_train.incidents.speed.pricing import WORTH_NAMING, Worst, with_lines, worst_by

_SYNC_ADVICE = (
    "That sync empties the GPU's queue, so the host's work after it is not hidden. Keep the value "
    "on the GPU, or read it less often or a step later."
)
_LAUNCH_ADVICE = (
    "Use torch.compile, CUDA graphs or a larger micro-batch, so that each launch does more."
)
_LINE_ADVICE = "Make that line cheaper, or move its work to another thread or process."
_COPY_ADVICE = (
    "Copy from pinned memory, as a DataLoader with pin_memory=True gives, and pass "
    "non_blocking=True. Make constant tensors on the GPU once, before the loop."
)


def find(budget: Budget, run: RunState) -> Iterator[Finding]:
    for check in (_data, _gc, _recompiles, _starved, _other):
        yield from check(budget, run)


def _collecting(pace: Pace) -> float:
    return _on_the_path(pace, pace.profile.gc_seconds)


def _recompiling(pace: Pace) -> float:
    return _on_the_path(pace, pace.profile.recompile_seconds * pace.seconds / pace.with_pauses)


def _on_the_path(pace: Pace, total_seconds: float) -> float:
    """The host's time as a share of the step. On a GPU it costs only what the device loses."""
    most = pace.share("starved", "data") if "starved" in pace.parts else 1.0
    return min(total_seconds / pace.steps / pace.seconds, most)


def _with_waits(budget: Budget, cause: str, worst: Worst) -> float:
    """Where it strikes the ranks by turns, all of them wait for each."""
    found = budget.imbalance.causes.get(cause) if budget.imbalance else None
    return max(worst.share, found.seconds / budget.step_seconds if found else 0.0)


def _data(budget: Budget, run: RunState) -> Iterator[Finding]:
    worst = worst_by(lambda pace: pace.share("data"), budget.paces, run)
    if (saving := _with_waits(budget, "data", worst)) >= WORTH_NAMING:
        wait = worst.verb("waits", "wait")
        sentence = f"Data loading limits it. {worst.who} {wait} for data for {worst.amount}."
        finding = worst.finding("data", sentence, words.REMEDIES["data"], saving)
        yield with_lines(_by_turns(finding, worst), worst.pace.profile.lines.get("data"))


def _gc(budget: Budget, run: RunState) -> Iterator[Finding]:
    worst = worst_by(_collecting, budget.paces, run)
    if (saving := _with_waits(budget, "gc", worst)) >= WORTH_NAMING and worst.share:
        sentence = f"Garbage collection takes {worst.amount}{worst.where}."
        yield _by_turns(worst.finding("gc", sentence, words.REMEDIES["gc"], saving), worst)


def _by_turns(finding: Finding, worst: Worst) -> Finding:
    if (finding.cost or 0.0) < 1.25 * worst.share:
        return finding
    return replace(finding, details=("It strikes the ranks by turns, and all wait for each one.",))


def _recompiles(budget: Budget, run: RunState) -> Iterator[Finding]:
    """Code that has reached torch's limit runs uncompiled, at a cost that is not known."""
    notes = {pace: note for pace in budget.paces if (note := pace.profile.last_recompile)}
    limited = [pace for pace, note in notes.items() if note.hit_limit]
    if not notes:
        return
    worst = worst_by(_recompiling, limited or list(notes), run)
    if worst.share < WORTH_NAMING and not limited:
        return
    pace, last = worst.pace, notes[worst.pace]
    sentence = (
        f"Recompiles cost time. {worst.who} recompiled {words.times(pace.profile.recompiles)}, "
        f"which took {formats.duration(pace.profile.recompile_seconds)} of "
        f"{formats.duration(pace.with_pauses * pace.steps)}."
    )
    saving = worst.share
    if limited:
        sentence += (
            f" {last.place} reached torch's limit of recompiles, so new cases run uncompiled."
        )
        saving = max(saving, pace.share("compute", "starved"))
    else:
        sentence += f" Most recently, {words.compiled(last)}."
    finding = worst.finding("recompiles", sentence, words.REMEDIES["compile"], saving)
    details = (f"torch's reason: {last.reason}",) if last.reason else ()
    yield replace(finding, details=details, place=last.place)


def _unnamed(pace: Pace, part: str) -> float:
    """The part's share, less what may lie in it and has a finding of its own."""
    named = (_collecting(pace), _recompiling(pace))
    return max(pace.share(part) - sum(share for share in named if share >= WORTH_NAMING), 0.0)


def _at(sync: Sync) -> str:
    what = f"the `.{sync.call}()`" if sync.call else "what seems to be a sync"
    return f"{'the blocking copy' if sync.is_copy else what} in {sync.frame}"


def _starved(budget: Budget, run: RunState) -> Iterator[Finding]:
    """A sync is the cause only if the host loses time in it, which it could spend launching."""
    worst = worst_by(lambda pace: _unnamed(pace, "starved"), budget.paces, run)
    if worst.share < WORTH_NAMING:
        return
    where = f" of {words.uncapitalised(worst.who)}" if run.world_size > 1 else ""
    gpus = worst.verb(f"GPU{where} waits", f"GPUs{where} wait")
    waits = f"{gpus} for the host for {worst.amount}"
    profile = worst.pace.profile
    syncs = [s for s in profile.syncs if s.share >= 0.1 and s.blocked_share >= 0.02]
    lines = profile.lines.get("starved")
    if sum(s.blocked_share for s in syncs) >= min(worst.share, WORTH_NAMING) / 2:
        first, syncs = syncs[0], syncs[1:]
        sentence = (
            f"The {waits}, {'mostly' if first.share >= 0.5 else 'in part'} after {_at(first)}."
        )
        kind, advice = ("blocking_copy", _COPY_ADVICE) if first.is_copy else ("sync", _SYNC_ADVICE)
        finding = replace(worst.finding(kind, sentence, advice), place=first.frame)
    else:
        advice = _LINE_ADVICE if lines and lines[0].share >= 0.5 else _LAUNCH_ADVICE
        finding = worst.finding("starved", f"Work is launched too slowly. The {waits}.", advice)
    details = tuple(f"{s.share:.0%} of it comes after {_at(s)}." for s in syncs)
    yield with_lines(replace(finding, details=details), lines)


def _other(budget: Budget, run: RunState) -> Iterator[Finding]:
    def share(pace: Pace) -> float:
        sees_waits = pace.busy is not None or pace.profile.busy_outside_graphs_seconds is not None
        if not sees_waits and run.world_size > 1:
            return 0.0  # all of it may be a wait for another rank
        return pace.share("other") if "starved" in pace.parts else _unnamed(pace, "other")

    if (worst := worst_by(share, budget.paces, run)).share < WORTH_NAMING:
        return
    pace, spend = worst.pace, worst.verb("spends", "spend")
    rest = f"{worst.amount} outside data loading, the model and the optimizer"
    if "starved" not in pace.parts:
        sentence = f"The script's own code limits it. {worst.who} {spend} {rest}."
        lines = pace.profile.lines.get("other")
        advice = "Do that work less often, or on another thread."
        if pace.rank.snapshot.capacity_bytes:
            advice += " A line that only waits for the GPU, such as .item(), is sampled too."
        yield with_lines(worst.finding("other", sentence, advice if lines else None), lines)
        return
    # The device is at work there, and the host's lines do not show on what.
    sentence = f"{worst.who} {spend} {rest}, with the GPU at work."
    copies = (s for s in pace.profile.syncs if s.is_copy and s.blocked_share >= worst.share / 2)
    if (copy := next(copies, None)) is not None:
        sentence += f" The host is held up by {_at(copy)}."
        yield replace(worst.finding("blocking_copy", sentence, _COPY_ADVICE), place=copy.frame)
    else:
        detail = "That is work such as a loss, clipping, copies or an average of the weights."
        yield replace(worst.finding("other", sentence, None), details=(detail,))
