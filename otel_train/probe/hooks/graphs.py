"""CUDA graphs: the events of a capture happen only when, and each time that, it is replayed."""

from __future__ import annotations

from typing import Any

from otel_train.core import events
from otel_train.core.events import Event, Time
from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap
from otel_train.core.weak import WeakIdentityMap
from otel_train.probe.compat import private
from otel_train.probe.forwards.calls import TrackedForward
from otel_train.probe.probe import Probe
from otel_train.probe.recorder import Captured

_WAITS = (events.WAIT_BEGIN, events.WAIT_END)
_NO_BUSY_TIME = (
    "No busy time: the waits for other ranks inside a CUDA graph cannot be timed. "
    "A straggler is named only if it is slow outside the graph."
)


class GraphHooks:
    """One run's callbacks around captures and replays, on the thread that makes them."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._recorder = probe.recorder
        # Each graph's events, and whether it waits for other ranks.
        self._graphs: WeakIdentityMap[Any, tuple[list[Event], bool]] = WeakIdentityMap()
        self._capture_began: Time | None = None

    @property
    def _has_peers(self) -> bool:
        return (self._recorder.facts.current.placement.world_size or 1) > 1

    def before_capture(self, args: Args, kwargs: Kwargs) -> None:
        self._recorder.flush_pending()
        self._capture_began = self._recorder.now() if self._has_peers else None
        self._recorder.begin_capture()

    def capture_begun(self, _: Any, result: Any) -> None:
        if result is RAISED:
            self._recorder.end_capture()

    def after_capture(self, args: Args, result: Any) -> None:
        captured = self._recorder.end_capture()
        kept = [event for event in captured if event[0] not in _WAITS]
        waits = len(kept) < len(captured) and self._has_peers
        self._graphs[args[0]] = kept, waits
        if waits:  # its capture is no more a part of the time outside it than its replays are
            self._recorder.append((events.WAIT_BEGIN, self._capture_began, None))
            self._recorder.emit(events.WAIT_END)

    def before_replay(self, args: Args, kwargs: Kwargs) -> tuple[list[Event], bool]:
        recorder = self._recorder
        self._probe.forwards.stop_counting_flops()
        captured, waits = self._graphs.get(args[0]) or ([], False)
        # A graphed callable replays inside the script's own forward and backward, which count.
        if captured := [] if private.in_backward() else captured:
            recorder.flush_pending()
            if recorder.device_clock is not None:
                recorder.device_clock.follow_stream()  # it was warmed up and captured on another
            # One launch has no phases. It is all put down to the backward, its larger part.
            recorder.emit(events.HOLD, "backward")
        if waits:
            if not recorder.facts.current.waits_in_graphs:
                recorder.facts.learn(waits_in_graphs=True)
                recorder.faults.unknown("busy", _NO_BUSY_TIME)
            recorder.emit(events.WAIT_BEGIN)
        return captured, waits

    def after_replay(self, replayed: tuple[list[Event], bool] | None, result: Any) -> None:
        captured, waits = replayed or ([], False)
        if captured:
            self._recorder.emit(events.LEAVE, "backward")  # which ends a wait too
        elif waits:
            self._recorder.emit(events.WAIT_END)
        forwards: dict[int, TrackedForward] = {}
        for kind, _, value in captured if result is not RAISED else ():
            self._probe.clock.replay(kind, self._staged_anew(value, forwards))

    def _staged_anew(self, value: Any, forwards: dict[int, TrackedForward]) -> Any:
        """`forwards` are this replay's copies of the captured ones, by the ids of those."""
        if isinstance(value, Captured):
            return self._recorder.stage(value.tensor)
        if isinstance(value, TrackedForward) and value.recounts:
            if id(value) not in forwards:
                forwards[id(value)] = value.replayed()
            return forwards[id(value)]
        if isinstance(value, dict):
            return {name: self._staged_anew(item, forwards) for name, item in value.items()}
        if isinstance(value, tuple):
            items = (self._staged_anew(item, forwards) for item in value)
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        return value

    def before_inductor_run(self, args: Args, kwargs: Kwargs) -> None:
        """Under reduce-overhead this overwrites the tensors that compiled code has posted."""
        if self._recorder.compiled.has_news and not private.in_backward():
            self._recorder.flush_pending()


def _wraps(module: str, name: str, *, optional: bool) -> tuple[Wrap, ...]:
    callbacks: dict[str, tuple[Any, Any]] = {
        "capture_begin": (GraphHooks.before_capture, GraphHooks.capture_begun),
        "capture_end": (None, GraphHooks.after_capture),
        "replay": (GraphHooks.before_replay, GraphHooks.after_replay),
    }
    return tuple(Wrap(module, f"{name}.{m}", *two, None, optional) for m, two in callbacks.items())


PATCH = Patch(
    "graphs",
    "count of what runs in a CUDA graph",
    (
        *_wraps("torch.cuda.graphs", "CUDAGraph", optional=False),
        *_wraps("torch.accelerator.graphs", "Graph", optional=True),
        *_wraps("torch.xpu.graphs", "XPUGraph", optional=True),
        Wrap(
            "torch._inductor.cudagraph_trees",
            "CUDAGraphTreeManager.run",
            GraphHooks.before_inductor_run,
        ),
    ),
    GraphHooks,
)
