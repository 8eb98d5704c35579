"""What hooks append to a run's queue, and the interpreter reads.

An event is a plain tuple of its kind, its time and one value, which is the cheapest thing that a
hook can make. Beside each kind below is the value that goes with it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from otel_train.core.work import Count

# Where the time goes.
ENTER = "enter"  # an Activity
HOLD = "hold"  # a phase that overrules whatever runs inside it
LEAVE = "leave"  # what was entered or held
COMPILED = "compiled"  # the phases that ran in compiled code since the last timed event
WAIT_BEGIN = "wait begin"  # the axis of the ranks that are waited for, or None if it is not known
WAIT_END = "wait end"
# Inside a backward, a checkpointed forward runs again. With no time, the first has no second.
RECOMPUTE_BEGIN = "recompute begin"
RECOMPUTE_END = "recompute end"
CELL_BEGIN = "cell begin"  # of a notebook
CELL_END = "cell end"
CELL_RAISED = "cell raised"  # the state that its exception implies, and its Failure or None
OOM = "oom"  # the Frame that it came from or None, and its evidence
CHECKPOINT_SAVED = "checkpoint saved"  # whether it was written on a training thread

# The backward, and the loss.
BACKWARD_BEGIN = "backward begin"
GRADIENT = "gradient"  # the Forward that a backward has reached, or None for the model as such
BACKWARD_END = "backward end"  # its loss as Terms, or None if it raised
REDUCTION = "reduction"  # DDP will all-reduce the gradients in the next backward
LOSS_REPLACED = "loss replaced"  # earlier Terms, which the next backward's loss stands for
LOSS_SCALE = "loss scale"  # a Scalar
TRAINER_LOSS = "trainer loss"  # its Terms, and whether they are free of the loss scale
LOSS_TOKENS = "loss tokens"  # a Scalar: how many tokens the trainer's loss was summed over
PARTIAL_LOSSES = "partial losses"  # True while backward is called on parts of a later total
NORM = "norm"  # a key for the set of parameters, and a Scalar
SCALED_NORM = "scaled norm"  # the same, of gradients that no scaler has unscaled so far
MIXED_NORM = "mixed norm"  # the same, where only a part of the loss scale may be left in it
UNSCALE = "unscale"  # a gradient scaler takes its scale off the gradients
LAYERS = "layers"  # a LayerSample, which replaces any earlier one of the step
ZERO_GRAD = "zero grad"  # whether it covers the model, and whether an optimizer did it

# The update. An Update is given only with the step that it belongs to.
OPTIMIZER_BEGIN = "optimizer begin"
CLOSURE_END = "closure end"
OPTIMIZER_END = "optimizer end"  # an Update or None
UPDATE = "update"  # an Update that has no time of its own
LATER_UPDATE = "later update"  # the Update of an optimizer whose step another one has ended
FOREIGN_UPDATE = "foreign update"  # another model's optimizer has stepped
FOREIGN_TRAINER_STEP = "foreign trainer step"  # a trainer has stepped another model

# What the step clock has decided.
STEP_END = "step end"  # the step's number in this process
STEP_CONFIRMED = "step confirmed"  # the first run.step() is for a step that has already ended
# A Scalar: the global step at step 0. And whether it holds for the step that has last ended.
STEP_OFFSET = "step offset"
DEFERRED = "deferred"  # only in a graph's capture: a function to call at each replay, and arguments

# What the script or its trainer says.
RECORD = "record"  # Scalars by the name of the figure that each replaces
LOG = "log"  # Scalars by name, and the step that they belong to or None
TRAINER_METRICS = "trainer metrics"  # Scalars by name
TRAINER_BEGIN = "trainer begin"  # a Scalar: the global step that it trains up to
TRAINER_END = "trainer end"  # it has returned

# Keys of a NORM: the whole model's, and one that was computed but not yet used to clip.
WHOLE_MODEL = "whole model"
UNCLIPPED = "unclipped"


class DeviceMark:
    """A moment in the device's queue of work. The device's clock fills in when it got there.

    A step may make hundreds, so it has no constructor, and the defaults are the class's.
    """

    host_time: float
    device_event: Any = None
    wait_end: DeviceMark | None = None  # if it begins a wait that has since ended
    # If it ends a step: whether the next step is a light one.
    before_light_step: bool | None = None
    # On the host's clock. None until the device is known to have got there.
    time: float | None = None
    # The part of the time since the last mark that only brings the two clocks together.
    correction = 0.0
    # False if the device never answered, so that `time` is only the host's.
    is_exact = True


class Late:
    """A value on its way from the device."""

    __slots__ = ()

    def read(self) -> float | None:
        """None until it has arrived. Any thread may ask."""
        raise NotImplementedError


Scalar = float | Late | None
Terms = tuple[tuple[Scalar, Scalar], ...]  # each value with its weight
Time = float | DeviceMark
Event = tuple[str, Time | None, Any]


def value_of(scalar: Scalar) -> float | None:
    return scalar.read() if isinstance(scalar, Late) else scalar


class _Derived(Late):
    """A value that is computed from others, once all of those have arrived."""

    __slots__ = ("_arguments", "_function")

    def __init__(self, function: Callable[..., float], arguments: tuple[Scalar, ...]) -> None:
        self._function, self._arguments = function, arguments

    def read(self) -> float | None:
        values = [value_of(argument) for argument in self._arguments]
        return None if None in values else self._function(*values)


def derive(function: Callable[..., float], *arguments: Scalar) -> Scalar:
    """A function of values that may still be on the device. The host works it out."""
    if None in arguments:
        return None
    if any(isinstance(argument, Late) for argument in arguments):
        return _Derived(function, arguments)
    return function(*arguments)


class Forward:
    """One forward of the model or, where the script bypasses it, one round of its parts.

    The probe has filled it in by the time that a backward reaches it. Most forwards set few of
    these, so the defaults are the class's.
    """

    training = True
    grad = True
    generating = False
    differentiated = False
    # Of several pipeline stages on one rank, only the first counts tokens and samples.
    counts_batch = True
    tokens: int | None = None
    samples: int | None = None
    length: int | None = None
    padding: tuple[tuple[int, Scalar], ...] = ()  # positions, and how many of them are real
    empty_rows: int | None = None  # that are all padding, in masks that are on the host
    labels: tuple[Scalar, ...] = ()
    documents: Scalar = None  # if its rows are packed
    # For packed rows, by sliding window: the mean length that a token may attend to. For a
    # BlockMask, by a name and the mask's number: the bounds on that length.
    spans: Mapping[int | tuple[str, int] | None, Scalar] = MappingProxyType({})
    counts: tuple[Count, ...] = ()

    @property
    def phase(self) -> str:
        if self.generating:
            return "generate"
        return "forward" if self.training or self.differentiated else "eval"


Activity = str | Forward


class Update(NamedTuple):
    """One call of an optimizer of ours, or one that a gradient scaler left out."""

    learning_rates: Mapping[str, Scalar]
    skipped: Scalar = None
