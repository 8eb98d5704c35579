"""A training thread that waits for a core: too many threads, a quota, or other processes."""

from __future__ import annotations

from collections.abc import Iterator

from otel_train.core import formats
from otel_train.core.criteria import is_on_cpu
from otel_train.core.profile import CpuUse
from otel_train.incidents.finding import Finding
from otel_train.incidents.run_state import RunState
from otel_train.incidents.speed.budget import Budget
from otel_train.incidents.speed.pace import Pace
from otel_train.incidents.speed.pricing import WORTH_NAMING, worst_by


def _held_back(use: CpuUse) -> float:
    """Some kernels count a throttled thread as waiting, and others as asleep.

    A thread that mostly sleeps loses little to a quota that other processes have used up.
    """
    asleep = use.step_seconds - use.running_seconds
    is_active = use.running_seconds >= WORTH_NAMING * use.step_seconds
    throttled = min(use.throttled_seconds, asleep) if is_active else 0.0
    return min(max(use.waiting_seconds, throttled) / use.step_seconds, 1.0)


def _share(pace: Pace) -> float:
    """On a GPU it costs only what the device loses."""
    if (use := pace.profile.cpu) is None or use.step_seconds <= 0:
        return 0.0
    return min(_held_back(use), _host_bound(pace))


def find(budget: Budget, run: RunState) -> Iterator[Finding]:
    worst = worst_by(_share, budget.paces, run)
    if worst.share < WORTH_NAMING or (use := worst.pace.profile.cpu) is None:
        return
    host = worst.pace.rank.host
    sharing = [
        own
        for pace in budget.paces
        if (own := pace.profile.cpu) and pace.rank.host == host and own.core_set == use.core_set
    ]
    waits = f"{worst.who} {worst.verb('waits', 'wait')} for a core for {worst.amount}."
    is_throttled = use.throttled_seconds >= worst.share * use.step_seconds / 4
    cores = use.quota_cores if is_throttled and use.quota_cores else use.cores
    limit = f"a quota of {cores:g} CPUs" if is_throttled else formats.count(use.cores, "core")
    # Each rank may have a container, and so a quota, of its own.
    ranks = 1 if is_throttled and use.threads > cores else len(sharing)
    if use.threads > 1 and use.threads * ranks > cores:
        one = "torch" if run.is_one_process else f"a rank on {host}"
        who = f"{ranks} ranks on {host} each run" if ranks > 1 else f"{one} runs"
        sentence = f"There are too many threads: {who} {use.threads} on {limit}. {waits}"
        each = max(int(cores / len(sharing)), 1)
        advice = f"Set OMP_NUM_THREADS={each}, or call torch.set_num_threads({each})."
        # Each of the threads waits as long, and all the others may have to wait for it.
        saving = min(worst.share * use.threads * ranks, _host_bound(worst.pace))
        yield worst.finding("threads", sentence, advice, saving)
    elif is_throttled:
        advice = "Raise the container's CPU limit, or run fewer DataLoader workers."
        yield worst.finding("cpu_throttled", f"The job is throttled by {limit}. {waits}", advice)
    elif len(sharing) > use.cores:
        sentence = f"{len(sharing)} ranks on {host} share {limit}. {waits}"
        advice = "Give the job at least one core for each rank, and one for each DataLoader worker."
        yield worst.finding("cpu_contended", sentence, advice)
    else:
        sentence = f"Other work competes for the CPU of {host}. {waits}"
        yield worst.finding("cpu_contended", sentence, None)


def _host_bound(pace: Pace) -> float:
    """The share of the step that the host sets the pace of."""
    return 1.0 if is_on_cpu(pace.rank.snapshot) else pace.share("starved", "data")
