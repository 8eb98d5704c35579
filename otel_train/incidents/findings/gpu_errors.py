"""The errors that the ranks' cards have reported."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from otel_train.core import xids
from otel_train.core.evidence import GpuError
from otel_train.core.summaries import card_did
from otel_train.incidents.finding import Finding, Section, numbers, subject, whose
from otel_train.incidents.run_state import RunState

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


def find(run: RunState) -> Iterator[Finding]:
    alike = defaultdict(list)
    for seen in run.incidents(GpuError):
        alike[seen.incident.cause].append(seen)
    for cause, group in alike.items():
        origin, incident, error = group[0].rank, group[0].incident, group[0].evidence
        ranks = [seen.rank for seen in group]
        # By its code where it has one, so that an older log gets today's advice.
        action = error.action if error.xid is None else xids.look_up(error.xid).action
        section = Section.PAST
        if action == "none":
            section = Section.NOTE
        elif origin.has_failed or origin.is_stalled or error.is_gone:
            section = Section.CURRENT
        details = [incident.summary] if cause == "no answer" else []  # it has NVML's own error
        if uuid := origin.snapshot.info.get("gpu_uuid"):
            details.append(f"{whose(origin)} card is {uuid}.")
        yield Finding(
            "gpu_error",
            section,
            f"{subject(ranks, run)} had a GPU error: the card {card_did(error, cause)}.",
            ranks=numbers(ranks),
            details=tuple(details),
            advice=_ADVICE[action].format(host=origin.host),
            incident=incident,
            origin=origin,
            at=incident.began_at - _LATE_SECONDS,
        )


FIND = find
