"""The right to be a directory's endpoint: a lock, and the socket that goes with it."""

from __future__ import annotations

import errno
import fcntl
import os
import socket
import time
from pathlib import Path

from otel_train.export.directory import (
    ENDPOINT_ADDRESS,
    ENDPOINT_LOCK,
    ENDPOINT_YIELD,
    close_in_child,
    is_same_file,
    open_private,
    read_address,
    write_json,
)
from otel_train.export.rank_files import live_ranks

_PORTS_TO_TRY = 100
_HANDOVER_SECONDS = 1.0


def url(host: str, port: int, *, local: bool = False) -> str:
    """`local` asks for the URL to use from this machine, and not the one to give to others."""
    if host in ("0.0.0.0", "::"):
        host = "localhost" if local else socket.gethostname()
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/metrics"


def published_port(directory: Path) -> int | None:
    port = read_address(directory).get("port")
    return port if isinstance(port, int) else None


class EndpointLease:
    """One process holds it at a time, and is then the endpoint for the directory's ranks."""

    def __init__(self, directory: Path, lock: int) -> None:
        self.directory = directory
        self.lock: int | None = lock
        self.listener: socket.socket | None = None
        # What the last holder published. It holds a pid if that endpoint got as far as serving.
        self.predecessor: dict[str, object] = {}
        close_in_child.add(self.release)

    @classmethod
    def take(cls, directory: Path) -> EndpointLease | None:
        """None while another process has it. flock, since that passes to the helper process."""
        lease = cls(directory, lock := open_private(f"{directory}/{ENDPOINT_LOCK}"))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            lease.release()
            if isinstance(error, BlockingIOError):
                return None
            raise
        lease.predecessor = read_address(directory)
        for stale in (ENDPOINT_YIELD, ENDPOINT_ADDRESS):
            (directory / stale).unlink(missing_ok=True)
        return lease

    def listen(self, host: str, port: int, *, patient: bool = False, exact: bool = False) -> int:
        """Bind `port` or, unless `exact`, the next free one. Scrapes queue from here on.

        `patient` allows for a former endpoint of ours that has yet to let go of the port.
        """
        deadline = time.monotonic() + _HANDOVER_SECONDS
        patient = self._ask_idle_neighbours_for(port) or patient
        candidate = port
        while self.listener is None:
            try:
                self.listener = bind(host, candidate)
            except OSError as error:
                if not is_in_use(error):
                    raise
                if patient and time.monotonic() < deadline:
                    time.sleep(0.02)
                elif exact or candidate >= min(port + _PORTS_TO_TRY, 65535):
                    raise
                else:
                    candidate += 1
        bound: int = self.listener.getsockname()[1]
        write_json(self.directory / ENDPOINT_ADDRESS, {"host": host, "port": bound})
        return bound

    def _ask_idle_neighbours_for(self, port: int) -> bool:
        """The endpoint of this user's last job gives way to the next job."""
        asked = False
        for neighbour in self.directory.parent.iterdir():
            if published_port(neighbour) == port and not live_ranks(neighbour):
                (neighbour / ENDPOINT_YIELD).touch()
                asked = asked or is_taken(neighbour)
        return asked

    def is_held(self) -> bool:
        return self.lock is not None and is_same_file(self.lock, self.directory / ENDPOINT_LOCK)

    def is_asked_for(self) -> bool:
        return (self.directory / ENDPOINT_YIELD).exists()

    def release(self) -> None:
        """Close this process's copies. A helper that has inherited them keeps the lease."""
        close_in_child.discard(self.release)
        if self.listener is not None:
            self.listener.close()
        if self.lock is not None:
            descriptor, self.lock = self.lock, None
            os.close(descriptor)


def is_in_use(error: OSError) -> bool:
    return error.errno == errno.EADDRINUSE


def is_taken(directory: Path) -> bool:
    if (lease := EndpointLease.take(directory)) is not None:
        lease.release()
    return lease is None


def has_holder(directory: Path) -> bool:
    """Unlike `is_taken`, this changes nothing in the directory."""
    try:
        lock = open_private(directory / ENDPOINT_LOCK, os.O_RDONLY)
    except OSError:
        return False
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked just now would keep it
    except OSError:
        return True
    finally:
        os.close(lock)
    return False


def bind(host: str, port: int) -> socket.socket:
    addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    # "localhost" may list ::1 first, where a scraper of 127.0.0.1 would not find us.
    family, _, _, _, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
    both = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(address, family=family, backlog=256, dualstack_ipv6=both)
