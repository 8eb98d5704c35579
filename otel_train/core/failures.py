"""What is kept of the exception that ends a rank. It holds no frame, and so no tensor."""

from __future__ import annotations

import re
import time
from typing import NamedTuple

from otel_train.core import stacks
from otel_train.core.evidence import Crash, Oom, Raised
from otel_train.core.incidents import Incident
from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.known_secrets import excerpt
from otel_train.core.outcomes import causes, is_host_oom, is_oom, state_after
from otel_train.core.stacks import Frame
from otel_train.core.summaries import fate_of

# EX_TEMPFAIL, of sysexits.h: it is worth trying again.
ABORT_STATUS = 75
# With this real-time signal of Linux's, the endpoint has a rank that holds the GIL exit.
ABORT_SIGNAL = 61
_MAX_MESSAGE = 4000
_MAX_TRACEBACK = 65536
# What gloo, NCCL and torch's store say on a healthy rank, when another has gone or never came.
_PEER_MESSAGE = re.compile(
    r"gloo.*(by peer|Broken pipe|Timed out waiting|closure|Socket (unexpectedly )?closed)"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|collective operation timeout|ran for \d+ milliseconds before timing out"
    r"|NCCL operation timed out|Connection closed by remote peer|Gloo connectFullMesh failed"
    r"|socket[A-Z]\w+: .*(Connection (refused|reset)|connection abort)"
    r"|retrieving ncclUniqueIds? from|(failed to pass|timed out in) monitoredBarrier"
    r"|Connection was likely closed|wait timeout after \d+ ?ms, keys|waiting for clients\. \d+/\d+"
)
# A DataLoader raises its worker's exception anew, with the worker's traceback as its message.
_FROM_WORKER = re.compile(r"Caught \w+ in DataLoader worker process")


class Failure(NamedTuple):
    """An exception as plain values. The background thread makes an incident of it."""

    at: float  # in Unix time
    is_oom: bool
    type: str
    message: str
    stack: list[Frame]
    # It lost touch with another rank, so the cause is likely to lie there.
    from_peer: bool = False
    exit_status: int | None = None
    on_host: bool = False  # for an OOM: it was not the device's memory that ran out
    stall: Incident | None = None  # in place of an exception: the one that outlasted `abort_after`

    @property
    def labels(self) -> dict[str, str]:
        return self.incident(None).labels

    def incident(self, global_step: int | None, memory: Oom | None = None) -> Incident:
        """`memory` holds the figures that were taken at an OOM."""
        if (stall := self.stall) is not None:
            waited = stall.role == "effect"
            crash = Crash(fatal=True, from_peer=waited, exit_status=self.exit_status, gave_up=True)
            summary = fate_of(crash, None).summary
            return Incident("crash", global_step, summary, self.at, crash, stall.place, "fatal")
        crash = (memory or Oom()) if self.is_oom else Crash()
        crash = crash.revised(
            fatal=True,
            exception=Raised(type=self.type, message=self.message),
            stack=self.stack,
            from_peer=self.from_peer,
        )
        if self.exit_status is not None and not self.is_oom:
            crash = crash.revised(exit_status=self.exit_status)
        kind, place = "oom" if self.is_oom else "crash", stacks.place_in(self.stack)
        summary = fate_of(crash, place).summary
        return Incident(kind, global_step, summary, self.at, crash, place, cause="fatal")


def giving_up_on(stall: Incident) -> Failure:
    return Failure(time.time(), False, "", "", [], exit_status=ABORT_STATUS, stall=stall)


def failure_of(error: BaseException | None) -> Failure | None:
    """None unless a rank that ends on this exception has failed."""
    if error is None or state_after(error) != "failed":
        return None
    # A handler that exits, or that trips over a lost peer as it cleans up, is not the cause.
    errors = [cause for cause in causes(error) if not isinstance(cause, SystemExit)]
    named = next((e for e in errors if not _is_from_peer(e)), errors[0] if errors else error)
    message, stack = _text(named), stacks.stack_of_traceback(named.__traceback__)
    if _FROM_WORKER.match(message):
        stack += stacks.stack_in_text(message)[-stacks.MAX_FRAMES :]
        # The lines before the last may be what shows that it holds a secret.
        last = excerpt(message[-_MAX_TRACEBACK:], _MAX_TRACEBACK).strip().splitlines()[-1]
        message = f"{last} (in a DataLoader worker)"
    status = None
    if isinstance(named, SystemExit):
        status = named.code if isinstance(named.code, int) else 1
    on_host = is_host_oom(error) and not is_oom(error)
    return Failure(
        at=time.time(),
        is_oom=is_oom(error) or on_host,
        on_host=on_host,
        type=type(named).__name__,
        message=excerpt(message, _MAX_MESSAGE),
        stack=stack,
        from_peer=bool(errors) and _is_from_peer(errors[-1]),
        exit_status=status,
    )


def _is_from_peer(error: BaseException) -> bool:
    if type(error).__name__ == "DistNetworkError":
        return True
    return isinstance(error, RuntimeError) and bool(
        _PEER_MESSAGE.search(_text(error)[:_MAX_MESSAGE])
    )


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # the script's own __str__
        pass_on_interruption()
        return ""
