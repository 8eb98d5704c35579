"""Marks where this rank waits for others.

On the CPU a collective blocks the host. On a GPU it holds up a stream: either the one that training
computes on, or another one, which that stream or the host later waits for.
"""

from __future__ import annotations

import re
import sys
from collections import Counter
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from otel_train.core import events
from otel_train.core.events import DeviceMark, Time
from otel_train.core.patches import Args, Kwargs, Patch, Wrap, argument
from otel_train.core.weak import WeakIdentityMap
from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.compat import private
from otel_train.probe.probe import Probe
from otel_train.probe.reporter import Reporter

COLLECTIVE = re.compile(
    r"_?(all_?reduce|all_?gather|reduce|broadcast|all_?to_?all|gather|scatter|barrier)\w*"
)

_BINDINGS = "torch._C._distributed_c10d"
_SYMMETRIC = "torch.distributed._symmetric_memory"
# Those of symmetric memory run on the current stream, and through no process group.
_WAITING_OPERATORS = (
    "_c10d_functional.wait_tensor",
    "_c10d_functional.wait_tensors",
    "symm_mem.one_shot_all_reduce",
    "symm_mem.two_shot_all_reduce_",
    "symm_mem.multimem_all_reduce_",
    "symm_mem.multimem_one_shot_all_reduce",
    "symm_mem.multimem_all_gather_out",
    "symm_mem.all_to_all_vdev",
    "symm_mem.all_to_all_vdev_2d",
)
# What async tensor parallelism calls, and kernels that wait between their own products.
_FUSED_COLLECTIVES = (
    "get_symm_mem_workspace",
    "_SymmetricMemory.barrier",
    "_SymmetricMemory.wait_signal",
)

Begun = tuple[Time | None] | None


class CollectiveHooks:
    """One run's callbacks around waits. Those of the training thread and autograd's count."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._recorder = probe.recorder
        self._report = Reporter(probe)
        # For each stream but the one that training computes on: how many collectives have been
        # queued on it, and how many of them training has waited for.
        self._queued: Counter[int] = Counter()
        self._awaited: Counter[int] = Counter()
        # The stream that an event was recorded on, and that stream's count at the time.
        self._events: WeakIdentityMap[Any, tuple[int, int]] = WeakIdentityMap()
        self._ddp_groups: list[meshes.Group] = []
        self._follows_backward = self._launch_holds_stream = False
        on_last = probe.patcher.guard(self._begin_wait, patch=PATCH)
        self._on_first_node = probe.patcher.guard(lambda _: private.after_last_gradient(on_last))
        probe.surroundings.discovery.evidence_providers.add(self._add_evidence)

    def _begin_wait(self) -> Begun:
        # Not on a thread that saves or loads in the background, nor while a graph is traced.
        is_backward = self._probe.clock.is_in_backward and private.in_backward()
        if not (is_backward or self._recorder.threads.state.trains) or private.in_fake_trace():
            return None
        self._recorder.append((events.WAIT_BEGIN, at := self._recorder.now_within(), None))
        return (at,)

    def end_wait(self, begun: Begun, _: Any) -> None:
        if begun is not None:
            self._recorder.append((events.WAIT_END, at := self._recorder.now_within(), None))
            if isinstance(begun[0], DeviceMark) and isinstance(at, DeviceMark):
                begun[0].wait_end = at

    def before_wait(self, *_: Any, holds_stream: bool = True) -> Begun:
        clock = self._recorder.device_clock
        if clock is not None and self._recorder.captured is None:
            stream = clock.device.stream_id()
            if stream != clock.stream_id:
                self._queued[stream] += 1
                return None
        return self._begin_wait() if holds_stream or clock is None else None

    def before_launch(self, args: Args, kwargs: Kwargs) -> Begun:
        """An asynchronous one gets no timing event, which could keep it from overlapping."""
        options = kwargs.get("opts", args[-1])
        self._launch_holds_stream = not getattr(options, "asyncOp", True)
        return self.before_wait(holds_stream=self._launch_holds_stream)

    def before_coalescing(self, *_: Any) -> None:
        self._launch_holds_stream = False

    def before_coalesced_launch(self, *_: Any) -> Begun:
        """It launches the collectives that came before it, and is asynchronous if they were."""
        return self.before_wait(holds_stream=self._launch_holds_stream)

    def before_fused_collective(self, *_: Any) -> None:
        self._report.hidden_waits("the kernels of symmetric memory")

    # Streams. One that has run no collective, such as a stream that copies batches, is no concern.

    def _stream_in(self, args: Args, kwargs: Kwargs) -> int | None:
        if (stream := argument(args, kwargs, 1, "stream")) is not None:
            return int(stream.stream_id)
        clock = self._recorder.device_clock
        return clock.device.stream_id() if clock else None

    def before_record(self, args: Args, kwargs: Kwargs) -> None:
        if self._queued:
            stream = self._stream_in(args, kwargs)
            if stream is not None and self._queued[stream] > self._awaited[stream]:
                self._events[args[0]] = stream, self._queued[stream]
            else:
                self._events.discard(args[0])

    def before_event_wait(self, args: Args, kwargs: Kwargs) -> Begun:
        clock = self._recorder.device_clock
        if not self._queued or clock is None or (found := self._events.get(args[0])) is None:
            return None
        stream = self._stream_in(args, kwargs)
        if stream == clock.stream_id:
            return self._await(dict([found]))
        if stream is not None and found[1] > self._awaited[found[0]]:
            self._queued[stream] += 1  # it is now behind a collective too
        return None

    def before_event_sync(self, args: Args, kwargs: Kwargs) -> Begun:
        found = self._events.get(args[0])
        return None if found is None else self._await(dict([found]))

    def before_stream_sync(self, args: Args, kwargs: Kwargs) -> Begun:
        return self._await({args[0].stream_id: self._queued[args[0].stream_id]})

    def before_device_sync(self, args: Args, kwargs: Kwargs) -> Begun:
        return self._await(self._queued.copy())

    def _await(self, counts: dict[int, int]) -> Begun:
        due = {stream: count for stream, count in counts.items() if count > self._awaited[stream]}
        begun = self._begin_wait() if due else None
        for stream, count in due.items() if begun is not None else ():
            self._awaited[stream] = count
        return begun

    # DDP waits in C++: for its buffers before a forward, and after the last gradient.

    def before_ddp_forward(self, *_: Any) -> Begun:
        if not self._follows_backward:
            self._follows_backward = True
            self._probe.patcher.wrap(torch.autograd, PATCH, _BACKWARD, self)
        return self._begin_wait()

    def before_backward(self, args: Args, kwargs: Kwargs) -> None:
        """The wait that this begins ends with the backward."""
        roots = argument(args, kwargs, 0, "tensors")
        root = roots[0] if isinstance(roots, (tuple, list)) and roots else roots
        node = getattr(root, "grad_fn", None)
        if node is None or private.in_backward() or private.compiled_autograd_is_on():
            return
        if self._recorder.threads.state.trains:
            node.register_prehook(self._on_first_node)  # so that it runs ahead of DDP's

    def before_wrapping(self, args: Args, kwargs: Kwargs) -> None:
        """DDP's constructor blocks until every rank is there, so the layout is taken before."""
        module = argument(args, kwargs, 1, "module")
        if not meshes.world() or len(args) > 7 or kwargs.get("device_mesh") is not None:
            return
        if isinstance(module, torch.nn.Module) and self._probe.ownership.holds_model(module):
            self._ddp_groups = [meshes.ranks_of(kwargs.get("process_group"))]

    def _add_evidence(self, evidence: Evidence) -> None:
        if self._ddp_groups:
            evidence.add_reducing("ddp", self._ddp_groups)


_Hooks, _DDP = CollectiveHooks, "torch.nn.parallel.distributed"
_BACKWARD = Wrap("torch.autograd", "backward", _Hooks.before_backward)


def _wait(module: str, path: str, before: Any = _Hooks.before_wait) -> Wrap:
    return Wrap(module, path, before, _Hooks.end_wait)


def _wraps() -> list[Wrap]:
    wraps = [
        _wait(_BINDINGS, f"{kind}.{name}", _Hooks.before_launch)
        for kind in ("ProcessGroup", "Backend")
        for name in filter(COLLECTIVE.fullmatch, vars(getattr(sys.modules[_BINDINGS], kind)))
    ]
    for name in _WAITING_OPERATORS:
        # Python calls the first, and compiled code the second.
        paths = f"ops.{name}._op", f"ops.{name}.default._op"
        is_optional = name != _WAITING_OPERATORS[0]
        wraps += (replace(_wait("torch._ops", path), optional=is_optional) for path in paths)
    wraps += (
        Wrap(_SYMMETRIC, path, _Hooks.before_fused_collective, optional=True)
        for path in _FUSED_COLLECTIVES
    )
    wraps += [
        Wrap("torch.distributed", "ProcessGroup._start_coalescing", _Hooks.before_coalescing),
        _wait("torch.distributed", "ProcessGroup._end_coalescing", _Hooks.before_coalesced_launch),
        _wait("torch.distributed", "ProcessGroup.monitored_barrier"),
        _wait("torch.distributed", "Work.wait"),
        _wait(_DDP, "DistributedDataParallel._pre_forward", _Hooks.before_ddp_forward),
        Wrap(_DDP, "DistributedDataParallel.__init__", _Hooks.before_wrapping),
    ]
    for module in ("torch.cuda", "torch.xpu"):
        wraps += [
            Wrap(module, "Event.record", _Hooks.before_record),
            _wait(module, "Event.wait", _Hooks.before_event_wait),
            _wait(module, "Event.synchronize", _Hooks.before_event_sync),
            _wait(module, "Stream.synchronize", _Hooks.before_stream_sync),
            _wait(module, "synchronize", _Hooks.before_device_sync),
        ]
    return wraps


PATCH = Patch(
    "collectives",
    "busy time",
    tuple(_wraps() if dist.is_available() else ()),
    CollectiveHooks,
    also="under DDP, `torch.autograd.backward`",
    withholds=("busy",),
)
