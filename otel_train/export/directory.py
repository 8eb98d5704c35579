"""The private directory where a node's ranks and their endpoint meet."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import socket
import stat
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from otel_train.core import launch
from otel_train.core.interruptions import pass_on_interruption, tolerating
from otel_train.core.settings import ExportSettings
from otel_train.version import __version__

# How long an ended rank stays on show, and the endpoint outlives its last rank.
ENDED_SECONDS = 120.0
MAX_FILE_BYTES = 1 << 20

ENDPOINT_LOCK = "endpoint.lock"
ENDPOINT_ADDRESS = "endpoint.address"
# Its presence asks the endpoint to leave.
ENDPOINT_YIELD = "endpoint.yield"
# Each holds the monotonic time at which the latest delivery read the ranks' files.
SCRAPED = "scraped"
PUSHED = "pushed"
FORWARDED = "forwarded"  # logs and traces
# The name of a snapshot file that the endpoint has had to leave out.
DAMAGED = "damaged"

_OTLP_VARIABLES = ("OTEL_EXPORTER_OTLP_", "OTEL_METRIC_EXPORT_")
_RESOURCE_VARIABLES = ("OTEL_RESOURCE_ATTRIBUTES", "OTEL_SERVICE_NAME")

_encode = json.JSONEncoder(check_circular=False, allow_nan=False, separators=(",", ":")).encode

# What a forked child must let go of, so that it holds no socket or lock of ours.
close_in_child: set[Callable[[], None]] = set()


def _after_fork() -> None:
    while close_in_child:
        with tolerating(OSError):
            close_in_child.pop()()


os.register_at_fork(after_in_child=_after_fork)


def digest(*parts: object, length: int = 8) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:length]


def _variables(prefixes: tuple[str, ...]) -> list[tuple[str, str]]:
    return sorted(item for item in os.environ.items() if item[0].startswith(prefixes))


def otlp_digest() -> str:
    """Equal in two processes that would push to the same collector in the same way."""
    return digest(_variables(_OTLP_VARIABLES))


def users_directory() -> Path:
    # Not TMPDIR: schedulers may point it at a network file system, or give each task its own.
    base = Path(os.environ.get("OTEL_TRAIN_RUNTIME_DIR") or "/tmp").absolute()
    return base / f"otel-train-{os.geteuid()}"


def starts_directory() -> Path:
    """Where the starts of runs that have no log are recorded."""
    return users_directory() / "starts"


def sidecar_directory(settings: ExportSettings) -> Path:
    """Where `otel-train serve` waits for ranks, whatever their address, resource and version.

    Every release must arrive at this name, since a sidecar's image is updated apart from the job's.
    """
    collector = otlp_digest() if "otlp" in settings.exporters else None
    name = digest(socket.gethostname(), launch.scheduler_job(), settings.exporters, collector)
    return users_directory() / name


def group_directory(settings: ExportSettings) -> Path:
    """One directory for each user, node, scheduler job and set of exporter settings."""
    sidecar = sidecar_directory(settings)
    rest = digest(settings, _variables(_OTLP_VARIABLES + _RESOURCE_VARIABLES), __version__)
    return sidecar.with_name(sidecar.name + rest)


def servable_directories(settings: ExportSettings) -> list[Path]:
    """Those that a sidecar with these settings may serve: its own, and those of the ranks."""
    sidecar = sidecar_directory(settings)
    return sorted(sidecar.parent.glob(f"{sidecar.name}*"))


def read_address(directory: Path) -> dict[str, Any]:
    """What the last endpoint here published: its host and port and, once it served, its pid.

    With the pid come whether it is a sidecar, and its `otlp_digest`.
    """
    address = read_json(directory / ENDPOINT_ADDRESS)
    return address if isinstance(address, dict) else {}


def has_sidecar(directory: Path) -> bool:
    """Whether the last endpoint to serve here was `otel-train serve`."""
    return bool(read_address(directory).get("sidecar"))


def is_own(directory: Path) -> bool:
    """Whether it is a directory, and no link to one, that only this user can write to."""
    try:
        status = directory.lstat()
    except OSError:
        return False
    is_closed = not status.st_mode & 0o022
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and is_closed


def prepare(directory: Path) -> None:
    """Make the directory, and refuse one that another user could write to."""
    directory.parent.parent.mkdir(parents=True, exist_ok=True)
    for path in (directory.parent, directory):
        with contextlib.suppress(FileExistsError):
            path.mkdir(mode=0o700)
        status = path.lstat()
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid():
            raise PermissionError(f"{path} is not a directory that this user owns")
        if status.st_mode & 0o077:
            path.chmod(0o700)


def fill_standard_descriptors() -> None:
    """If stdin, stdout or stderr is closed, a file of ours would take its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def open_private(path: Path | str, flags: int = os.O_RDWR | os.O_CREAT) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def is_same_file(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.lstat(path))
    except OSError:
        pass_on_interruption()
        return False


def write_json(path: Path, value: Any) -> None:
    """Replace the file atomically."""
    draft = f"{path}.{os.getpid()}-{threading.get_ident()}.draft"
    try:
        _write_new(draft, _encode(value).encode())
        os.replace(draft, path)
    except OSError:
        Path(draft).unlink(missing_ok=True)
        raise


def _write_new(path: str, data: bytes) -> None:
    """With bare system calls, since a file object would add four more to each publication."""
    descriptor = open_private(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    try:
        try:
            # ext4 flushes a file that replaces another, unless its blocks are there already.
            os.posix_fallocate(descriptor, 0, len(data))
        except (AttributeError, OSError):
            pass_on_interruption()
        while data:
            data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


def read_json(path: Path, max_bytes: int = MAX_FILE_BYTES) -> Any:
    """The file's value, or None unless it is a plain file of JSON within the size limit."""
    try:
        descriptor = open_private(path, os.O_RDONLY)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode) or status.st_size > max_bytes:
                return None
            return json.loads(os.read(descriptor, status.st_size))
        finally:
            os.close(descriptor)
    except (OSError, ValueError, RecursionError):
        pass_on_interruption()
        return None
