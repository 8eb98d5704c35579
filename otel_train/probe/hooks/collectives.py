"""Marks where this rank waits for others.

On the CPU a collective blocks the host. On a GPU it holds up a stream: either the one that training
computes on, or another one, which that stream or the host later waits for.
"""

from __future__ import annotations

import re
import sys
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from otel_train.core.patches import Args, Kwargs, Patch, Wrap, argument
from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.layout.evidence import Evidence
from otel_train.probe.compat import private
from otel_train.probe.like_importlib_bootstrap import stream_wrappers
from otel_train.probe.probe import Probe
from otel_train.probe.reporter import Reporter
from otel_train.probe.waits import Begun, Waits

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


class CollectiveHooks(Waits):
    """One run's callbacks around waits, with those that DDP and symmetric memory need."""

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe.recorder, probe.clock, probe.patcher, PATCH)
        self._probe = probe
        self._report = Reporter(probe)
        self._ddp_groups: list[meshes.Group] = []
        self._follows_backward = False
        on_last = probe.patcher.guard(self.begin_wait, patch=PATCH)
        self._on_first_node = probe.patcher.guard(lambda _: private.after_last_gradient(on_last))
        probe.surroundings.discovery.evidence_providers.add(self._add_evidence)

    def before_fused_collective(self, *_: Any) -> None:
        self._report.hidden_waits("the kernels of symmetric memory")

    # DDP waits in C++: for its buffers before a forward, and after the last gradient.

    def before_ddp_forward(self, *_: Any) -> Begun:
        if not self._follows_backward:
            self._follows_backward = True
            self._probe.patcher.wrap(torch.autograd, PATCH, _BACKWARD, self)
        return self.begin_wait()

    def before_backward(self, args: Args, kwargs: Kwargs) -> None:
        """The wait that this begins ends with the backward."""
        roots = argument(args, kwargs, 0, "tensors")
        root = roots[0] if isinstance(roots, (tuple, list)) and roots else roots
        node = getattr(root, "grad_fn", None)
        if node is None or private.in_backward() or private.compiled_autograd_is_on():
            return
        if self.recorder.threads.state.trains:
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
        Wrap(_BINDINGS, f"{kind}.{name}", wrapper=stream_wrappers.launching)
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
