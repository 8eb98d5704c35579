"""A file that the rank keeps touching. The endpoint process looks into a rank that stops."""

from __future__ import annotations

import os
from pathlib import Path

from otel_train.core.interruptions import pass_on_interruption, tolerating
from otel_train.export.directory import open_private


class Heartbeat:
    """Any thread may use it. It holds no descriptor, so a forked child has nothing to close."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._has_stopped = False

    def beat(self) -> None:
        """Touch the file, and make it anew if it was deleted with the runtime directory."""
        if self._has_stopped:
            return
        try:
            os.utime(self._path, follow_symlinks=False)
        except OSError:
            pass_on_interruption()
            with tolerating(OSError):
                os.close(open_private(self._path))

    def stop(self) -> None:
        """Without the file, the rank's silence from now on is no stall."""
        self._has_stopped = True
        with tolerating(OSError):
            self._path.unlink()
