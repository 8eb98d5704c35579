"""Adds to a failure what its exceptions show of the cause, and what to do about it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from otel_train.core import formats
from otel_train.core.evidence import Crash
from otel_train.core.memory import size
from otel_train.incidents.finding import Finding
from otel_train.incidents.run_state import RunState

Reading = tuple[str, str]  # what has happened, and the advice

_PARAMETERS_NAMED = 4
_NATIVE_FAULT = (
    "as on a fault in native code",
    "Run with num_workers=0 and PYTHONFAULTHANDLER=1 to see the line. Look at the libraries that "
    "decode the data, and at files or connections that were opened before the worker was forked.",
)
_WORKER_SIGNALS = {
    "SIGKILL": (
        "as when the host runs out of memory",
        "Look for the kill in the node's `dmesg`. Use fewer workers or a lower prefetch_factor, "
        "and keep a large data set in arrays, since each worker comes to copy a list of objects.",
    ),
    **dict.fromkeys(("SIGSEGV", "SIGABRT", "SIGILL", "SIGFPE"), _NATIVE_FAULT),
}
_ONLY_HEARD = "The script's own line is only where it heard of that."


def _worker(crash: Crash) -> str:
    died = f"was killed by {crash.worker_signal}" if crash.worker_signal else "exited"
    return f"A DataLoader worker (pid {crash.worker_pid}) {died}"


def _dead_worker(crash: Crash) -> Reading:
    unknown = "", "The worker's own words, if it had any, are in the job's stderr."
    guess, advice = _WORKER_SIGNALS.get(crash.worker_signal or "", unknown)
    return f"{_worker(crash)}{guess and f', {guess}'}. {_ONLY_HEARD}", advice


def _shared_memory(crash: Crash) -> Reading:
    sentence = "The shared memory that carries a DataLoader's batches ran out."
    advice = (
        "Enlarge /dev/shm, with Docker's --shm-size or in Kubernetes an emptyDir whose medium is "
        "Memory. Or use fewer workers or a lower prefetch_factor."
    )
    if crash.worker_pid:
        sentence = f"{_worker(crash)}, as when shared memory is full. {_ONLY_HEARD}"
        advice += " If it has room, look for a memory-mapped file that was cut short."
    if crash.shared_memory_bytes:
        free, total = size(crash.free_shared_memory_bytes or 0), size(crash.shared_memory_bytes)
        sentence += f" Just afterwards, {free} of the {total} in /dev/shm was free."
    return sentence, advice


def _late_error(crash: Crash) -> Reading:
    if crash.launches_block:
        return "Launches were blocking, so that line launched the kernel.", ""
    return (
        "A GPU reports an error late, so that line may be innocent.",
        "Run with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to find the true line.",
    )


def _device_assert(crash: Crash) -> Reading:
    doubt, advice = _late_error(crash)
    sentence = (
        "A kernel tripped a device-side assert, which most often means an index that is out of "
        "range: a token or position past the end of an embedding, or a label past the classes."
    )
    return f"{sentence} {doubt}", f"The job's stderr has the assertion itself. {advice}".strip()


def _unused_parameters(crash: Crash) -> Reading:
    names = [f"`{name}`" for name in crash.unused_parameters[:_PARAMETERS_NAMED]]
    more = ", among others," if len(crash.unused_parameters) > len(names) else ""
    which = f"{formats.listed(names)}{more}" if names else "Some parameters"
    return (
        f"{which} took no part in the last backward, and DDP waits for every gradient.",
        "Freeze or remove parameters that the loss never uses. If only some batches use them, "
        "pass find_unused_parameters=True.",
    )


def _ended_loader(crash: Crash) -> Reading:
    if crash.loader_batches:
        return (
            f"It asked a DataLoader for more after its last batch, which was number "
            f"{crash.loader_batches:,}.",
            "Catch StopIteration, and call iter() on the loader again.",
        )
    return (
        "The DataLoader that it asked has no batch at all.",
        "Its data set is empty, or it has drop_last=True and fewer samples than one batch.",
    )


def _odd_batch(crash: Crash) -> Reading:
    if not (crash.usual_rows and crash.batch_shape):
        return "", ""
    rows = crash.batch_shape[0]
    sentence = (
        f"That step's batch had {formats.count(rows, 'row')}, where every batch before had "
        f"{crash.usual_rows:,}."
    )
    advice = "If it is the short last batch of an epoch, drop_last=True leaves it out."
    return sentence, advice if rows < crash.usual_rows else ""


_ROOM = "Delete old checkpoints, or save to a disk with more room."
_READINGS: dict[str | None, Callable[[Crash], Reading]] = {
    None: _odd_batch,
    "ended_loader": _ended_loader,
    "dead_worker": _dead_worker,
    "shared_memory": _shared_memory,
    "device_assert": _device_assert,
    "device_error": _late_error,
    "unused_parameters": _unused_parameters,
    "open_files": lambda _: (
        "A process had reached its limit of open files.",
        "Look for files that are never closed, and for tensors from DataLoader workers that are "
        "kept: each holds a file open, unless you keep a clone. `ulimit -n` raises the limit.",
    ),
    "full_disk": lambda _: ("A disk or a quota was full.", _ROOM),
    "failed_save": lambda _: ("torch could not write a file, as when its disk is full.", _ROOM),
}


def _origin(crash: Crash) -> str | None:
    """Where the first exception of the chain was raised, if that is not plain already."""
    if crash.causes:
        first = crash.causes[-1]
        how = "came while handling" if first.was_being_handled else "was raised from"
        where = f" in {first.place}" if first.place else ""
        return f"That {how} {first.type}{where}."
    if crash.exception and crash.exception.raised_in:
        return f"That was raised in a {crash.exception.raised_in}."
    return None


def elaborate(finding: Finding, run: RunState) -> Finding:
    crash = finding.incident and finding.incident.evidence
    if not isinstance(crash, Crash) or crash.from_peer:
        return finding
    read = _READINGS.get(crash.sign)
    reading, advice = read(crash) if read else ("", "")
    origin = None if crash.worker_pid else _origin(crash)
    sentence = " ".join(filter(None, (finding.sentence, origin, reading)))
    return replace(finding, sentence=sentence, advice=finding.advice or advice or None)


ELABORATE = elaborate
