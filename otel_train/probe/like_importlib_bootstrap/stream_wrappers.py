"""Wrappers for the three calls that FSDP makes some twenty times for each layer.

Each does its usual work in its own frame. Callbacks behind guards would cost three times as much.
"""

from __future__ import annotations

import functools
from typing import Any

from torch.compiler import is_dynamo_compiling

from otel_train.core.events import WAIT_BEGIN, WAIT_END, DeviceMark
from otel_train.core.interruptions import pass_on_interruption
from otel_train.core.users import Users
from otel_train.probe.compat.private import graph_task_id
from otel_train.probe.waits import DEFAULT_STREAM, Waits


def launching(original: Any, runs: Users[Waits]) -> Any:
    """A collective on a side stream is counted. Any other may be a wait."""

    @functools.wraps(original)
    def launch(self: Any, *args: Any, **kwargs: Any) -> Any:
        waiting: tuple[Any, ...] = ()
        for run in () if is_dynamo_compiling() else runs.all:
            recorder = run.recorder
            try:
                clock = recorder.device_clock
                if clock is not None and recorder.captured is None and recorder.faults.active:
                    stream = clock.device.current_stream()[0]
                    if stream not in (clock.stream_id, DEFAULT_STREAM):
                        run.queued[stream] = run.queued.get(stream, 0) + 1
                        continue
            except Exception as error:
                pass_on_interruption()
                run.failed(error)
            waiting += ((run, run.begin_launch(args, kwargs)),)
        if not waiting:
            return original(self, *args, **kwargs)
        try:
            return original(self, *args, **kwargs)
        finally:
            for run, begun in waiting:
                run.end_launch(begun)

    return launch


def recording(original: Any, runs: Users[Waits]) -> Any:
    """An event remembers how many collectives come before it in its stream."""

    @functools.wraps(original)
    def record(self: Any, stream: Any = None, *args: Any, **kwargs: Any) -> Any:
        for run in () if is_dynamo_compiling() else runs.all:
            clock = run.recorder.device_clock
            if run.queued and clock is not None and run.recorder.faults.active:
                try:
                    on = clock.device.current_stream()[0] if stream is None else stream.stream_id
                    self.__dict__[run.key] = on, run.queued.get(on, 0)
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
                source, count = self.__dict__.get(run.key, (0, 0))
                clock = recorder.device_clock
                if count <= run.awaited.get(source, 0) or not (clock and recorder.faults.active):
                    continue
                on = clock.device.current_stream()[0] if stream is None else stream.stream_id
                if on != clock.stream_id:
                    run.queued[on] = run.queued.get(on, 0) + 1
                elif recorder.threads.state.trains or (
                    run.clock.is_in_backward and graph_task_id() != -1
                ):
                    run.awaited[source] = count
                    recorder.append((WAIT_BEGIN, begin := recorder.now_within(), None))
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
