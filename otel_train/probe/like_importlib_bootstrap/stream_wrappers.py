"""Wrappers for the three calls that FSDP makes some twenty times for each layer.

Each does its usual work in its own frame. Callbacks behind guards would cost three times as much.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

from torch.compiler import is_dynamo_compiling

from otel_train.core.events import WAIT_BEGIN, WAIT_END, DeviceMark
from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.users import Users
from otel_train.probe.analysis.layout.group_axes import ALONE, UNKNOWN
from otel_train.probe.compat.private import graph_task_id
from otel_train.probe.device.backend import DEFAULT_STREAM
from otel_train.probe.waits import NONE_QUEUED, Waits


def launching(original: Any, runs: Users[Waits], *, is_all_to_all: bool) -> Any:
    """A collective on a side stream is counted. Any other may be a wait."""

    @functools.wraps(original)
    def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        launched: tuple[Any, ...] = ()
        for run in () if is_dynamo_compiling() else runs.all:
            recorder, axis, is_counted = run.recorder, None, False
            try:
                known = run.discovery.group_axes.known.get(id(self))
                known = known or run.learn_group(self) or UNKNOWN
                axis = run.launch_axis = known.all_to_all_axis if is_all_to_all else known.axis
                clock = recorder.device_clock if axis is not ALONE else None
                if clock is not None and recorder.captured is None and recorder.faults.active:
                    stream = clock.device.current_stream()[0]
                    if is_counted := stream not in (clock.stream_id, DEFAULT_STREAM):
                        run.queued[stream] = run.queued.get(stream, NONE_QUEUED)[0] + 1, axis
            except Exception as error:
                pass_on_interruption()
                run.failed(error)
            launched += ((run, axis, None if is_counted else run.begin_launch(axis, args, kwargs)),)
        work = None
        try:
            work = original(self, *args, **kwargs)
            return work
        finally:
            for run, axis, begun in launched:
                if begun is not None:
                    run.end_launch(begun)
                if type(work).__weakrefoffset__:  # not so for None
                    forget = functools.partial(run.works.pop, id(work))
                    run.works[id(work)] = axis, weakref.ref(work, forget)

    return launch


def recording(original: Any, runs: Users[Waits]) -> Any:
    """An event remembers how many collectives come before it in its stream, and their axis."""

    @functools.wraps(original)
    def record(self: Any, stream: Any = None, *args: Any, **kwargs: Any) -> Any:
        for run in () if is_dynamo_compiling() else runs.all:
            clock = run.recorder.device_clock
            if run.queued and clock is not None and run.recorder.faults.active:
                try:
                    on = clock.device.current_stream()[0] if stream is None else stream.stream_id
                    self.__dict__[run.key] = on, run.queued.get(on, NONE_QUEUED)
                except Exception as error:
                    pass_on_interruption()
                    run.failed(error)
        return original(self, stream, *args, **kwargs)

    return record


def awaiting(original: Any, runs: Users[Waits]) -> Any:
    """A stream that waits for an event is behind the collectives that come before that event."""

    @functools.wraps(original)
    def wait(self: Any, stream: Any = None, *args: Any, **kwargs: Any) -> Any:
        waiting: tuple[Any, ...] = ()
        for run in () if is_dynamo_compiling() else runs.all:
            recorder = run.recorder
            try:
                source, (count, axis) = self.__dict__.get(run.key, (0, NONE_QUEUED))
                clock = recorder.device_clock
                if count <= run.awaited.get(source, 0) or not (clock and recorder.faults.active):
                    continue
                on = clock.device.current_stream()[0] if stream is None else stream.stream_id
                if on != clock.stream_id:
                    run.queued[on] = run.queued.get(on, NONE_QUEUED)[0] + 1, axis
                elif recorder.threads.state.trains or (
                    run.clock.is_in_backward and graph_task_id() != -1
                ):
                    run.awaited[source] = count
                    recorder.append((WAIT_BEGIN, begin := recorder.now_within(), axis))
                    waiting += ((run, begin),)
            except Exception as error:
                pass_on_interruption()
                run.failed(error)
        if not waiting:
            return original(self, stream, *args, **kwargs)
        try:
            return original(self, stream, *args, **kwargs)
        finally:
            for run, begin in waiting:
                try:
                    run.recorder.append((WAIT_END, end := run.recorder.now_within(), None))
                    if type(begin) is type(end) is DeviceMark:
                        begin.wait_end = end
                except Exception as error:
                    pass_on_interruption()
                    run.failed(error)

    return wait
