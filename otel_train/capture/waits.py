"""Marks where this rank waits for others, and counts the collectives that it has started."""

from __future__ import annotations

import re
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel

from otel_train.capture import private
from otel_train.capture.layout import meshes
from otel_train.capture.layout.discovery import Discovery
from otel_train.capture.layout.evidence import Evidence
from otel_train.capture.parts import Parts
from otel_train.capture.patches import Args, Kwargs, argument

_COLLECTIVE = re.compile(r"_?(all_?reduce|all_?gather|reduce|broadcast|all_?to_?all|barrier)\w*")


class Waits:
    def __init__(self, parts: Parts, discovery: Discovery) -> None:
        self._recorder = parts.recorder
        self._patches = parts.patches
        self._ownership = parts.ownership
        self._follows_streams = False
        self._discovery = discovery
        self._after_last_gradient = False
        self._ddp_groups: list[meshes.Group] = []
        self._counts: dict[str, int] = {}
        self._members: dict[str, frozenset[int]] = {}
        if not dist.is_available():
            return
        patches = parts.patches
        wait: dict[str, Any] = {"before": self._begin, "after": self._end}
        # Blocking collectives, FSDP and pipelines end up in the first, and DTensor in the second.
        patches.wrap(dist.Work, "wait", "busy time", **wait)
        patches.wrap_when_imported(
            "torch.distributed._functional_collectives", "wait_tensor", "busy time", **wait
        )
        # DDP waits in C++: for its buffers before a forward, and after the last gradient.
        ddp = DistributedDataParallel
        patches.wrap(ddp, "_pre_forward", "busy time", **wait)
        patches.wrap(ddp, "__init__", before=self._wrapping)
        discovery.witnesses.append(self._testify)
        on_last = patches.guard(self._last_gradient)
        self._queue = patches.guard(lambda _: private.after_last_gradient(on_last))
        parts.losses.on_backward_begin = self._before_backward
        parts.losses.on_backward_return = self._after_backward

    def follow_streams(self) -> None:
        """On a device a collective does not block the host. It holds up the compute stream.

        It is either queued on that stream, or run on another that this one then waits for.
        """
        if self._follows_streams or meshes.world() is None:
            return
        self._follows_streams = True
        for name in filter(_COLLECTIVE.fullmatch, dir(dist.ProcessGroup)):
            self._patches.wrap(dist.ProcessGroup, name, before=self._begin, after=self._end)
        for streams in (torch.cuda.Stream, torch.xpu.Stream):
            self._patches.wrap(streams, "wait_event", before=self._begin_stream, after=self._end)

    def _begin_stream(self, args: Args, kwargs: Kwargs) -> bool:
        timer = self._recorder.backlog.timer
        is_compute = timer is not None and args[0] == timer.training_stream
        # Between steps the stream waits for the next batch, and not for another rank.
        return is_compute and self._recorder.activity not in ("data", "other") and self._begin()

    def _begin(self, *_: Any) -> bool:
        # Not on a thread that saves or loads in the background, nor while a graph is traced.
        ours = (self._recorder.on_training_thread() or private.in_backward()) and not is_compiling()
        if ours:
            self._recorder.begin_wait()
        return ours

    def _end(self, begun: bool, _: Any) -> None:
        if begun:
            self._recorder.end_wait()

    def _wrapping(self, args: Args, kwargs: Kwargs) -> None:
        """DDP's constructor blocks until every rank is there, so the layout is taken before."""
        module = argument(args, kwargs, 1, "module")
        if not meshes.world() or len(args) > 7 or kwargs.get("device_mesh") is not None:
            return
        if isinstance(module, torch.nn.Module) and self._ownership.holds_model(module):
            self._ddp_groups = [meshes.ranks_of(kwargs.get("process_group"))]

    def _testify(self, evidence: Evidence) -> None:
        if self._ddp_groups:
            evidence.add_reducing("ddp", self._ddp_groups)

    def _before_backward(self, roots: Any) -> None:
        if not self._discovery.found_ddp:
            return
        root = roots[0] if isinstance(roots, (tuple, list)) and roots else roots
        node = getattr(root, "grad_fn", None)
        if node is not None and not private.compiled_autograd_is_on():
            node.register_prehook(self._queue)  # first of all, so that it runs ahead of DDP's

    def _last_gradient(self) -> None:
        if not self._after_last_gradient:
            self._after_last_gradient = True
            self._recorder.begin_wait()

    def _after_backward(self) -> None:
        if self._after_last_gradient:
            self._after_last_gradient = False
            self._recorder.end_wait()

    def collectives(self) -> int | None:
        """From any thread. Pipeline groups are left out: their sends differ from stage to stage."""
        for group in private.process_groups():
            try:
                name = group.group_name
                if name not in self._members:
                    self._members[name] = frozenset(meshes.ranks_of(group))
            except (KeyError, RuntimeError, ValueError):
                continue  # it is being made or destroyed
            is_pipeline = self._members[name] in self._discovery.pipeline_groups
            if not is_pipeline and (count := private.sequence_number(group)) is not None:
                self._counts[name] = max(count, self._counts.get(name, 0))
        return sum(self._counts.values()) if self._members else None
