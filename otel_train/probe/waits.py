"""Marks a rank's waits for others, and knows which streams have a collective outstanding."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from otel_train.core import events
from otel_train.core.events import DeviceMark, Time
from otel_train.core.patches import RAISED, Args, Kwargs, Patch, argument
from otel_train.probe.analysis.layout import meshes
from otel_train.probe.analysis.layout.discovery import Discovery
from otel_train.probe.analysis.layout.group_axes import ALONE, Known
from otel_train.probe.compat import private
from otel_train.probe.device.backend import DEFAULT_STREAM
from otel_train.probe.patching import Patcher
from otel_train.probe.recorder import Recorder
from otel_train.probe.step_clock import StepClock

Begun = tuple[Time | None] | None
# Of a stream: how many collectives have been queued on it, and the axis of the last.
Queued = tuple[int, str | None]

NONE_QUEUED: Queued = 0, None

_runs = itertools.count()


class Waits:
    """One run's waits. Those of the training thread and autograd's count.

    A stream that has run no collective, such as one that copies batches, is no concern.
    """

    def __init__(
        self,
        recorder: Recorder,
        clock: StepClock,
        discovery: Discovery,
        patcher: Patcher,
        patch: Patch,
    ) -> None:
        self.recorder = recorder
        self.clock = clock
        self.discovery = discovery
        # For each stream but the one that training computes on: its collectives, and how many of
        # them training has waited for.
        self.queued: dict[int, Queued] = {}
        self.awaited: dict[int, int] = {}
        # Under this key an event keeps the stream that it was recorded on, and what was queued.
        self.key = f"_otel_train_{next(_runs)}"
        # By the id of each Work that is alive: its axis, and the weak reference that removes it.
        self.works: dict[int, tuple[str | None, Any]] = {}
        # The axes of the latest functional collectives, by the storage of each result.
        self.results: dict[int, str | None] = {}
        # Of the last launch, or of those that are being coalesced.
        self.launch_axis: str | None = None
        self._launch_holds_stream = False

        # For the wrappers that have no guard of their own.
        self.learn_group = patcher.guard(self._learn_group, patch=patch)
        self.begin_launch = patcher.guard(self._begin_launch, patch=patch)
        self.end_launch = patcher.guard(self.end_wait, patch=patch)
        self.failed: Callable[[Exception], None] = patcher.guard(_follow_streams, patch=patch)

    def _learn_group(self, group: Any, peer: int | None = None) -> Known:
        return self.discovery.group_axes.learn(group, peer)

    def begin_wait(self, axis: str | None) -> Begun:
        # Not on a thread that saves or loads in the background, nor while a graph is traced.
        is_backward = self.clock.is_in_backward and private.graph_task_id() != -1
        if not (is_backward or self.recorder.threads.state.trains) or private.in_fake_trace():
            return None
        self.recorder.append((events.WAIT_BEGIN, at := self.recorder.now_within(), axis))
        return (at,)

    def end_wait(self, begun: Begun, _: Any = None) -> None:
        if begun is not None:
            self.recorder.append((events.WAIT_END, at := self.recorder.now_within(), None))
            if isinstance(begun[0], DeviceMark) and isinstance(at, DeviceMark):
                begun[0].wait_end = at

    def before_wait(self, axis: str | None, *, holds_stream: bool = True) -> Begun:
        """For what holds up the current stream or, with no device, the host."""
        if axis is ALONE or (axis is None and (meshes.world() or (0, 1))[1] == 1):
            return None
        device_clock = self.recorder.device_clock
        if device_clock is not None and self.recorder.captured is None:
            stream = device_clock.device.current_stream()[0]
            if stream != device_clock.stream_id:
                is_script = self.recorder.threads.state.trains and not self.clock.is_in_backward
                if stream != DEFAULT_STREAM or not is_script:
                    self.queued[stream] = self.queued.get(stream, NONE_QUEUED)[0] + 1, axis
                    return None
                device_clock.follow_stream()  # the script is back from a forward on another stream
        return self.begin_wait(axis) if holds_stream or device_clock is None else None

    def _begin_launch(self, axis: str | None, args: Args, kwargs: Kwargs) -> Begun:
        """An asynchronous one gets no timing event, which could keep it from overlapping."""
        options = kwargs.get("opts", args[-1] if args else None)
        self._launch_holds_stream = not getattr(options, "asyncOp", True)
        return self.before_wait(axis, holds_stream=self._launch_holds_stream)

    def before_coalescing(self, args: Args, kwargs: Kwargs) -> None:
        self._launch_holds_stream = False
        self.launch_axis = self.discovery.group_axes.of(args[0]).axis

    def before_coalesced_launch(self, *_: Any) -> Begun:
        """It launches the collectives that came before it, and is asynchronous if they were."""
        return self.before_wait(self.launch_axis, holds_stream=self._launch_holds_stream)

    def after_coalesced_launch(self, begun: Begun, work: Any) -> None:
        self.end_wait(begun)
        if work is not None and work is not RAISED:
            forget = partial(self.works.pop, id(work))
            self.works[id(work)] = self.launch_axis, weakref.ref(work, forget)

    # A wait for what was launched earlier.

    def before_work_wait(self, args: Args, kwargs: Kwargs) -> Begun:
        launched = self.works.get(id(args[0]))
        return self.before_wait(launched and launched[0])

    def before_tensor_wait(self, args: Args, kwargs: Kwargs) -> Begun:
        return self.before_wait(self._result_axis(argument(args, kwargs, 0, "tensor")))

    def before_tensors_wait(self, args: Args, kwargs: Kwargs) -> Begun:
        tensors = argument(args, kwargs, 0, "tensors")
        return self.before_wait(_common(map(self._result_axis, tensors)))

    def _result_axis(self, tensor: Any) -> str | None:
        """A script may also wait for a tensor that no collective is writing."""
        if (storage := private.collective_storage(tensor)) in self.results:
            return self.results[storage]
        return None if private.unawaited_collectives() else ALONE

    # The host waits for a stream.

    def before_event_sync(self, args: Args, kwargs: Kwargs) -> Begun:
        recorded = vars(args[0]).get(self.key)
        return None if recorded is None else self._await(dict([recorded]))

    def before_stream_sync(self, args: Args, kwargs: Kwargs) -> Begun:
        return self._await({args[0].stream_id: self.queued.get(args[0].stream_id, NONE_QUEUED)})

    def before_device_sync(self, args: Args, kwargs: Kwargs) -> Begun:
        return self._await(self.queued.copy())

    def _await(self, queued: Mapping[int, Queued]) -> Begun:
        due = {stream: n for stream, (n, _) in queued.items() if n > self.awaited.get(stream, 0)}
        begun = self.begin_wait(_common(queued[stream][1] for stream in due)) if due else None
        if begun is not None:
            self.awaited.update(due)
        return begun


def _common(axes: Iterable[str | None]) -> str | None:
    """The axis of one wait for several collectives, or None if they differ."""
    found = set(axes) - {ALONE} or {ALONE}
    return found.pop() if len(found) == 1 else None


def _follow_streams(error: Exception) -> None:
    """Hands a wrapper's error to a guard, which counts it under this function's name."""
    raise error
