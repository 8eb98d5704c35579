"""What the support for one trainer or kind of parallelism may work with."""

from __future__ import annotations

from typing import NamedTuple

from otel_train.capture.forwards import Forwards
from otel_train.capture.gradients import Norms
from otel_train.capture.losses import Losses
from otel_train.capture.ownership import Ownership
from otel_train.capture.patches import Patches
from otel_train.capture.recorder import Recorder
from otel_train.capture.steps import Steps


class Parts(NamedTuple):
    recorder: Recorder
    patches: Patches
    ownership: Ownership
    forwards: Forwards
    losses: Losses
    steps: Steps
    norms: Norms
