"""One hang of a run: the stalls that its ranks recorded at the same time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from otel_train.core import stacks
from otel_train.core.incidents import Incident
from otel_train.core.stacks import Frame
from otel_train.incidents.evidence import Rank, RunEvidence

# Code below a frame in one of these puts work in the GPU's queue.
_LAUNCHING_FOLDERS = (
    *(f"torch/{name}" for name in ("nn/", "autograd/", "optim/", "amp/", "cuda/", "_ops.py")),
    *(f"torch/{name}/" for name in ("_dynamo", "_inductor", "_library", "_functorch")),
    *(f"torch/distributed/{name}/" for name in ("fsdp", "pipelining", "tensor")),
    *("triton/", "transformer_engine/", "apex/", "flash_attn/", "deep_ep/", "deepspeed/ops/"),
)


class Stalled(NamedTuple):
    """One rank's part in a hang.

    The host of a rank that waits on its GPU runs ahead until the launch queue is full, and blocks
    in the next launch. That can hide the wait: the launch may hold the GIL, and may keep the driver
    from saying where the device is.
    """

    rank: Rank
    stall: Incident

    @property
    def waits(self) -> bool:
        return bool(self.stall.evidence.get("waits_for_ranks"))

    @property
    def may_be_launching(self) -> bool:
        """Whether it is silent, and a launch that holds the GIL would explain that."""
        evidence = self.stall.evidence
        # A rank that fell silent in its first forward has published no device.
        if self.rank.snapshot.info.get("device") == "cpu":
            return False
        if evidence.get("silent") in (None, "stopped"):
            return False
        stack = stacks.from_json(evidence.get("stack"))
        return not stack or any(frame.file.startswith(_LAUNCHING_FOLDERS) for frame in stack)

    @property
    def device_is_silent(self) -> bool:
        return bool(self.stall.evidence.get("device_is_silent"))

    @property
    def place(self) -> str:
        return str(self.stall.place or "native code")

    @property
    def collective(self) -> dict[str, Any] | None:
        """The oldest that it has not finished."""
        return next(iter(self.stall.evidence.get("collectives") or ()), None)

    @property
    def collective_name(self) -> str | None:
        collective = self.collective
        return (collective and f"{collective['operation']} {collective['sequence']:,}") or None

    @property
    def awaited_name(self) -> str | None:
        """The collective that it waits in. A silent device may have finished the oldest unseen."""
        return None if self.device_is_silent else self.collective_name

    @property
    def suspicion(self) -> int:
        """How surely it holds the others up. A wait that no hook sees must not outrank a cause."""
        evidence = self.stall.evidence
        if self.waits or self.may_be_launching or self.device_is_silent:
            return 0
        if evidence.get("silent"):
            return 4
        if evidence.get("behind") == "device":
            return 1
        return 2 if self.collective else 3

    @property
    def stack(self) -> list[Frame]:
        """The training thread's, and on top of it that of the worker or hook that it waits for."""
        evidence, place = self.stall.evidence, self.stall.place
        own = stacks.from_json(evidence.get("stack"))
        workers = [worker["stack"] for worker in evidence.get("workers", ())]
        others = map(stacks.from_json, [*workers, *evidence.get("autograd_stacks", ())])
        return own if place in own else own + next((s for s in others if place in s), [])


def hangs_of(run: RunEvidence) -> list[list[Stalled]]:
    """Oldest first. Each holds a rank once, with its latest stall in that time."""
    hangs: list[dict[int, Stalled]] = []
    until = -math.inf
    for rank, stall in run.incidents("stall"):
        if stall.began_at >= until - 1:  # ranks come out of a hang a moment apart
            hangs.append({})
        hangs[-1][rank.number] = Stalled(rank, stall)
        until = max(until, stall.ended_at or math.inf)
    return [[hang[number] for number in sorted(hang)] for hang in hangs]


def suspects_in(hang: list[Stalled]) -> list[Stalled]:
    """The ranks that are surest to hold the others up. There are none if all may be waiting."""
    most = max(one.suspicion for one in hang)
    suspects = [one for one in hang if one.suspicion == most > 0]
    # When most ranks have unfinished work on their GPUs, they are in a wait that no hook sees.
    is_unseen_wait = most < 3 and 2 * len(suspects) > len(hang)
    return [] if is_unseen_wait and any(one.may_be_launching for one in hang) else suspects


def grouped(stalled: Iterable[Stalled], key: Callable[[Stalled], Hashable]) -> list[list[Stalled]]:
    """The smallest group first."""
    groups = defaultdict(list)
    for one in stalled:
        groups[key(one)].append(one)
    return sorted(groups.values(), key=len)


def mismatch(waiting: list[Stalled]) -> list[list[Stalled]] | None:
    """The ranks by what they called, if they disagree about one collective of one group."""

    def slot(one: Stalled) -> Hashable:
        collective = one.collective or {}
        return collective["group"], collective["sequence"]

    def call(one: Stalled) -> Hashable:
        collective = one.collective or {}
        # Other collectives may be given tensors of different sizes.
        is_even = collective["operation"] in ("all_reduce", "broadcast")
        return collective["operation"], str(collective["sizes"]) if is_even else None

    in_collectives = [one for one in waiting if one.collective and not one.collective["is_p2p"]]
    calls = (grouped(same_slot, call) for same_slot in grouped(in_collectives, slot))
    return next((groups for groups in calls if len(groups) > 1), None)
