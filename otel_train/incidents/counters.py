"""What the ranks' counters show of a hang, before the ranks have recorded it themselves."""

from __future__ import annotations

from collections import defaultdict

from otel_train.core import criteria, formats
from otel_train.core.criteria import Sign
from otel_train.core.rank_state import RankState
from otel_train.core.records import IDLE_PHASE, PAUSE_PHASES, Snapshot
from otel_train.incidents import words
from otel_train.incidents.finding import Cause, first_of, look_elsewhere, numbers, subject, verb
from otel_train.incidents.run_state import RunState


def time_without_step(run: RunState) -> str:
    return formats.duration(min(criteria.seconds_without_step(r.snapshot) for r in run.running))


def cause_of_hang(run: RunState) -> Cause | None:
    """None unless the counters show a hang."""
    if not _seems_hung(run):
        return None
    wait, has_stepped = time_without_step(run), all(r.snapshot.steps for r in run.running)
    if left := [rank for rank in run.ranks if rank.state != "running"]:
        return Cause(first_of(left, "has left while the others wait"), left)
    suspects, score = _suspects(run)
    if suspects and _is_enough(score, run):
        first = suspects[0].snapshot
        if run.is_silent(suspects[0]):
            how = f"is stuck: it has been silent for {formats.duration(first.age_seconds)}"
        else:
            phase = first.phase if has_stepped else "start-up"
            where = "between steps" if phase == "other" else f"in {phase}"
            how = f"is stuck {where}, with no step for {wait}"
        return Cause(first_of(suspects, how), suspects)
    if run.unreached:
        who = words.uncapitalised(subject(run.unreached, run))
        return Cause(f"No step for {wait}, and {who} cannot be reached.")
    if elsewhere := look_elsewhere(run, ()):
        return Cause(f"No step for {wait}. {elsewhere.sentence}")
    if silent := numbers([rank for rank in run.running if run.is_silent(rank)]):
        who = f"{words.ranks(silent)} {verb(silent, 'is', 'are')} silent"
        return Cause(f"No step for {wait}, and {who}. The cause is not known yet.")
    if suspects:
        return Cause(f"No step for {wait}. The cause is not known yet.")
    if has_stepped and any(rank.snapshot.max_step_seconds for rank in run.running):
        return Cause(f"No step for {wait}, and no rank is behind the others.")
    return None


def _seems_hung(run: RunState) -> bool:
    if not run.is_overdue or run.is_at_target or any(rank.has_failed for rank in run.ranks):
        return False
    phases = {rank.snapshot.phase for rank in run.running}
    if phases == {IDLE_PHASE} or not phases.isdisjoint(PAUSE_PHASES):
        return False
    # While collectives are being started, the step is only long.
    before = run.reading(-1)
    return all(rank.snapshot.collectives == then.collectives for rank, then in before.items())


def _suspects(run: RunState) -> tuple[list[RankState], int]:
    """The ranks whose signs add up highest, and that sum. `TrainStalled` counts in the same way."""
    ranks, before = run.running, run.reading(-1)
    silent = [rank for rank in ranks if run.is_silent(rank)]
    if run.world_size == 1:
        return silent or [r for r in ranks if r.snapshot.max_step_seconds], Sign.WORKING
    working = [rank for rank, then in before.items() if _works(rank.snapshot, then)]
    if silent and len(working) > criteria.UNSEEN_WAIT_SHARE * len(ranks):
        working = []
    signs = {
        Sign.SILENT: silent,
        Sign.BEHIND: behind(ranks),
        Sign.WORKING: working,
        Sign.SILENT_ON_CPU: [rank for rank in silent if criteria.is_on_cpu(rank.snapshot)],
    }
    scores = dict.fromkeys(ranks, 0)
    for sign, showing in signs.items():
        for rank in showing:
            scores[rank] += sign
    highest = max(scores.values())
    stands_out = highest > min(scores.values())
    return [rank for rank in ranks if scores[rank] == highest and stands_out], highest


def _is_enough(score: int, run: RunState) -> bool:
    """A rank that only waits may be silent too, or in a pipeline be behind its stage.

    Those signs therefore count only once two readings of every rank show that none of them works.
    """
    if score >= Sign.WORKING:
        return True
    is_pipeline = len({rank.stage for rank in run.running} - {None}) > 1
    may_wait = is_pipeline or any(map(run.is_silent, run.running))
    return not (run.missing or run.unreached) and (bool(run.reading(-1)) or not may_wait)


def _works(now: Snapshot, then: Snapshot) -> bool:
    passed = sum(now.phase_seconds.values()) - sum(then.phase_seconds.values())
    return (now.busy_seconds or 0) - (then.busy_seconds or 0) > criteria.WORKING_SHARE * passed


def behind(ranks: list[RankState]) -> list[RankState]:
    """Those that have yet to find their layout, or else have their stage's fewest collectives.

    A rank that waits for one of these can be behind the rest too, as the source of a broadcast is.
    """
    early = [rank for rank in ranks if rank.snapshot.steps is None]
    if early and any("dp_rank" in rank.snapshot.labels for rank in ranks):
        return early
    counts = defaultdict(set)
    for rank in ranks:
        counts[rank.stage].add(rank.snapshot.collectives or 0)
    fewest = {stage: min(own) for stage, own in counts.items() if len(own) > 1}
    return [rank for rank in ranks if (rank.snapshot.collectives or 0) == fewest.get(rank.stage)]
