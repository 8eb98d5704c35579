"""The rules that name the node in a network fault, by the criterion of core/network.py."""

from __future__ import annotations

from deploy.generator.ends import STEPPED
from deploy.generator.promql import (
    ENDING,
    MACHINE,
    RUN,
    WINDOW,
    Rules,
    if_only_one,
    series,
)
from deploy.generator.ranks import COMPLETE, HOSTS
from otel_train.core import network
from otel_train.core.network import LINK_DROP, OUT_OF_ORDER, PORT_ERROR, RETRANSMISSION

# At most one host of a run, with the time at which it was found. It stays until the next step.
SUSPECT = "run:train_host_network_errors:suspect"
# By `kind`, in the window: the highest count of any host, and the hosts that stand out.
HIGHEST = "run:train_host_network_errors:max_increase"
STANDING_OUT = "host:train_host_network_errors:high"
_RISE = "host:train_host_network_errors:increase"
_USUAL = "run:train_host_network_errors:usual"
_SHARE = "host:train_host_network_errors:share"
_FOUND = "run:train_host_network_errors:found"
_FOUND_SINCE = "run:train_host_network_errors:found_since"
_HOST, _KIND = f"{RUN}, {MACHINE}", f"{RUN}, kind"


def _of(name: str, *kinds: str) -> str:
    return f'{name}{{kind=~"{"|".join(kinds)}"}}'


def _if_alone(hosts: str) -> str:
    return f"group by ({_HOST}) ({hosts}) {if_only_one(hosts)}"


def _usual(times: float) -> str:
    return f"on ({_KIND}) group_left () {times} * {_USUAL}"


def rules() -> Rules:
    yield _RISE, f"sum by ({_HOST}, kind) (increase({series('network_errors')}[{WINDOW}]))"
    yield HIGHEST, f"max by ({_KIND}) ({_RISE})"
    rest = f"{_RISE} unless topk by ({_KIND}) ({network.INVOLVED}, {_RISE})"
    yield _USUAL, f"quantile by ({_KIND}) (0.5, {rest})\nor min by ({_KIND}) ({_RISE})"
    many = " or ".join(f"{_of(_RISE, kind)} >= {least}" for kind, least in network.LEAST.items())
    yield STANDING_OUT, f"({many}) >= {_usual(network.CONTRAST)}\nor {_of(_RISE, LINK_DROP)} > 0"
    tcp = f"({_of(_RISE, RETRANSMISSION, OUT_OF_ORDER)} and on ({_KIND}) {STANDING_OUT})"
    excess = f"({tcp} - {_usual(network.BACKGROUND)} > 0)"
    yield _SHARE, f"{excess} / on ({_KIND}) group_left () sum by ({_KIND}) {excess}"
    yield _FOUND, f"time() * ({_found()})"
    # Hosts that lose their links together are scraped one by one, so the first seems to be alone.
    yield _FOUND_SINCE, f"({_FOUND_SINCE} and {_FOUND}) or {_FOUND}"
    confirmed = f"{_FOUND} and {_FOUND_SINCE} < time() - 1.5 * ${{intervalSeconds}}"
    # The window has moved past a link's drop by the time that the hang pages.
    yield (
        SUSPECT,
        f"last_over_time({SUSPECT}[{ENDING}])"
        f" > on ({RUN}) group_left () {STEPPED}\n"
        f"or on ({RUN}) ({confirmed})",
    )


def _found() -> str:
    drops, errors = (_of(STANDING_OUT, kind) for kind in (LINK_DROP, PORT_ERROR))
    both = f"sum by ({_HOST}) ({_SHARE})"
    leading = f"{both} > on ({RUN}) group_left () max by ({RUN}) ({both}) - {network.LEAD}"
    uncounted = f"{HOSTS} unless on ({_HOST}) {_of(_RISE, RETRANSMISSION)}"
    return (
        f"{_if_alone(drops)}\n"
        f"or {_if_alone(errors)} unless on ({RUN}) {drops}\n"
        f"or {_if_alone(leading)}\n"
        f"  and count by ({_HOST}) ({_SHARE} >= {network.LEAST_SHARE}) == 2\n"
        f"  and {both} <= {network.MOST_SHARES}\n"
        f"  and on ({RUN}) {COMPLETE} unless on ({RUN}) ({drops} or {errors} or {uncounted})"
    )
