"""Marks where this rank waits for others.

On the CPU a collective blocks the host. On a GPU it holds up a stream: either the one that training
computes on, or another one, which that stream or the host later waits for.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from otel_train.core import events
from otel_train.core.patches import Args, Kwargs, Patch, Wrap, argument
from otel_train.core.weak import WeakIdentityMap
from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.compat import private
from otel_train.probe.like_importlib_bootstrap import launch_wrappers, stream_wrappers
from otel_train.probe.probe import Probe
from otel_train.probe.reporter import Reporter
from otel_train.probe.waits import Begun, Waits

COLLECTIVE = re.compile(
    r"_?(all_?reduce|all_?gather|reduce|broadcast|all_?to_?all|gather|scatter|barrier)\w*"
)
_ALL_TO_ALL = re.compile("all_?to_?all")

_BINDINGS = "torch._C._distributed_c10d"
_SYMMETRIC = "torch.distributed._symmetric_memory"
_FUNCTIONAL = "_c10d_functional", "_c10d_functional_autograd"
_WAIT_TENSOR = "_c10d_functional.wait_tensor"
# These wait inside the operator. Those of symmetric memory go through no process group.
_BLOCKING_OPERATORS = (
    "_dtensor.shard_dim_alltoall",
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


class CollectiveHooks(Waits):
    """One run's callbacks around waits, with those that DDP and symmetric memory need."""

    def __init__(self, probe: Probe) -> None:
        discovery, guard = probe.surroundings.discovery, probe.patcher.guard
        super().__init__(probe.recorder, probe.clock, discovery, probe.patcher, PATCH)
        self._probe = probe
        self._report = Reporter(probe)
        self._ddp_groups: list[meshes.Group] = []
        self._follows_backward = False
        # Each DDP of several ranks that has run, and whether it holds the run's model.
        self._ddps: WeakIdentityMap[Any, bool] = WeakIdentityMap()
        self._reducing: set[int] = set()  # the ids of those whose last forward asks for that
        self._on_last_gradient = guard(self._begin_reduction, patch=PATCH)
        self._on_first_node = guard(lambda _: private.after_last_gradient(self._on_last_gradient))
        discovery.evidence_providers.add(self._add_evidence)

    def before_barrier(self, args: Args, kwargs: Kwargs) -> Begun:
        return self.before_wait(self.discovery.group_axes.of(args[0]).axis)

    def before_blocking_operator(self, args: Args, kwargs: Kwargs) -> Begun:
        """Its group comes after any other string."""
        groups = [a for a in (*args, *kwargs.values()) if isinstance(a, (str, dist.ProcessGroup))]
        return self.before_wait(self.discovery.group_axes.of(groups[-1]).axis if groups else None)

    def before_fused_collective(self, *_: Any) -> None:
        self._report.hidden_waits("the kernels of symmetric memory")

    # DDP waits in C++: as it agrees on its buckets, for its buffers, and after the last gradient.

    def before_ddp_forward(self, args: Args, kwargs: Kwargs) -> Begun:
        ddp = args[0]
        if (is_ours := self._ddps.get(ddp)) is None:
            if ddp.process_group.size() == 1:
                return None
            is_ours = self._ddps[ddp] = self._probe.ownership.holds_model(ddp.module)
            if not self._follows_backward:
                self._follows_backward = True
                self._probe.patcher.wrap(torch.autograd, PATCH, _BACKWARD, self)
        if not torch.is_grad_enabled():
            return None
        if not ddp.require_backward_grad_sync:
            self._reducing.discard(id(ddp))
        else:
            self._reducing.add(id(ddp))
            if is_ours and ddp.module.training and not private.is_no_batch():
                self.recorder.note(events.REDUCTION)
        # It rebuilds its buckets once. Otherwise this is the rank's own work, as on its inputs.
        may_rebuild = ddp.static_graph or not ddp.find_unused_parameters
        is_due = may_rebuild and not getattr(ddp, "_has_rebuilt_buckets", False)
        return self.begin_wait("dp") if is_due else None

    def before_buffer_sync(self, args: Args, kwargs: Kwargs) -> Begun:
        return self.begin_wait("dp") if args[0].process_group.size() > 1 else None

    def before_backward(self, args: Args, kwargs: Kwargs) -> None:
        roots = argument(args, kwargs, 0, "tensors")
        root = roots[0] if isinstance(roots, (tuple, list)) and roots else roots
        node = getattr(root, "grad_fn", None)
        if node is None or private.in_backward() or private.compiled_autograd_is_on():
            return
        if self._reducing and self.recorder.threads.state.trains:
            node.register_prehook(self._on_first_node)  # so that it runs ahead of DDP's

    def _begin_reduction(self) -> None:
        """DDP's own callback is in the engine's queue by now, so the end comes after it."""
        private.after_last_gradient(partial(self.end_launch, self.begin_wait("dp")))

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


def _wait(module: str, path: str, before: Any) -> Wrap:
    return Wrap(module, path, before, _Hooks.end_wait)


def _operator(name: str, wrap: Wrap) -> list[Wrap]:
    """Python calls the first, and compiled code the second."""
    return [replace(wrap, path=f"ops.{name}{overload}._op") for overload in ("", ".default")]


def _launches() -> Iterator[Wrap]:
    for kind in ("ProcessGroup", "Backend"):
        for name in vars(getattr(sys.modules[_BINDINGS], kind)):
            if COLLECTIVE.fullmatch(name):
                is_all_to_all = bool(_ALL_TO_ALL.search(name))
                wrapper = partial(stream_wrappers.launching, is_all_to_all=is_all_to_all)
                yield Wrap(_BINDINGS, f"{kind}.{name}", wrapper=wrapper)
            elif name in ("send", "recv", "recv_anysource"):
                yield Wrap(_BINDINGS, f"{kind}.{name}", wrapper=launch_wrappers.sending)
    for name, position in private.operators_with_a_group(*_FUNCTIONAL):
        is_all_to_all = bool(_ALL_TO_ALL.search(name))
        wrapper = partial(
            launch_wrappers.functional, position=position, is_all_to_all=is_all_to_all
        )
        yield from _operator(name, Wrap("torch._ops", "", optional=True, wrapper=wrapper))


def _wraps() -> list[Wrap]:
    wraps = list(_launches())
    waiting = {
        _WAIT_TENSOR: _Hooks.before_tensor_wait,
        "_c10d_functional.wait_tensors": _Hooks.before_tensors_wait,
        **dict.fromkeys(_BLOCKING_OPERATORS, _Hooks.before_blocking_operator),
    }
    for name, before in waiting.items():
        is_optional = name != _WAIT_TENSOR
        wraps += _operator(name, replace(_wait("torch._ops", "", before), optional=is_optional))
    wraps += (
        Wrap(_SYMMETRIC, path, _Hooks.before_fused_collective, optional=True)
        for path in _FUSED_COLLECTIVES
    )
    coalesced = _Hooks.before_coalesced_launch, _Hooks.after_coalesced_launch
    wraps += [
        Wrap("torch.distributed", "ProcessGroup._start_coalescing", _Hooks.before_coalescing),
        Wrap("torch.distributed", "ProcessGroup._end_coalescing", *coalesced),
        _wait("torch.distributed", "ProcessGroup.monitored_barrier", _Hooks.before_barrier),
        _wait("torch.distributed", "Work.wait", _Hooks.before_work_wait),
        _wait(_DDP, "DistributedDataParallel._pre_forward", _Hooks.before_ddp_forward),
        _wait(_DDP, "DistributedDataParallel._sync_buffers", _Hooks.before_buffer_sync),
        Wrap(_DDP, "DistributedDataParallel.__init__", _Hooks.before_wrapping),
    ]
    for module in ("torch.cuda", "torch.xpu"):
        wraps += [
            Wrap(module, "Event.record", wrapper=stream_wrappers.recording),
            Wrap(module, "Event.wait", wrapper=stream_wrappers.awaiting),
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
