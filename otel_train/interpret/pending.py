"""Steps and logged values that wait for the device before they become records."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from otel_train.core.events import DeviceMark, Forward, Late, Scalar, Time
from otel_train.core.layers import LayerSample
from otel_train.interpret.loss import StepLoss
from otel_train.interpret.timeline import Stretch


class Lengths(NamedTuple):
    """How long each of a step's stretches took, as far as the device has got."""

    seconds: list[float]
    # When the last of those ended. If the device has yet to end the step, the next one began then.
    until: float
    correction: float
    is_exact: bool


class PendingStep:
    """A step, or some time that was cut off a long one to keep its stretches few."""

    # Most steps set few of these, so the defaults are the class's.
    number: int | None = None
    global_step = 0
    end: Time | None = None
    timed = True
    recomputes = False
    reductions = 0
    skipped: Scalar = None
    layers: LayerSample | None = None
    learning_rates: Mapping[str, Scalar] = {}
    overrides: Mapping[str, Scalar] = {}

    def __init__(self, first: Stretch) -> None:
        self.stretches = [first]
        self.forwards: list[Forward] = []
        self.loss = StepLoss()

    def lengths(self, since: float, *, by_host: bool = False) -> Lengths:
        """`since` is when it began. `by_host` takes the host's time where the device's is due."""
        seconds, correction, is_exact = [], 0.0, True
        ends = [stretch[0] for stretch in self.stretches[1:]]
        for end in ends if self.end is None else (*ends, self.end):
            shift = 0.0
            if isinstance(end, DeviceMark):
                if end.time is None and not by_host:
                    break
                is_exact &= end.is_exact and end.time is not None
                correction += (shift := end.correction)
                end = end.host_time if end.time is None else end.time
            seconds.append(end - since - shift if end > since + shift else 0.0)
            if end > since:
                since = end
        return Lengths(seconds, since, correction, is_exact)

    def scalars(self) -> Iterator[Scalar]:
        yield from (
            self.skipped,
            self.layers,
            self.loss.scale,
            *self.loss.norms.values(),
            *self.loss.token_counts,
        )
        yield from (*self.learning_rates.values(), *self.overrides.values())
        for term in self.loss.terms:
            yield from term
        for forward in self.forwards:
            yield from (forward.documents, *forward.labels, *forward.spans.values())
            yield from (real for _, real in forward.padding)


class PendingScalars(NamedTuple):
    kind: str
    global_step: int
    values: Mapping[str, Scalar]
    logged_at: float
    from_trainer: bool = False

    def scalars(self) -> Iterator[Scalar]:
        return iter(self.values.values())


Pending = PendingStep | PendingScalars


def awaits_values(item: Pending) -> bool:
    return any(isinstance(scalar, Late) and scalar.read() is None for scalar in item.scalars())


def host_time(at: Time) -> float:
    return at.host_time if isinstance(at, DeviceMark) else at


def reached_at(at: Time | None) -> float | None:
    """When the device got there, if it has."""
    return at.time if isinstance(at, DeviceMark) else at
