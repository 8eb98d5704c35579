"""Gives a real Prometheus a past at once, with the markers of staleness that its scrapes leave."""

import functools
import struct
import urllib.request

from tests.support.processes import Prometheus

_STALE = struct.pack("<Q", 0x7FF0000000000002)


class Receiver(Prometheus):
    flags = ("--web.enable-remote-write-receiver",)

    def __init__(self, node):
        super().__init__(node, None)

    def write(self, series):
        """Pairs of labels and samples. A sample is a time and a value, which is None if stale.

        Prometheus takes nothing that is an hour older than what it had before the call.
        """
        message = b"".join(
            _field(1, b"".join([*map(_label, sorted(labels.items())), *map(_sample, samples)]))
            for labels, samples in series
        )
        # Snappy's format allows a message to be one literal.
        body = _varint(len(message)) + b"\xfc" + struct.pack("<I", len(message) - 1) + message
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"{self.url}/api/v1/write", body, 120).close()


@functools.lru_cache(4096)
def _varint(number):
    groups = [number >> shift & 0x7F for shift in range(0, number.bit_length() or 1, 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def _field(number, content):
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


@functools.lru_cache(4096)
def _label(pair):
    return _field(1, _field(1, pair[0].encode()) + _field(2, pair[1].encode()))


@functools.lru_cache(4096)
def _sample(pair):
    at, value = pair
    number = _STALE if value is None else struct.pack("<d", value)
    return _field(2, b"\x09" + number + b"\x10" + _varint(round(at * 1000)))
