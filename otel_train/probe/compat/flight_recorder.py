"""The collectives that this rank has started and not finished, from torch's flight recorder."""

from __future__ import annotations

import json
import threading
from typing import Any

import torch

from otel_train.core.interruptions import tolerating

_ANSWER_SECONDS = 1.5
_MAX_COLLECTIVES = 8
# NCCL's recorder can leave out what is finished. gloo's gives everything, whatever it is asked.
DUMPS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")


class FlightRecorder:
    """NCCL's dump asks the device, and may never return. So a thread that can be lost makes it."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def unfinished(self) -> list[dict[str, Any]] | None:
        """Oldest first. None if the recorder does not answer, or this torch has none."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return []
        if self._thread is not None and self._thread.is_alive():
            return None
        answers: list[list[dict[str, Any]]] = []

        def ask() -> None:
            with tolerating(KeyError, RuntimeError, TypeError, ValueError):
                answers.append(_read())

        self._thread = threading.Thread(target=ask, name="otel-train-collectives", daemon=True)
        self._thread.start()
        self._thread.join(_ANSWER_SECONDS)
        return answers[0] if answers else None


def _read() -> list[dict[str, Any]]:
    bindings = vars(torch._C._distributed_c10d)
    dumps = [json.loads(bindings[name](True, True)) for name in DUMPS if name in bindings]
    if not dumps:
        raise KeyError(DUMPS)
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
