"""Joins the findings on speed, and leaves out those that only follow from another."""

from __future__ import annotations

from collections.abc import Iterator

from otel_train.core.criteria import STEPS_TO_JUDGE, is_on_cpu
from otel_train.incidents import stragglers
from otel_train.incidents.finding import Finding, Section
from otel_train.incidents.run_state import RunState
from otel_train.incidents.speed import cores, device, host, slowdown, waits
from otel_train.incidents.speed.budget import Budget
from otel_train.incidents.speed.pricing import WORTH_NAMING

_CHECKS = (
    host.find,
    device.find,
    waits.shared,
    waits.lateness,
    slowdown.in_this_start,
    slowdown.across_a_restart,
)
# Ranks that are short of cores are late at random.
_FROM_CROWDING = ("straggler", "moving_pauses")


def find(run: RunState) -> Iterator[Finding]:
    # The counters of a run that is stepping are fresher than its profiles.
    is_stepping = run.has_counters and not run.is_overdue
    slow_now = stragglers.at_present(run) if is_stepping else None
    if (budget := run.budget) is None:
        yield from filter(None, [slow_now, _too_few_steps(run)])
        return
    crowding = list(cores.find(budget, run))
    found = [*crowding, *(finding for check in _CHECKS for finding in check(budget, run))]
    if budget.imbalance is None:
        found += filter(None, [stragglers.overall(budget.paces)])
    blamed = {
        number
        for finding in found
        if finding.kind not in ("straggler", "slowdown") and len(finding.ranks) < len(budget.paces)
        for number in finding.ranks
    }
    found = [
        f for f in found if f.kind != "straggler" or not (is_stepping or blamed.issuperset(f.ranks))
    ]
    if crowding and len(crowding[0].ranks) > 1:
        found = [finding for finding in found if not _follows_from(crowding[0], finding)]
        slow_now = None if slow_now and _follows_from(crowding[0], slow_now) else slow_now
    if slow_now is not None:
        yield slow_now
    yield from found
    if slow_now is None and all(finding.section != Section.SPEED for finding in found):
        yield _nothing(budget, run)


def _follows_from(crowding: Finding, finding: Finding) -> bool:
    is_smaller = (finding.cost or 0.0) <= (crowding.cost or 0.0)
    is_among = set(finding.ranks) <= set(crowding.ranks)
    # On a CPU the collectives need those cores too.
    on_cpu = crowding.origin is not None and is_on_cpu(crowding.origin.snapshot)
    follows = finding.kind in _FROM_CROWDING or (finding.kind == "waiting" and on_cpu)
    return follows and is_smaller and is_among


def _too_few_steps(run: RunState) -> Finding | None:
    """Ranks that have stepped and show no profile are only known by their metrics."""
    has_stepped = any(
        (rank.snapshot.steps or rank.snapshot.global_step or 0) > STEPS_TO_JUDGE
        for rank in run.ranks
    )
    if has_stepped and not any(rank.profile and rank.profile.steps for rank in run.ranks):
        return None
    return Finding("too_few_steps", Section.SPEED, "There are too few steps to judge its speed.")


def _nothing(budget: Budget, run: RunState) -> Finding:
    where = " on the ranks that are known" if len(budget.paces) < run.world_size else ""
    sentence = (
        f"Nothing stands out{where}: no cause that is seen costs {WORTH_NAMING:.0%} of a step."
    )
    return Finding("nothing", Section.SPEED, sentence, cost=0.0)


FIND = find
