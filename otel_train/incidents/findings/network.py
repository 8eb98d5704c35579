"""What the hosts' network counters add to a hang, a failure or a wait that no rank has caused."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from otel_train.core import formats, network
from otel_train.core.evidence import SlowStep
from otel_train.core.network import LINK_DROP, OUT_OF_ORDER, PORT_ERROR, RETRANSMISSION, Errors
from otel_train.core.rank_state import RankState
from otel_train.incidents import words
from otel_train.incidents.finding import Finding, Section, numbers
from otel_train.incidents.run_state import RunState

_RECENTLY = "since a minute before the last step"
_NOUNS = {
    LINK_DROP: "InfiniBand link drop",
    PORT_ERROR: "InfiniBand error",
    RETRANSMISSION: "TCP retransmission",
    OUT_OF_ORDER: "out-of-order TCP packet",
}
_HOSTS_SHOWN = 3


def elaborate(finding: Finding, run: RunState) -> Finding:
    if finding.ranks or not _may_be_the_network(finding, run):
        return finding
    if len(hosts := {rank.host for rank in run.ranks}) < 2:
        return finding
    recent = _by_host(run, lambda rank: rank.profile.network_errors if rank.profile else {})
    recent = recent if _is_recent(finding) else {}
    if found := network.suspect(recent, has_every_host=hosts == set(recent) and not run.missing):
        return _naming(finding, run, found, recent[found.host])
    # Errors at some other time of the run may have nothing to do with this, so they name no node.
    errors = recent or _by_host(run, lambda rank: rank.snapshot.network_errors)
    period = _RECENTLY if recent else "since the run began"
    detail = _lead(errors, period) or _nothing(len(errors), len(hosts), period)
    return replace(finding, details=(*finding.details, detail))


def _may_be_the_network(finding: Finding, run: RunState) -> bool:
    if finding.kind == "crash" and any(rank.is_stalled for rank in run.ranks):
        return False  # the stall's finding has it
    sections = {
        "stall": Section.CURRENT,
        "crash": Section.CURRENT,
        "slow_step": Section.PAST,
        "waiting": Section.SPEED,
    }
    return sections.get(finding.kind) == finding.section


def _is_recent(finding: Finding) -> bool:
    """Only slow steps can be over."""
    slow, rank = finding.incident, finding.origin
    if not (slow and rank and isinstance(slow.evidence, SlowStep)) or slow.evidence.is_lasting:
        return True
    return (slow.last_at or slow.began_at) > rank.seen_at - network.RECENT_SECONDS


def _by_host(run: RunState, read: Callable[[RankState], Mapping[str, float]]) -> Errors:
    return {rank.host: errors for rank in run.ranks if (errors := read(rank))}


def _amount(errors: Mapping[str, float], kind: str) -> str:
    return formats.count(round(errors[kind]), _NOUNS[kind])


def _naming(
    finding: Finding, run: RunState, found: network.Suspect, errors: Mapping[str, float]
) -> Finding:
    host, ranks = found.host, [rank for rank in run.ranks if rank.host == found.host]
    if found.kind == RETRANSMISSION:
        sentence = f"The network loses packets to and from {host}."
        counted = f"{_amount(errors, RETRANSMISSION)} and {_amount(errors, OUT_OF_ORDER)}"
        rest = "Its peers share the other ends of those losses."
        tool = "`ip -s link` and `ethtool -S`"
    else:
        did = "went down" if found.kind == LINK_DROP else "has errors"
        sentence = f"An InfiniBand link of {host} {did}."
        counted, rest = _amount(errors, found.kind), "No other host stands out."
        tool = "`ibstat` and `perfquery`"
    blamed = numbers(ranks)
    return replace(
        finding,
        sentence=f"{finding.sentence} {sentence}",
        ranks=blamed,
        affected=tuple(number for number in finding.affected if number not in blamed),
        details=(*finding.details, f"{words.capitalised(_RECENTLY)}, {host} had {counted}. {rest}"),
        advice=f"Check the adapter, the cable and the switch's port of {host}, with {tool}.",
        incident=None,
        origin=ranks[0],
    )


def _lead(errors: Errors, period: str) -> str | None:
    """The hosts that stand out, where that is not enough to name one."""
    high = {kind: hosts for kind in _NOUNS if (hosts := network.standing_out(errors, kind))}
    if not high:
        return None
    parts = []
    for kind, hosts in high.items():
        shown = [f"{host} ({errors[host][kind]:,.0f})" for host in hosts[:_HOSTS_SHOWN]]
        if more := len(hosts) - len(shown):
            shown.append(formats.count(more, "more host"))
        parts.append(f"{_NOUNS[kind]}s on {formats.listed(shown)}")
    doubt = (
        "A healthy host counts these too if its peer's link is bad"
        if high.keys() <= {RETRANSMISSION, OUT_OF_ORDER}
        else "These may come from a shared switch, or from another time"
    )
    return (
        f"{words.capitalised(period)}, the counters show {'; '.join(parts)}. {doubt}, so we "
        "cannot tell which node is at fault."
    )


def _nothing(counted: int, hosts: int, period: str) -> str:
    whose = "The hosts' network counters"
    if 0 < counted < hosts:
        whose = f"The network counters of {counted:,} of the {hosts:,} hosts"
    show = f"show nothing unusual {period}" if counted else "are not known"
    return f"{whose} {show}, so we cannot tell whether a node's network is at fault."


ELABORATE = elaborate
