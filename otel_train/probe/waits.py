"""Marks a rank's waits for others, and knows which streams have a collective outstanding."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from otel_train.core import events
from otel_train.core.events import DeviceMark, Time
from otel_train.core.patches import Args, Kwargs, Patch
from otel_train.probe.compat import private
from otel_train.probe.patching import Patcher
from otel_train.probe.recorder import Recorder
from otel_train.probe.step_clock import StepClock

Begun = tuple[Time | None] | None

DEFAULT_STREAM = 0  # its id

_runs = itertools.count()


class Waits:
    """One run's waits. Those of the training thread and autograd's count.

    A stream that has run no collective, such as one that copies batches, is no concern.
    """

    def __init__(
        self, recorder: Recorder, clock: StepClock, patcher: Patcher, patch: Patch
    ) -> None:
        self.recorder = recorder
        self.clock = clock
        # For each stream but the one that training computes on: how many collectives have been
        # queued on it, and how many of them training has waited for.
        self.queued: dict[int, int] = {}
        self.awaited: dict[int, int] = {}
        # Under this key an event keeps the stream that it was recorded on, and that one's count.
        self.key = f"_otel_train_{next(_runs)}"
        self._launch_holds_stream = False

        # For the wrappers that have no guard of their own.
        self.begin_launch = patcher.guard(self._begin_launch, patch=patch)
        self.end_launch = patcher.guard(self.end_wait, patch=patch)
        self.failed: Callable[[Exception], None] = patcher.guard(_follow_streams, patch=patch)

    def begin_wait(self, *_: Any) -> Begun:
        # Not on a thread that saves or loads in the background, nor while a graph is traced.
        is_backward = self.clock.is_in_backward and private.graph_task_id() != -1
        if not (is_backward or self.recorder.threads.state.trains) or private.in_fake_trace():
            return None
        self.recorder.append((events.WAIT_BEGIN, at := self.recorder.now_within(), None))
        return (at,)

    def end_wait(self, begun: Begun, _: Any = None) -> None:
        if begun is not None:
            self.recorder.append((events.WAIT_END, at := self.recorder.now_within(), None))
            if isinstance(begun[0], DeviceMark) and isinstance(at, DeviceMark):
                begun[0].wait_end = at

    def before_wait(self, *_: Any, holds_stream: bool = True) -> Begun:
        """For what holds up the current stream or, with no device, the host."""
        device_clock = self.recorder.device_clock
        if device_clock is not None and self.recorder.captured is None:
            stream = device_clock.device.current_stream()[0]
            if stream != device_clock.stream_id:
                is_script = self.recorder.threads.state.trains and not self.clock.is_in_backward
                if stream != DEFAULT_STREAM or not is_script:
                    self.queued[stream] = self.queued.get(stream, 0) + 1
                    return None
                device_clock.follow_stream()  # the script is back from a forward on another stream
        return self.begin_wait() if holds_stream or device_clock is None else None

    def _begin_launch(self, args: Args, kwargs: Kwargs) -> Begun:
        """An asynchronous one gets no timing event, which could keep it from overlapping."""
        options = kwargs.get("opts", args[-1] if args else None)
        self._launch_holds_stream = not getattr(options, "asyncOp", True)
        return self.before_wait(holds_stream=self._launch_holds_stream)

    def before_coalescing(self, *_: Any) -> None:
        self._launch_holds_stream = False

    def before_coalesced_launch(self, *_: Any) -> Begun:
        """It launches the collectives that came before it, and is asynchronous if they were."""
        return self.before_wait(holds_stream=self._launch_holds_stream)

    # The host waits for a stream.

    def before_event_sync(self, args: Args, kwargs: Kwargs) -> Begun:
        recorded = vars(args[0]).get(self.key)
        return None if recorded is None else self._await(dict([recorded]))

    def before_stream_sync(self, args: Args, kwargs: Kwargs) -> Begun:
        return self._await({args[0].stream_id: self.queued.get(args[0].stream_id, 0)})

    def before_device_sync(self, args: Args, kwargs: Kwargs) -> Begun:
        return self._await(self.queued.copy())

    def _await(self, counts: Mapping[int, int]) -> Begun:
        due = {stream: n for stream, n in counts.items() if n > self.awaited.get(stream, 0)}
        begun = self.begin_wait() if due else None
        if begun is not None:
            self.awaited.update(due)
        return begun


def _follow_streams(error: Exception) -> None:
    """Hands a wrapper's error to a guard, which counts it under this function's name."""
    raise error
