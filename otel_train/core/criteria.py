"""What counts as a stall, as a first failure and as a straggler.

The detector, the endpoint's watchdog, the diagnosis and the generated Prometheus rules all take
their thresholds from here.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import IntEnum
from statistics import median
from typing import NamedTuple

from otel_train.core.evidence import Crash, Stall
from otel_train.core.records import IDLE_PHASE, PAUSE_PHASES, Snapshot

# When a run is stalled.

# A step is overdue, and then a stall, after this long and after this many of the longest steps.
OVERDUE_SECONDS = 3.0
STALL_SECONDS = 10.0
STALL_STEPS = 3
# A stall takes this many times as long in these phases.
PATIENCE = 10
PATIENT_PHASES = ("startup", *PAUSE_PHASES)
# A rank publishes every second. One that has not for this long is frozen, or holds the GIL.
SILENT_SECONDS = 5.0


def overdue_seconds(longest_step: float | None) -> float:
    """How long after the last step the next one is overdue."""
    return max(OVERDUE_SECONDS, STALL_STEPS * (longest_step or 0.0))


def stall_seconds(longest_step: float | None, phase: str | None) -> float:
    """How long a rank in this phase may go without a step."""
    seconds = max(STALL_SECONDS, STALL_STEPS * (longest_step or 0.0))
    return seconds * PATIENCE if phase in PATIENT_PHASES else seconds


def is_at_target(snapshot: Snapshot) -> bool:
    """A rank that has gone past its target is still training, and so may still stall."""
    return snapshot.target_steps is not None and snapshot.global_step == snapshot.target_steps


def can_stall(snapshot: Snapshot) -> bool:
    """Whether we expect another step of this rank, and would see it."""
    is_training = snapshot.state == "running" and snapshot.phase != IDLE_PHASE
    return is_training and snapshot.global_step is not None and not is_at_target(snapshot)


def owes_step(snapshot: Snapshot) -> bool:
    """Whether `abort_after` may end the rank. Nothing tells when one past its target is done."""
    step, target = snapshot.global_step, snapshot.target_steps
    return can_stall(snapshot) and not (step and target and step > target)


def seconds_without_step(snapshot: Snapshot) -> float:
    """Since the last step, or since a notebook went back to using the model.

    It goes by the rank's own clock, since the reader's may be set otherwise.
    """
    elapsed = sum(snapshot.phase_seconds.values()) + (snapshot.age_seconds or 0)
    since = max(filter(None, (snapshot.last_step_time, snapshot.last_idle_time)), default=None)
    if since is None or snapshot.start_time is None:
        return elapsed
    return snapshot.start_time + elapsed - since


def is_overdue(running: Sequence[Snapshot]) -> bool:
    """Whether a step is overdue on every one of these ranks."""
    longest = max(snapshot.max_step_seconds or 0 for snapshot in running)
    return min(map(seconds_without_step, running)) >= overdue_seconds(longest)


# Which rank holds the others up.
#
# The host of a rank that waits on its GPU runs ahead until the launch queue is full, and blocks in
# the next launch. That can hide the wait: the launch may hold the GIL, and may keep the driver from
# saying where the device is. Silence is therefore a weak sign, unless the rank runs on a CPU.


class Sign(IntEnum):
    """What a rank's metrics can show in a hang. The rank whose signs add up highest is named."""

    SILENT = 1
    BEHIND = 2  # it has started its stage's fewest collectives, or has yet to find its layout
    WORKING = 4  # its busy time goes on rising
    SILENT_ON_CPU = 8


class Suspicion(IntEnum):
    """How surely a rank holds the others up, by the stall that it has recorded."""

    MAY_WAIT = 0
    # Either of these two may also be a wait that no hook sees.
    DEVICE_BEHIND = 1
    WORK_UNFINISHED = 2
    IN_OWN_CODE = 3
    SILENT = 4


# A rank works if it is busy for over this share of the time.
WORKING_SHARE = 0.5
# Where a rank is silent and over this share of the ranks seem to work, they are taken to be in a
# wait that no hook sees.
UNSEEN_WAIT_SHARE = 0.5
# Code below a frame in one of these puts work in the GPU's queue.
_LAUNCHING_FOLDERS = (
    *(f"torch/{name}" for name in ("nn/", "autograd/", "optim/", "amp/", "cuda/", "_ops.py")),
    *(f"torch/{name}/" for name in ("_dynamo", "_inductor", "_library", "_functorch")),
    *(f"torch/distributed/{name}/" for name in ("fsdp", "pipelining", "tensor")),
    *("triton/", "transformer_engine/", "apex/", "flash_attn/", "deep_ep/", "deepspeed/ops/"),
)


def is_on_cpu(snapshot: Snapshot) -> bool:
    """A rank that fell silent in its first forward has published no device, and may have a GPU."""
    return snapshot.info.get("device") == "cpu"


def may_be_launching(snapshot: Snapshot, stall: Stall) -> bool:
    """Whether the rank is silent, and a launch that holds the GIL would explain that."""
    if is_on_cpu(snapshot) or stall.silent in (None, "stopped"):
        return False
    return not stall.stack or any(f.file.startswith(_LAUNCHING_FOLDERS) for f in stall.stack)


def suspicion(snapshot: Snapshot, stall: Stall) -> Suspicion:
    if stall.waits_for_ranks or stall.device_is_silent or may_be_launching(snapshot, stall):
        return Suspicion.MAY_WAIT
    if stall.silent:
        return Suspicion.SILENT
    if stall.behind == "device":
        return Suspicion.DEVICE_BEHIND
    return Suspicion.WORK_UNFINISHED if stall.collectives else Suspicion.IN_OWN_CODE


# Which failure came first.

# Ends that are this close together may have come in either order.
SAME_MOMENT_SECONDS = 1.0


class Prelude(NamedTuple):
    """What had gone wrong in a run by the time that one of its ranks failed."""

    run_had_stalled: bool  # before any rank failed
    rank_had_stalled: bool
    another_had_left: bool  # it had been stopped, or had fallen silent
    another_had_failed: bool  # for a reason of its own, and not alike at the same moment


def is_effect(crash: Crash, prelude: Prelude) -> bool:
    """Whether a failure only follows from what went wrong elsewhere.

    A rank that loses a peer raises under gloo. Under NCCL it waits, until the watchdog aborts it
    or a launcher kills it.
    """
    if crash.from_peer or crash.gave_up or (crash.lost and prelude.run_had_stalled):
        return True
    if not crash.lost or crash.killed_for_memory:
        return False
    if prelude.another_had_failed:
        return crash.aborted or prelude.rank_had_stalled
    return crash.aborted and prelude.another_had_left


# Which rank is slow.

# A rank is slow when it is busy for this much more of each step than the others in its stage.
# Over few steps chance alone can do that, so the bar starts at NOISE_SHARE / sqrt(steps).
SLOW_SHARE = 0.1
NOISE_SHARE = 0.5
STEPS_TO_JUDGE = 5
# A rank is starved when it waits for data for over this share of each step.
DATA_BOUND_SHARE = 0.3


class Load(NamedTuple):
    """One rank's mean step."""

    stage: str | None  # of the pipeline
    steps: int  # that the mean is taken over
    step_seconds: float
    busy_seconds: float
    # How late the step in progress is. That is in the busy time already, and may be a hang.
    late_seconds: float = 0.0


def straggler(loads: Mapping[int, Load]) -> tuple[int, float] | None:
    """The slowest rank that is over the bar, and for how much longer it is busy in each step."""
    stages = defaultdict(list)
    for rank in sorted(loads, key=lambda rank: loads[rank].busy_seconds):
        stages[loads[rank].stage].append(rank)
    excesses = {}
    for *others, slowest in stages.values():
        if not others:
            continue
        load = loads[slowest]
        excess = load.busy_seconds - median(loads[other].busy_seconds for other in others)
        # Against the step as it would be without the delay, which every rank's step now includes.
        healthy_step = max(load.step_seconds - excess, 0)
        bar = max(SLOW_SHARE, NOISE_SHARE / load.steps**0.5) * healthy_step
        if excess > bar + load.late_seconds / load.steps:
            excesses[slowest] = excess
    return max(excesses.items(), key=lambda item: item[1], default=None)


# When a job has changed its work on purpose.


def is_same_load(one: Mapping[str, float], other: Mapping[str, float], share: float = 0.05) -> bool:
    """By the figures that both have, such as the tokens of a step and the length of its rows."""
    shared = one.keys() & other.keys()
    return all(math.isclose(one[name], other[name], rel_tol=share) for name in shared)
