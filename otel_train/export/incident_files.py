"""The files that lie beside a rank's snapshot and tell of its incidents."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from otel_train.core.incidents import Incident, latest_versions
from otel_train.core.profile import Profile
from otel_train.export.directory import MAX_FILE_BYTES, read_json, write_json

# The rank's own incidents, with its profile and its `Contact`.
INCIDENTS = ".incidents"
# Those that the endpoint has observed, of a rank that could not speak for itself.
OBSERVED = ".observed"
# The rank touches this while its threads can run. A sidecar of any release knows it by this name.
HEARTBEAT = ".stacks"
# The error that the rank is about to end on, in case it is ended before it has published that.
LAST_ERROR = ".error"
# A link that SIGABRT's handler makes. Its target is the name of the thread that aborted.
ABORT = ".abort"
# The course of its loss and speed, for the page.
CURVES = ".curves"
SUFFIXES = (INCIDENTS, OBSERVED, HEARTBEAT, LAST_ERROR, ABORT, CURVES)


class Contact(NamedTuple):
    """What the endpoint needs in order to look into a rank that is silent or dead."""

    pid: int | None = None
    # A pid means nothing in another of these, as in a sidecar's.
    pid_namespace: str | None = None
    training_thread: int | None = None  # Python's id for it, if its stack may be read
    # The system's id of our sampler's thread, which shows whether the GIL is being waited for.
    signal_thread: int | None = None
    log_path: str | None = None


def pid_namespace() -> str | None:
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return None


def write_incidents(
    path: Path, contact: Contact, incidents: Sequence[Incident], profile: Profile | None
) -> None:
    """`path` is the snapshot's. Where they do not all fit, the first and the latest are kept."""
    kept = [incident.to_json() for incident in incidents]
    sizes = [len(json.dumps(incident)) for incident in kept]
    while len(kept) > 1 and sum(sizes) > 0.9 * MAX_FILE_BYTES:
        del kept[1], sizes[1]
    document = {
        "contact": contact._asdict(),
        "incidents": kept,
        "profile": profile and profile.to_json(),
    }
    write_json(path.with_suffix(INCIDENTS), document)


def read_incidents(path: Path) -> tuple[Contact, list[Incident], Profile | None]:
    """What is missing or damaged is empty."""
    document = read_json(path.with_suffix(INCIDENTS))
    with contextlib.suppress(AttributeError, KeyError, TypeError):
        profile = Profile.from_json(document["profile"])
        return Contact(**document["contact"]), latest_versions(document["incidents"]), profile
    return Contact(), [], None


def write_observed(path: Path, incidents: Sequence[Incident]) -> None:
    write_json(path.with_suffix(OBSERVED), [incident.to_json() for incident in incidents])


def read_observed(path: Path) -> list[Incident]:
    document = read_json(path.with_suffix(OBSERVED))
    return latest_versions(document) if isinstance(document, list) else []


def write_last_error(path: Path, incident: Incident) -> None:
    write_json(path.with_suffix(LAST_ERROR), incident.to_json())


def read_last_error(path: Path) -> Incident | None:
    return Incident.from_json(read_json(path.with_suffix(LAST_ERROR)))


def read_aborting_thread(path: Path) -> str | None:
    """The name of the thread on which the rank got SIGABRT, if it did."""
    try:
        return os.readlink(os.fsencode(path.with_suffix(ABORT))).decode(errors="replace")
    except OSError:
        return None
