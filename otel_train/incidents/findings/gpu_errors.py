"""The errors that the ranks' cards have reported."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from otel_train.core import xids
from otel_train.core.incidents import Incident
from otel_train.incidents import words
from otel_train.incidents.evidence import RunEvidence
from otel_train.incidents.finding import Finding, Section, numbers, subject

# NVML may tell of an error this long after the crash that it caused.
_LATE_SECONDS = 3.0
_ADVICE = {
    "none": "NVIDIA advises no action for this code.",
    "debug": "The cause is usually a kernel. CUDA_LAUNCH_BLOCKING=1 shows which.",
    "restart": "If the job has failed, restart it. Look at the card only if this happens again.",
    "inspect": "Read the driver's lines in `dmesg` on {host}, and `nvidia-smi -q`. They show "
    "whether the card needs a reset.",
    "drain": "Drain {host}, and look at its `dmesg` and `nvidia-smi -q`.",
}


def _action(incident: Incident) -> str:
    """By its code where it has one, so that an older log gets today's advice."""
    if isinstance(xid := incident.evidence.get("xid"), int):
        return xids.look_up(xid).action
    return str(incident.evidence.get("action", "drain"))


def find(run: RunEvidence) -> Iterator[Finding]:
    alike = defaultdict(list)
    for rank, incident in run.incidents("gpu_error"):
        alike[incident.cause].append((rank, incident))
    for seen in alike.values():
        (origin, incident), ranks = seen[0], [rank for rank, _ in seen]
        is_down = origin.state in ("failed", "lost") or any(
            i.is_open_stall for i in origin.incidents
        )
        action, section = _action(incident), Section.PAST
        if action == "none":
            section = Section.NOTE
        elif is_down or incident.evidence.get("is_gone"):
            section = Section.CURRENT
        uuid = origin.snapshot.info.get("gpu_uuid")
        yield Finding(
            "gpu_error",
            section,
            f"{subject(ranks, run)} had a GPU error: {words.as_clause(incident.summary)}.",
            ranks=numbers(ranks),
            details=(f"Rank {origin.number}'s card is {uuid}.",) if uuid else (),
            advice=_ADVICE[action].format(host=origin.host),
            incident=incident,
            origin=origin,
            at=incident.began_at - _LATE_SECONDS,
        )


FIND = find
