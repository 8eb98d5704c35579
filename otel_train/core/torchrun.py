"""What the torchrun agent that started this process says about the job as a whole."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import urllib.parse
from itertools import pairwise
from pathlib import Path

_PROGRAM = re.compile(r"(^|/)torchrun$|^(-m)?torch\.distributed\.(run|launch)$")
# With --no-python, a shell or two may stand between the agent and its worker.
_GENERATIONS = 6
_DEFAULT_PORT = 29400


def is_agents_worker() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ or "TORCHELASTIC_RESTART_COUNT" in os.environ


def may_restart() -> bool:
    """Whether the agent may start its workers anew, after a failure or as nodes come and go."""
    if not is_agents_worker():
        return False
    least, _, most = _option("nnodes").partition(":")
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS") != "0" or most not in ("", least)


def rendezvous() -> tuple[str, int] | None:
    """The host and port at which the agents meet, if they were given."""
    try:
        url = urllib.parse.urlsplit(f"//{_option('rdzv_endpoint')}")
        return (url.hostname, url.port or _DEFAULT_PORT) if url.hostname else None
    except ValueError:
        return None


def _option(name: str) -> str:
    """torchrun hands few of its options on. Its command line outranks its PET_ variables."""
    if not is_agents_worker():
        return ""
    for word, following in pairwise([*_command_line(os.getppid()), ""]):
        option, equals, value = word.partition("=")
        if option.replace("-", "_") == f"__{name}":
            return (value if equals else following).strip()
    return os.environ.get(f"PET_{name.upper()}", "").strip()


@functools.lru_cache(1)
def _command_line(pid: int) -> tuple[str, ...]:
    """That of the nearest agent among this process and its ancestors."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        for _ in range(_GENERATIONS):
            words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).split("\0")
            if any(map(_PROGRAM.search, words)):
                return tuple(words)
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return ()
