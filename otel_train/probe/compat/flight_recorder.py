"""The collectives that this rank has started and not finished, from torch's flight recorders."""

from __future__ import annotations

import json
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch

from otel_train.core.evidence import Collective
from otel_train.core.interruptions import tolerating
from otel_train.core.threads import Errands

Entry = dict[str, Any]

_ANSWER_SECONDS = 1.5
_MAX_COLLECTIVES = 8
# From torch 2.15, each of these has a recorder of its own. "nccl" stands for the first.
_NEW_BACKENDS = ("nccl2", "nccl-lazy")


class FlightRecorder:
    """For one thread of ours.

    The older NCCL backend's dump holds the GIL while it asks the device about each collective. So
    it is made only once the device has just answered, on a thread that can be lost.
    """

    def __init__(self, reach_device: Callable[[], bool]) -> None:
        """`reach_device` prepares the calling thread, and waits without the GIL for an answer.

        It gives False if the rank has no device.
        """
        self._reach_device = reach_device
        self._errands: Errands[list[Entry]] = Errands("otel-train-collectives")

    def unfinished(self) -> list[Collective] | None:
        """Oldest first. None if there may be some that no recorder could tell of."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return []
        dumps = [_dump("_dump_fr_trace_json", backend=name) for name in _NEW_BACKENDS]
        dumps.append(_dump("_dump_fr_trace_json"))  # gloo's
        dumps.append(older := self._errands.run(self._dump_older_nccl, _ANSWER_SECONDS))
        entries = [entry for dump in dumps for entry in dump or ()]
        with tolerating(KeyError, TypeError):
            if (found := _unfinished(entries)) or older is not None:
                return found
        return None

    def _dump_older_nccl(self) -> list[Entry] | None:
        asked_at = perf_counter()
        with tolerating(RuntimeError):
            if not self._reach_device():
                return []
            # After a long wait nobody needs the dump, and the next launch may block as well.
            if perf_counter() - asked_at < _ANSWER_SECONDS:
                return _dump("_dump_nccl_trace_json")
        return None


def _dump(function: str, **options: str) -> list[Entry] | None:
    """None if this torch has no such recorder."""
    with tolerating(KeyError, RuntimeError, TypeError, ValueError):
        dump = vars(torch._C._distributed_c10d)[function]
        return list(json.loads(dump(True, True, **options)).get("entries", ()))
    return None


def _unfinished(entries: list[Entry]) -> list[Collective]:
    """Some recorders give every entry, although they were asked only for the active ones."""
    entries = [e for e in entries if not e["retired"] and e["state"] != "completed"]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    return [
        Collective(
            operation=entry["profiling_name"].rpartition(":")[2].strip("_"),
            group=entry["process_group"][0],
            sequence=entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
            is_p2p=entry["is_p2p"],
            sizes=entry["input_sizes"][:4],
        )
        for entry in entries[:_MAX_COLLECTIVES]
    ]
