"""CUDA graphs: the events of a capture happen only when, and each time that, it is replayed."""

from __future__ import annotations

from typing import Any

from otel_train.core import events
from otel_train.core.events import Event
from otel_train.core.patches import RAISED, Args, Kwargs, Patch, Wrap
from otel_train.core.weak import WeakIdentityMap
from otel_train.probe.compat import private
from otel_train.probe.probe import Probe
from otel_train.probe.recorder import Captured

_WAITS = (events.WAIT_BEGIN, events.WAIT_END)
_UPDATES = (events.OPTIMIZER_END, events.TRAINER_STEP_END, events.STEP)


class GraphHooks:
    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._recorder = probe.recorder
        # Each graph's events, and whether it waits for other ranks.
        self._graphs: WeakIdentityMap[Any, tuple[list[Event], bool]] = WeakIdentityMap()

    def before_capture(self, args: Args, kwargs: Kwargs) -> None:
        self._recorder.arrive()
        self._recorder.begin_capture()

    def capture_begun(self, _: Any, result: Any) -> None:
        if result is RAISED:
            self._recorder.end_capture()

    def after_capture(self, args: Args, result: Any) -> None:
        captured = self._recorder.end_capture()
        kept = [event for event in captured if event[0] not in _WAITS]
        self._graphs[args[0]] = kept, len(kept) < len(captured)

    def before_replay(self, args: Args, kwargs: Kwargs) -> list[Event] | None:
        self._probe.forwards.lose_sight()
        captured, waits = self._graphs.get(args[0]) or ([], False)
        if waits and (self._recorder.facts.current.placement.world_size or 1) > 1:
            self._recorder.facts.withhold("busy")
            cause = "the waits for other ranks inside a CUDA graph cannot be timed"
            advice = "To find a straggler, run without the graph."
            self._recorder.faults.unknown("busy", f"No busy time: {cause}. {advice}")
        # A graphed callable replays inside the script's own forward and backward, which count.
        if not captured or private.in_backward():
            return None
        # One launch has no phases. It is all put down to the backward, its larger part.
        self._recorder.arrive()
        self._recorder.emit(events.HOLD, "backward")
        return captured

    def after_replay(self, captured: list[Event] | None, result: Any) -> None:
        if captured is None:
            return
        self._recorder.emit(events.LEAVE, "backward")
        for kind, _, value in captured if result is not RAISED else ():
            if kind in _UPDATES:
                self._probe.update(kind, self._staged_anew(value))
            else:
                self._recorder.note(kind, self._staged_anew(value))

    def _staged_anew(self, value: Any) -> Any:
        if isinstance(value, Captured):
            return self._recorder.stage(value.tensor)
        if isinstance(value, dict):
            return {name: self._staged_anew(item) for name, item in value.items()}
        if isinstance(value, tuple):
            items = map(self._staged_anew, value)
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        return value

    def before_inductor_run(self, args: Args, kwargs: Kwargs) -> None:
        """Under reduce-overhead this overwrites the tensors that compiled code has posted."""
        if self._recorder.compiled.has_news and not private.in_backward():
            self._recorder.arrive()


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
