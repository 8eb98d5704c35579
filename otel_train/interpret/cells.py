"""Where a notebook's kernel is idle: from the end of a cell until the model is next used.

Also whether its training has ended on an exception.
"""

from __future__ import annotations

import math

from otel_train.core.failures import Failure

# A cell may plot after its last step, or build a data set before its first. Up to this much of
# such time is taken to be the loop's own.
EDGE_SECONDS = 1.0


class Cells:
    """All its times are the host's."""

    def __init__(self) -> None:
        self.is_idle = False
        self.woke_at: float | None = None
        self._began_at = -math.inf  # the cell that is running
        self.has_trained = False  # in that cell
        # The state and the failure that a training cell has ended in, until training goes on.
        self.outcome: tuple[str, Failure | None] | None = None

    def begin(self, at: float) -> None:
        self._began_at, self.has_trained = at, False

    def raised(self, state: str, failure: Failure | None) -> None:
        if self.has_trained and state != "finished":
            self.outcome = state, failure

    def end(self, at: float, last_step_at: float) -> bool:
        """Whether what the cell leaves of a step is short enough to be timed with the rest."""
        was_idle, self.is_idle, self._began_at = self.is_idle, True, -math.inf
        return was_idle or at - max(last_step_at, self.woke_at or 0.0) <= EDGE_SECONDS

    def wake(self, at: float) -> bool:
        """The model is used again. Gives whether the cell's time so far belongs to its step."""
        self.is_idle, self.woke_at = False, at
        return at - self._began_at <= EDGE_SECONDS
