"""Wrappers for launches that hold nothing up. They keep the axis for the wait that comes later.

Like those in `stream_wrappers.py`, each does its usual work in its own frame.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.users import Users
from otel_train.probe.analysis.layout.group_axes import UNKNOWN
from otel_train.probe.compat.private import storage_address
from otel_train.probe.waits import Waits

# Far more than can be in flight at once.
_MAX_RESULTS = 4096


def sending(original: Any, runs: Users[Waits]) -> Any:
    """For a send or a receive, whose arguments are the tensors, the peer if any, and a tag."""

    @functools.wraps(original)
    def send(self: Any, *args: Any, **kwargs: Any) -> Any:
        work = original(self, *args, **kwargs)
        for run in () if is_dynamo_compiling() else runs.all:
            try:
                peer = args[1] if len(args) == 3 else None
                known = run.discovery.group_axes.known.get(
                    id(self) if peer is None else (id(self), peer)
                )
                axis = run.launch_axis = (known or run.learn_group(self, peer) or UNKNOWN).axis
                if type(work).__weakrefoffset__:  # not so for None
                    forget = functools.partial(run.works.pop, id(work))
                    run.works[id(work)] = axis, weakref.ref(work, forget)
            except Exception as error:
                pass_on_interruption()
                run.failed(error)
        return work

    return send


def functional(original: Any, runs: Users[Waits], *, position: int, is_all_to_all: bool) -> Any:
    """For an operator of the functional collectives, with its group at that position."""

    @functools.wraps(original)
    def launch(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        for run in () if is_dynamo_compiling() else runs.all:
            try:
                for tensor in result if type(result) is list else (result,):
                    if type(tensor) is not Tensor:
                        continue  # it is being traced, or wraps the result of an inner call
                    group = args[position] if len(args) > position else kwargs["group_name"]
                    key = group if isinstance(group, str) else id(group)
                    known = run.discovery.group_axes.known.get(key)
                    known = known or run.learn_group(group) or UNKNOWN
                    results, storage = run.results, storage_address(tensor)
                    if len(results) >= _MAX_RESULTS:
                        results = run.results = dict(list(results.items())[_MAX_RESULTS // 2 :])
                    results.pop(storage, None)  # so that the newest come last
                    results[storage] = known.all_to_all_axis if is_all_to_all else known.axis
            except NotImplementedError:
                pass  # under torch.func the result has no storage
            except Exception as error:
                pass_on_interruption()
                run.failed(error)
        return result

    return launch
