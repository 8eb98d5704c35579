"""CUDA graphs: what our hooks see during a capture happens only when the graph is replayed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from otel_train.capture import private
from otel_train.capture.parts import Parts
from otel_train.capture.patches import RAISED, Args, Kwargs


class Graphs:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._recorder = parts.recorder
        self._actions: weakref.WeakKeyDictionary[Any, list[Callable[[], object]]]
        self._actions = weakref.WeakKeyDictionary()
        graph, wrap = torch.cuda.CUDAGraph, parts.patches.wrap
        wrap(graph, "capture_begin", before=self._begin, after=self._begun)
        wrap(graph, "capture_end", after=self._end)
        wrap(graph, "replay", before=self._before_replay, after=self._after_replay)

    def _begin(self, args: Args, kwargs: Kwargs) -> None:
        self._recorder.captured = []

    def _begun(self, _: Any, result: Any) -> None:
        if result is RAISED:
            self._recorder.captured = None

    def _end(self, args: Args, result: Any) -> None:
        actions, self._recorder.captured = self._recorder.captured, None
        self._actions[args[0]] = actions or []

    def _before_replay(self, args: Args, kwargs: Kwargs) -> Any:
        self._parts.forwards.lose_sight()
        # A graphed callable replays inside the script's own forward and backward, which count.
        actions = None if private.in_backward() else self._actions.get(args[0])
        # One launch has no phases. It is all put down to the backward, its larger part.
        return (actions, self._recorder.switch("backward")) if actions else None

    def _after_replay(self, token: Any, result: Any) -> None:
        if token is not None:
            actions, previous = token
            self._recorder.switch(previous)
            for action in actions if result is not RAISED else ():
                action()
