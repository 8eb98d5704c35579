"""Running out of memory, whether that ends the rank or the script catches it."""

from __future__ import annotations

from otel_train.core.evidence import Oom
from otel_train.core.failures import Failure
from otel_train.core.incidents import Incident
from otel_train.core.memory import OomRecord, sizes_in
from otel_train.incidents import oom_causes
from otel_train.incidents.detector import Detector, Moment

# An OOM that has not ended the rank after this long, or by the next step, was caught.
_FATAL_WITHIN_SECONDS = 5.0


class OutOfMemory(Detector):
    """Holds each OOM back until it is clear whether the script has caught it."""

    # The latest one since the last step, and whether it may yet prove fatal.
    _latest: OomRecord | None = None
    _is_undecided = False

    def check(self, moment: Moment) -> None:
        for record in moment.records:
            if isinstance(record, OomRecord):
                self._take_as_caught(moment)
                self._latest, self._is_undecided = record, True
        latest = self._latest
        if (
            latest is not None
            and moment.steps
            and moment.steps[-1].global_step > latest.global_step
        ):
            self._take_as_caught(moment)
            self._latest = None
        if moment.failure is not None and moment.failure.is_oom:
            self._add_fatal(moment.failure, moment)
        elif latest and (moment.final or moment.now - latest.read_at > _FATAL_WITHIN_SECONDS):
            self._take_as_caught(moment)

    def _take_as_caught(self, moment: Moment) -> None:
        if (record := self._latest) is None or not self._is_undecided:
            return
        self._is_undecided = False
        evidence = _completed(record.evidence, moment).revised(fatal=False)
        where = f" in {record.place}" if record.place else ""
        summary = f"The rank ran out of memory{where}, and the script caught the error."
        at, cause = moment.unix_time(record.read_at), evidence.verdict or ""
        self.book.add(
            Incident("oom", record.global_step, summary, at, evidence, record.place, cause)
        )

    def _add_fatal(self, failure: Failure, moment: Moment) -> None:
        memory, record = "host" if failure.on_host else "device", self._latest
        if record is not None and record.evidence.memory == memory:
            evidence, self._is_undecided = record.evidence, False
        else:  # no hook saw it, as with an error of cuBLAS's or of the script's own code
            self._take_as_caught(moment)
            evidence = Oom(memory=memory).revised(**sizes_in(failure.message))
        self.book.add(failure.incident(moment.snapshot.global_step, _completed(evidence, moment)))


def _completed(oom: Oom, moment: Moment) -> Oom:
    if oom.memory == "host":
        oom = oom.revised(resident_bytes=moment.snapshot.resident_bytes)
    cause = oom_causes.cause_of(oom)
    return oom if cause is None else oom.revised(verdict=cause.name)


DETECTOR = OutOfMemory
