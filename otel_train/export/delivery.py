"""Waits until the ranks' last values have been pushed or scraped."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from otel_train.export import at_exit, helper_process
from otel_train.export import directory as files
from otel_train.export.rank_files import is_alive

_PUSH_SECONDS = 1.0
# No scraper that is still there leaves a longer gap than this.
_SCRAPER_GONE_SECONDS = 300.0
# Python and torch get this long to end before the exit status is written.
_TEARDOWN_SECONDS = 120.0
_POLL_SECONDS = 0.02


class Delivery(NamedTuple):
    """What is to be waited for, and for how long at most."""

    directory: Path
    seconds: float
    scrape: bool
    pushes: Collection[str]  # the files in which the pushes leave their outcome

    def wait(self) -> None:
        """Until the files as they are now have been pushed, and scraped if anything scrapes."""
        now = time.monotonic()

        def are_done(*names: str) -> bool:
            return all(_read_at(self.directory / name) >= now for name in names)

        if self.seconds > 0:
            _wait(lambda: are_done(*self.pushes), _PUSH_SECONDS)
        if self._is_scraped():
            _wait(lambda: are_done(files.SCRAPED), self.seconds)

    def wait_at_exit(self, lock_path: Path) -> None:
        """Have the process wait after Python has ended, once the rank has let go of that lock.

        Only the C library runs by then, so a helper does the waiting, and the rank waits for it.
        """
        if self.seconds <= 0 or not (self.pushes or self._is_scraped()):
            return
        ours, theirs = os.pipe()
        try:
            arguments = [lock_path, self.directory, self.seconds, self.scrape or None, *self.pushes]
            helper_process.start(__name__, arguments, [theirs])
        finally:
            os.close(theirs)
        at_exit.wait_for_end_of(ours)

    def _is_scraped(self) -> bool:
        since_last = time.monotonic() - _read_at(self.directory / files.SCRAPED)
        return self.scrape and since_last < _SCRAPER_GONE_SECONDS


def has_delivered_since(directory: Path, at: float) -> bool:
    """Whether a scrape or a push has read the ranks' files after that monotonic time."""
    return any(_read_at(directory / name) >= at for name in (files.SCRAPED, files.PUSHED))


def _read_at(path: Path) -> float:
    value = files.read_json(path)
    value = value.get("read_at") if isinstance(value, dict) else value
    return value if isinstance(value, float) else -_SCRAPER_GONE_SECONDS


def _wait(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def main(arguments: Sequence[str]) -> None:
    """The helper of `wait_at_exit`. The pipe that it has inherited closes as it ends."""
    lock_path, directory, seconds, scrape, *pushes = arguments
    _wait(lambda: not is_alive(Path(lock_path)), _TEARDOWN_SECONDS)
    Delivery(Path(directory), float(seconds), bool(scrape), pushes).wait()
