"""One step that takes far longer than usual, or a step time that rises and stays there."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterable
from itertools import accumulate, islice
from operator import attrgetter

from otel_train.core.criteria import is_same_load
from otel_train.core.records import MemoryRecord, StepRecord
from otel_train.incidents.book import IncidentBook
from otel_train.incidents.detector import Detector, EvidenceSources, Moment
from otel_train.incidents.profiling.trend import mean_load
from otel_train.incidents.slowdowns import Slowdown, explain

SLOW_FACTOR = 3.0
SLOW_SECONDS = 0.5
RISE_FACTOR = 1.5
# A rise has stayed once it has lasted both of these.
RISE_STEPS = 20
RISE_SECONDS = 5.0
# A rise is planned if the work has changed by this share. Batches that vary may differ by less.
_PLANNED_SHARE = 0.2
_FIRST_STEPS = 5
_MEDIAN_STEPS = 15
# The median is taken anew after both of these.
_REVIEW_STEPS = 8
_REVIEW_SECONDS = 0.25
# The allocator's count of retries is read a little after the step that had them.
_EVIDENCE_SECONDS = 1.0

_seconds = attrgetter("step_seconds")


def _middle(steps: Iterable[StepRecord]) -> StepRecord:
    ordered = sorted(steps, key=_seconds)
    return ordered[len(ordered) // 2]


def _bar_over(usual: StepRecord) -> float:
    seconds = usual.step_seconds or 0.0
    return max(SLOW_FACTOR * seconds, seconds + SLOW_SECONDS)


def _is_alike(some: Collection[StepRecord], others: Collection[StepRecord]) -> bool:
    return is_same_load(mean_load(some), mean_load(others), _PLANNED_SHARE)


class SlowSteps(Detector):
    """Compares each step with the median of the latest ones."""

    def __init__(self, book: IncidentBook, sources: EvidenceSources) -> None:
        super().__init__(book, sources)
        self._recent: deque[StepRecord] = deque(maxlen=256)
        self._usual: deque[StepRecord] = deque(maxlen=32)  # the middle step of each review
        self._bar = math.inf
        self._review_number, self._review_at = 0, 0.0
        self._rise_began: StepRecord | None = None
        self._unexplained: deque[Slowdown] = deque()
        self._unlike: Slowdown | None = None  # the last step, if it was slow and had other work
        self._memory: MemoryRecord | None = None
        # Each rise of the count: the readings' times on either side of it, and its size.
        self._retries: deque[tuple[float, float, int]] = deque(maxlen=64)

    def check(self, moment: Moment) -> None:
        for step in moment.steps:
            if step.step_seconds is None:
                continue
            self._settle_unlike(step)
            if step.step_seconds > self._bar:
                slowdown = Slowdown(self._latest(), step, [step], is_lasting=False)
                if _is_alike(slowdown.usual, [step]):
                    self._unexplained.append(slowdown)
                else:
                    self._unlike = slowdown
            self._recent.append(step)
            if step.number >= self._review_number and step.ended_at >= self._review_at:
                self._review(step)
        if moment.final:
            self._settle_unlike(None)
        for record in moment.records:
            if isinstance(record, MemoryRecord) and record.alloc_retries is not None:
                self._note_retries(record)
        wait = _EVIDENCE_SECONDS if self._memory is not None and not moment.final else -math.inf
        while self._unexplained and moment.now - self._unexplained[0].slow[-1].ended_at > wait:
            self.book.add(explain(self._unexplained.popleft(), moment, self.sources, self._retries))

    def _settle_unlike(self, next_step: StepRecord | None) -> None:
        """If the next step has the same work, the job has changed it, and is judged anew."""
        slowdown, self._unlike = self._unlike, None
        if slowdown is None:
            return
        if next_step is not None and _is_alike(slowdown.slow, [next_step]):
            self._recent.clear()
            self._usual.clear()
            self._bar, self._rise_began = math.inf, None
            if _seconds(slowdown.first) <= _bar_over(next_step):  # or a compile came on top
                return
        self._unexplained.append(slowdown)

    def _latest(self) -> list[StepRecord]:
        return list(islice(reversed(self._recent), _MEDIAN_STEPS))

    def _note_retries(self, reading: MemoryRecord) -> None:
        before, self._memory = self._memory, reading
        if before is not None:
            rise = (reading.alloc_retries or 0) - (before.alloc_retries or 0)
            if rise > 0:
                self._retries.append((before.read_at, reading.read_at, rise))

    def _review(self, step: StepRecord) -> None:
        if len(self._recent) < _FIRST_STEPS:
            return
        middle = _middle(self._latest())
        self._bar = _bar_over(middle)
        if len(self._recent) >= _MEDIAN_STEPS:
            self._review_number = step.number + _REVIEW_STEPS
            self._review_at = step.ended_at + _REVIEW_SECONDS
        risen = RISE_FACTOR * _seconds(_middle(self._usual)) if self._usual else math.inf
        if _seconds(middle) < risen:
            self._rise_began = None
            self._usual.append(middle)
            return
        first = self._rise_began = self._rise_began or self._first_above(risen)
        steps, seconds = step.number - first.number, step.ended_at - first.ended_at
        if steps >= RISE_STEPS and seconds >= RISE_SECONDS:
            slow = [later for later in self._recent if later.number >= first.number]
            if _is_alike(self._usual, slow):
                self._unexplained.append(Slowdown(list(self._usual), first, slow, is_lasting=True))
            self._usual.clear()
            self._usual.append(middle)
            self._rise_began = None

    def _first_above(self, seconds: float) -> StepRecord:
        """The step from which on the slow ones most outnumber the others."""
        leads = list(
            accumulate(1 if _seconds(s) >= seconds else -1 for s in reversed(self._recent))
        )
        return self._recent[-1 - leads.index(max(leads))]


DETECTOR = SlowSteps
