"""The rules that bring the ranks' times onto Prometheus's clock, so that any two compare."""

from __future__ import annotations

from deploy.generator.promql import RUN, START, Rules, remembered, series
from otel_train.core.rollups import CURRENT

# A clock takes a dozen series to read, so these ranks stand for a large run.
TIMEKEEPERS = '{rank=~".{1,2}|.*00"}'
# By how much the clock of a rank's host is ahead.
OFFSET = "rank:train_clock_offset_seconds:current"
# When the run's newest process started. It stays for as long as the run is remembered.
STARTED = "run:train_run_start_time_seconds:latest"
_STARTED = "run:train_run_start_time_seconds:measured"
# A scrape is served some time after its timestamp, which looks like a clock that is ahead.
NOISE_SECONDS = 2


def offsets() -> Rules:
    start, age, phases = (
        series(field) + TIMEKEEPERS for field in ("start_time", "age_seconds", "phase_seconds")
    )
    yield OFFSET, f"{start} + sum without (phase) ({phases}) + {age} - timestamp({age})"


def on_our_clock(times: str) -> str:
    """`times` is a metric of ranks whose value is a Unix time."""
    return f"({times} - ({OFFSET} and abs({OFFSET}) > {NOISE_SECONDS}) or {times})"


def starts() -> Rules:
    newest = f"max by ({RUN}) ({CURRENT}{TIMEKEEPERS} - ignoring (state) {OFFSET})"
    reported, known = remembered(START), remembered(_STARTED)
    # It never moves back, as it would when the host that started last is lost.
    yield (
        _STARTED,
        f"({newest} > {known} + {NOISE_SECONDS} or {known} or {newest})\nand {reported}",
    )
    yield STARTED, f"{_STARTED} or {reported}"
