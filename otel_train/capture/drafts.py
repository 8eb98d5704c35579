"""What the training thread notes down, for another thread to make records of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from time import perf_counter
from types import MappingProxyType
from typing import Any, NamedTuple

from otel_train.capture.device import Event
from otel_train.capture.flops.work import Count
from otel_train.capture.late import Batch, Scalar


class Forward:
    """One forward of the model or, where the script bypasses it, one round of its parts."""

    generating = False
    differentiated = False
    # The shapes looked up, while it has run nothing but embeddings; and whether a call of the
    # model has since taken their place.
    lookups: Sequence[tuple[int, ...]] | None = ()
    superseded = False
    tokens: int | None = None
    samples: int | None = None
    length: int | None = None
    padding: tuple[tuple[int, Scalar], ...] = ()  # positions, and how many of them are real
    labels: tuple[Scalar, ...] = ()
    # For packed rows, by sliding window: the mean length that a token may attend to.
    spans: Mapping[int | None, Scalar] = MappingProxyType({})
    counts: tuple[Count, ...] = ()
    dtype: Any = None
    routine: object = None  # which it has followed, if any

    def __init__(self, lead: Any, training: bool, grad: bool) -> None:
        self.lead = lead  # the module that was called first
        self.training = training
        self.grad = grad

    @property
    def phase(self) -> str:
        if self.generating:
            return "generate"
        return "forward" if self.training or self.differentiated else "eval"


Activity = str | Forward
# In a mark: the activity goes on, but the rank is waiting for other ranks.
WAITING = "waiting"
# When it began on the host; and, on a device, an event that tells when it began there.
Mark = tuple[float, Activity, Event | None]


class DeviceTimes(NamedTuple):
    times: list[float]  # of each mark, and of the end
    lag_seconds: float  # by which the device ended it after the host


class Item:
    """Something in the queue. It is ready once its device values have arrived."""

    ready = True
    timed = True
    batches: tuple[Batch, ...] = ()
    end_event: Event | None = None
    times: DeviceTimes | None = None


class Draft(Item):
    """A step, or a stretch of time that was cut off to keep the marks few."""

    # Class-level defaults: most steps set few of these, and a step must cost little.
    number: int | None = None
    global_step = 0
    ended_at = 0.0
    skipped: Scalar = None
    loss: Any = None
    grad_norms: tuple[Scalar, ...] = ()
    learning_rates: dict[str, Scalar] | None = None
    overrides: dict[str, Scalar] | None = None

    def __init__(self, first: Mark) -> None:
        self.marks = [first]
        self.forwards: list[Forward] = []

    @property
    def lag_seconds(self) -> float:
        return self.times.lag_seconds if self.times else 0.0


class Scalars(Item):
    def __init__(self, kind: str, global_step: int, values: dict[str, Scalar]) -> None:
        self.kind = kind
        self.global_step = global_step
        self.values = values
        self.logged_at = perf_counter()
