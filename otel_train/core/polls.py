"""How the interpreter learns whether the device has work queued, at moments of its own choosing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

RESTING_GAP_SECONDS = 0.5  # between the rounds of dense polls


class IdlePolls(Protocol):
    """Asks the device again and again, at random moments."""

    gap_seconds: float  # the mean time from one poll to the next, which its reader sets

    def take(self, until: float) -> Iterator[tuple[float, bool]]:
        """When each new poll was made, on the monotonic clock, and whether nothing was queued."""
