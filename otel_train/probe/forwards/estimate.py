"""The one policy for when a count of FLOPs may stand for other calls.

1. A call is counted by the best method that works for it. One that fails is not tried again.
2. A count stands for later calls at its sizes, and for sizes that follow from those counted, as
   long as they take the same path through the code.
3. An observed count is repeated on a schedule. If the two disagree, all earlier ones are dropped.
4. If that keeps happening, or no method works, the calls have no FLOPs.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from enum import Enum

from otel_train.core.work import Count, Precision, Work
from otel_train.probe.analysis.flops.fit import Fit, Sizes
from otel_train.probe.analysis.flops.formula import Formula

# A count is checked in the next call, or in the next few if values may decide its sizes.
_FIRST_CHECKS = 1
_FIRST_CHECKS_IF_DATA_IS_READ = 7
# Later checks come after 4 times as many calls. If values are read, they never stop coming.
_RECHECK_FACTOR = 4
_LONGEST_GAP_IF_DATA_IS_READ = 1000
_TOLERANCE = 0.005
# Work that has changed this often, within this many calls, is taken to vary.
_DOUBTS, _DOUBTS_WITHIN = 3, 30
# With this many node counts for the same FLOPs, node counts say nothing of the work.
_MAX_EQUAL_PATHS = 4


class Method(Enum):
    """The best first."""

    OBSERVED = 0
    TWIN = 1
    FORMULA = 2
    NONE = 3


class FlopEstimate:
    """For the calls that differ only in their sizes. Only the training thread uses it.

    A call's path through the code is told by the number of autograd nodes that it makes.
    """

    def __init__(
        self, forget_plans: Callable[[FlopEstimate], object], *, has_experts: bool
    ) -> None:
        self.method = Method.OBSERVED
        self.reasons: list[str] = []  # why the better methods failed
        self.calls = self.twin_runs = 0
        self.recheck_at: float = 0
        self.precision: Precision | None = None
        self.formula: Formula | None = None
        self.last_stray_at = -1
        self._forget_plans = forget_plans
        self._fit = Fit()
        self._seen_paths: set[int] = set()
        # Those found to cost the same. None if paths say nothing, as when each expert that is
        # given a token adds nodes.
        self._equal_paths: set[int] | None = None if has_experts else set()
        self._checks_left = _FIRST_CHECKS
        self._reads_data = False
        self._doubts: deque[int] = deque(maxlen=_DOUBTS)

    def fall_back(self, method: Method, reason: str | None = None) -> None:
        """The present method has failed. Only an observed count can be checked."""
        self.method, self._fit = method, Fit()
        self.recheck_at, self._equal_paths = math.inf, None
        if reason is not None and reason not in self.reasons:
            self.reasons.append(reason)
        self._forget_plans(self)

    def predict(self, sizes: Sizes) -> Count | None:
        work = self._fit.predict(sizes)
        return None if work is None else Count(work, self.precision)

    def add(self, sizes: Sizes, path: int, work: Work) -> None:
        self._fit.add(sizes, work)
        self._seen_paths.add(path)

    @property
    def has_counts(self) -> bool:
        return bool(self._seen_paths)

    def is_same_work(self, path: int, other: int) -> bool:
        return path == other or self._equal_paths is None or {path, other} <= self._equal_paths

    def is_new_path(self, path: int) -> bool:
        """For a call of new sizes. Layers that loop over a length take another path for each."""
        return len(self._seen_paths) == 1 and not self.is_same_work(path, *self._seen_paths)

    def schedule(self, *, is_check: bool, reads_data: bool) -> None:
        """A call has been watched. Set the call at which the next check is due."""
        if reads_data and not self._reads_data:
            self._reads_data, self._checks_left = True, _FIRST_CHECKS_IF_DATA_IS_READ
        if is_check:
            self._checks_left = max(self._checks_left - 1, 0)
            gap = self.calls * (_RECHECK_FACTOR - 1)
            gap = min(gap, _LONGEST_GAP_IF_DATA_IS_READ) if self._reads_data else gap
            self.recheck_at = self.calls + gap
        if self._checks_left:
            self.recheck_at = 0

    def check(self, work: Work, expected: Work, path: int, expected_path: int | None) -> bool:
        """Compare a repeated count with the one that it was to confirm."""
        if not math.isclose(expected.total, work.total, rel_tol=_TOLERANCE):
            self._start_over()
            return False
        paths = {path, *(self._seen_paths if expected_path is None else {expected_path})}
        if self._equal_paths is not None and len(paths) > 1:
            self._equal_paths |= paths
            if len(self._equal_paths) >= _MAX_EQUAL_PATHS:
                self._equal_paths = None
        return True

    def _start_over(self) -> None:
        self._fit, self.recheck_at, self._checks_left = Fit(), 0, max(self._checks_left, 1)
        self._seen_paths.clear()
        if self._equal_paths is not None:
            self._equal_paths.clear()
        self._forget_plans(self)

    def doubt(self) -> bool:
        """A call has done other work than was expected. True if that keeps happening."""
        self._doubts.append(self.calls)
        return len(self._doubts) == _DOUBTS and self.calls - self._doubts[0] < _DOUBTS_WITHIN
