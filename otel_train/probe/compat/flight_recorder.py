"""The collectives that this rank has started and not finished, from torch's flight recorder."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable
from typing import Any

import torch

from otel_train.core.threads import Errands

_ANSWER_SECONDS = 1.5
_MAX_COLLECTIVES = 8
# NCCL's recorder can leave out what is finished. gloo's gives everything, whatever it is asked.
_HOST_DUMP, _NCCL_DUMP = "_dump_fr_trace_json", "_dump_nccl_trace_json"


class FlightRecorder:
    """NCCL's dump asks the device, and may never return. So a thread that can be lost makes it."""

    def __init__(self, select_device: Callable[[], bool]) -> None:
        """`select_device` prepares the calling thread, and says whether the rank has a device."""
        self._select_device = select_device
        self._errands: Errands[list[dict[str, Any]]] = Errands("otel-train-collectives")

    def unfinished(self) -> list[dict[str, Any]] | None:
        """Oldest first. None if the recorder does not answer, or this torch has none."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return []
        return self._errands.run(self._ask, _ANSWER_SECONDS)

    def _ask(self) -> list[dict[str, Any]] | None:
        with contextlib.suppress(KeyError, RuntimeError, TypeError, ValueError):
            return _read((_HOST_DUMP, _NCCL_DUMP) if self._select_device() else (_HOST_DUMP,))
        return None


def _read(names: tuple[str, ...]) -> list[dict[str, Any]]:
    bindings = vars(torch._C._distributed_c10d)
    dumps = [json.loads(bindings[name](True, True)) for name in names if name in bindings]
    if not dumps:
        raise KeyError(names)
    entries = [entry for dump in dumps for entry in dump.get("entries", ())]
    entries = [e for e in entries if not e["retired"] and e["state"] != "completed"]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    return [
        {
            "operation": entry["profiling_name"].rpartition(":")[2].strip("_"),
            "group": entry["process_group"][0],
            "sequence": entry["p2p_seq_id" if entry["is_p2p"] else "collective_seq_id"],
            "is_p2p": entry["is_p2p"],
            "sizes": entry["input_sizes"][:4],
        }
        for entry in entries[:_MAX_COLLECTIVES]
    ]
