"""The kinds of a host's network errors, and when they name a node.

An InfiniBand port counts the faults of its own link. TCP's counters are of paths: a lost packet is
retransmitted at one end, and those behind it arrive out of order at the other. The host with the
most retransmissions is therefore often a healthy one, which sends to the faulty one.

The diagnosis calls `suspect`, and deploy/generator/network.py says the same in PromQL.
"""

from __future__ import annotations

from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

RETRANSMISSION = "tcp_retransmission"
OUT_OF_ORDER = "tcp_out_of_order"
PORT_ERROR = "infiniband_error"
LINK_DROP = "infiniband_link_drop"

# A rank's profile has the errors from this long before its last step.
RECENT_SECONDS = 60.0
# A kind's usual count is the median of the hosts beyond this many highest, which may be a faulty
# node and its two neighbours in a ring. With no further host, it is the lowest.
INVOLVED = 3
# A host stands out with this many times the usual count, and at least these many.
CONTRAST = 10
LEAST = {PORT_ERROR: 100, RETRANSMISSION: 100, OUT_OF_ORDER: 30}
# A host's share of a kind is taken of what the hosts have beyond this many times the usual count.
BACKGROUND = 2
# A node whose link loses packets is at one end of each loss, so its shares of the two TCP kinds
# add up to about 1, and its peers split the rest. It must have this much of each,
LEAST_SHARE = 0.3
# no more than this in all, or the other ends are outside the job,
MOST_SHARES = 1.4
# and this much more than any other host, or it may only be the faulty node's busiest peer.
LEAD = 0.25

Errors = Mapping[str, Mapping[str, float]]  # by host and by kind, in one period


class Suspect(NamedTuple):
    """The host that the network's counters name, and the kind of error that names it."""

    host: str
    kind: str


def standing_out(errors: Errors, kind: str) -> list[str]:
    """The hosts that have far more of this kind than the rest, the highest first."""
    counts = _counts(errors, kind)
    bar = 1 if kind == LINK_DROP else max(LEAST[kind], CONTRAST * _usual(counts))
    return sorted((host for host in counts if counts[host] >= bar), key=lambda host: -counts[host])


def suspect(errors: Errors, *, has_every_host: bool) -> Suspect | None:
    """Links that go bad on several hosts at once more likely share a switch, so none is named."""
    for kind in (LINK_DROP, PORT_ERROR):
        if hosts := standing_out(errors, kind):
            return Suspect(hosts[0], kind) if len(hosts) == 1 else None
    kinds = RETRANSMISSION, OUT_OF_ORDER
    if not has_every_host or not all(standing_out(errors, kind) for kind in kinds):
        return None
    shares = [_shares(_counts(errors, kind)) for kind in kinds]
    own = {host: [of_kind.get(host, 0.0) for of_kind in shares] for host in errors}
    highest = max(map(sum, own.values()))
    first, *close = (host for host in own if sum(own[host]) > highest - LEAD)
    is_clear = not close and min(own[first]) >= LEAST_SHARE and highest <= MOST_SHARES
    return Suspect(first, RETRANSMISSION) if is_clear else None


def _counts(errors: Errors, kind: str) -> dict[str, float]:
    return {host: own[kind] for host, own in errors.items() if kind in own}


def _usual(counts: Mapping[str, float]) -> float:
    ordered = sorted(counts.values())
    return median(ordered[:-INVOLVED] or ordered[:1] or [0])


def _shares(counts: Mapping[str, float]) -> dict[str, float]:
    background = BACKGROUND * _usual(counts)
    excess = {host: count - background for host, count in counts.items() if count > background}
    total = sum(excess.values())
    return {host: count / total for host, count in excess.items()}
