"""The one sentence that an account opens with."""

from __future__ import annotations

from typing import NamedTuple

from otel_train.core import formats
from otel_train.core.bad_steps import Nonfinite
from otel_train.core.rank_state import Lacks
from otel_train.core.records import IDLE_PHASE, PAUSE_PHASES
from otel_train.incidents import counters, words
from otel_train.incidents.finding import Finding, Section, mention
from otel_train.incidents.run_state import RunState


class Verdict(NamedTuple):
    """How a run is doing."""

    sentence: str
    # None where nothing is seen to be wrong, but some rank has not been heard from.
    healthy: bool | None = False
    ranks: tuple[int, ...] = ()  # that are to blame


def verdict_on(run: RunState, findings: list[Finding]) -> Verdict:
    """The first current finding. With none, it only says where the run has got to."""
    if current := [finding for finding in findings if finding.section == Section.CURRENT]:
        return Verdict(current[0].sentence, False, current[0].ranks)
    step = max(rank.snapshot.global_step or 0 for rank in run.ranks)
    if run.running and not run.is_going:
        return Verdict(f"The logs break off at step {step:,}, as when a job or its node is killed.")
    if run.unreached and not run.running:
        return _out_of_reach(run, step)
    unheard = []
    if silent := [rank for rank in run.ranks if run.is_silent(rank)]:
        unheard.append(f"Nothing has come from {mention(silent)} lately.")
    if run.missing:
        unheard.append(f"Nothing is known of {words.ranks(run.missing)}.")
    sentence = _activity(run, step, has_all=not unheard) if run.running else _end(run, step)
    steps = int(max(rank.snapshot.nonfinite_steps or 0 for rank in run.ranks))
    if steps and not run.running and not run.incidents(Nonfinite):
        return Verdict(f"{sentence} Its loss was not finite in {formats.count(steps, 'step')}.")
    return Verdict(" ".join([sentence, *unheard]), None if unheard else True)


def _out_of_reach(run: RunState, step: int) -> Verdict:
    """A pod may go before its ranks' end has been scraped, so the others' end counts."""
    if len(run.unreached) < len(run.ranks):
        unseen = f"The end of {mention(run.unreached)} was not seen."
        return Verdict(f"{_end(run, step)} {unseen}", None)
    if any(Lacks.COUNTERS in rank.lacks for rank in run.ranks):
        return Verdict(f"The run reached step {step:,} or more, and no end of it is known.", None)
    guess = "as when a job is killed or can no longer be scraped"
    who = mention(run.ranks) if run.is_one_process else "any rank"
    return Verdict(f"Nothing has come from {who} since step {step:,}, {guess}.")


def _end(run: RunState, step: int) -> str:
    if any(rank.state == "stopped" for rank in run.ranks):
        return f"The run was stopped at step {step:,}." if step else "The run was stopped."
    return f"The run finished at step {step:,}." if step else "The run has finished."


def _activity(run: RunState, step: int, *, has_all: bool) -> str:
    if not run.has_counters:
        return f"The run has reached step {step:,}, and its logs are still growing."
    if run.is_at_target and run.is_overdue:
        return "The run has taken its last step."
    phases = [rank.snapshot.phase for rank in run.running]
    if set(phases) == {IDLE_PHASE}:
        return "The notebook is idle."
    ago = f"; its last step was {counters.time_without_step(run)} ago" if run.is_overdue else ""
    if paused := [phase for phase in phases if phase in PAUSE_PHASES]:
        return f"The run is in {paused[0]}{ago}."
    if not all(rank.snapshot.steps for rank in run.running):
        return "The run is starting up, and has yet to end a step."
    if run.is_overdue:
        return f"The run is in a long step{ago}."
    if has_all and not run.is_one_process:
        return "The run is stepping, and no rank is behind."
    return "The run is stepping."
