"""Starts a module of ours in a process that is no child of the script's."""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from otel_train.core.interruptions import tolerating

# It forks at once, so that the script has nothing to wait for or reap.
_BOOTSTRAP = """\
import importlib, json, os, signal, sys
if os.fork(): os._exit(0)
signal.pthread_sigmask(signal.SIG_SETMASK, ())
package, *others = json.loads(sys.argv[1])
sys.path[:] = [package, *sys.path[1:], *others]
importlib.import_module(sys.argv[2]).main(sys.argv[3:])
"""
_FORK_SECONDS = 1.0


def start(
    module: str, arguments: Sequence[object], descriptors: Sequence[int]
) -> subprocess.Popen[bytes]:
    """Call the module's `main` with the arguments as text, where None is empty.

    Gives the process that forks the helper, which has ended unless Python is very slow to start.
    """
    if not sys.executable or getattr(sys, "frozen", False):
        raise OSError("there is no Python interpreter to start")
    paths = [str(Path(__file__).parents[2]), *(os.path.abspath(path) for path in sys.path)]
    texts = ["" if argument is None else str(argument) for argument in arguments]
    starter = subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, json.dumps(paths), module, *texts],
        pass_fds=descriptors,
        env=_variables(),
        cwd="/",
        # torchrun kills the rank's process group, and waits for its pipes to close.
        start_new_session=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    with tolerating(subprocess.TimeoutExpired):  # or the script's os.wait() would find it
        starter.wait(_FORK_SECONDS)
    return starter


def _variables() -> dict[str, str]:
    # PYTHONPATH may hold a sitecustomize, such as opentelemetry-instrument's.
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    for name, value in variables.items():
        if value and re.fullmatch(r"OTEL_EXPORTER_OTLP_\w*(CERTIFICATE|CLIENT_KEY)", name):
            variables[name] = os.path.abspath(value)  # the helper leaves this directory
    return variables
