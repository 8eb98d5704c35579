"""Ports that stay free until a test's server gets to bind them, which may take many seconds.

The kernel could meanwhile give a port of its own choosing to another test. So ours lie below its
range, between Ray's and torchrun's, and each test process has a block of them to itself.
"""

import contextlib
import functools
import itertools
import socket

_BLOCK = 1000
_SPACING = 4  # an endpoint whose port is taken tries the next ones


@functools.cache
def _block():
    """The socket on the block's first port is the claim, and lasts as long as the process."""
    claim = socket.socket(type=socket.SOCK_DGRAM)
    for first in range(20000, 29000, _BLOCK):
        with contextlib.suppress(OSError):
            claim.bind(("127.0.0.1", first))
            return claim, itertools.cycle(range(first, first + _BLOCK, _SPACING))
    raise AssertionError("other test processes hold every block of ports")


def free_port():
    _, ports = _block()
    for port in itertools.islice(ports, _BLOCK // _SPACING):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("every port of this process's block is in use")
