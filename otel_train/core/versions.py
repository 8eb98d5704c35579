"""Which releases of another library we support, and which one is installed."""

from __future__ import annotations

import contextlib
import re
from importlib import metadata
from typing import NamedTuple


def release(version: str) -> tuple[int, ...]:
    """A version's first two numbers."""
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


class Versions(NamedTuple):
    """The releases of a library that we support. Each end includes its patch releases."""

    package: str  # its name for pip
    oldest: str
    newest: str
    # Other names under which the same releases are published.
    aliases: tuple[str, ...] = ()

    @property
    def span(self) -> str:
        return self.oldest if self.oldest == self.newest else f"{self.oldest} to {self.newest}"

    def installed(self) -> dict[str, str]:
        """The version under each of its names that is installed. The library is not imported."""
        found = {}
        for name in (self.package, *self.aliases):
            with contextlib.suppress(metadata.PackageNotFoundError):
                found[name] = metadata.version(name)
        return found

    def is_too_old(self, version: str) -> bool:
        return release(version) < release(self.oldest)

    def is_too_new(self, version: str) -> bool:
        return release(version) > release(self.newest)

    def covers(self, version: str) -> bool:
        return not (self.is_too_old(version) or self.is_too_new(version))

    def remedy(self) -> str:
        """What to do about a name that the installed release lacks, with no full stop."""
        if any(map(self.is_too_old, self.installed().values())):
            return f"Upgrade {self.package} to {self.oldest} or later"
        return f"Upgrade otel-train, or use a release of {self.package} {self.span}"
