"""What an alert consists of, and the pieces that alerts share."""

from __future__ import annotations

from dataclasses import dataclass

from deploy.generator import network
from deploy.generator.promql import (
    MACHINE,
    RUN,
)

POD = "{{ with $labels.pod }} (pod {{ . }}){{ end }}"
NODE = "{{ or $labels.node $labels.host }}"
RANK = f"rank {{{{ $labels.rank }}}} on {NODE}{POD}"
PLACE = "{{ with $labels.place }} in {{ . }}{{ end }}"
NETWORK = (
    "{{ if and $labels.host (not $labels.rank) }}"
    f" The network errors point to {NODE}{POD}.{{{{ end }}}}"
)
PERCENT = "{{ $value | humanizePercentage }}"
DURATION = "{{ $value | humanizeDuration }}"


def _option(name: str, label: str) -> str:
    """A label as a command's option. It is quoted for the shell unless it is a plain word."""
    return (
        f"{{{{ with $labels.{label} }}}} --{name}{{{{ if match `^\\w[\\w.-]*$` . }}}} {{{{ . }}}}"
        "{{ else }}='{{ reReplaceAll `'` `'\\''` . }}'{{ end }}{{ end }}"
    )


# The chart may put another address in its place.
_PROMETHEUS = "{{ $externalURL }}"
NAMESPACE = _option("namespace", "namespace")
_WHY = f"otel-train why --prometheus {_PROMETHEUS}{_option('run', 'run_id')}{NAMESPACE}"


@dataclass(frozen=True)
class Alert:
    """One alerting rule, with the text that its reader gets."""

    name: str
    severity: str
    expression: str
    summary: str  # follows the subject
    advice: str  # the first thing to do
    wait: str | None = None  # the threshold that holds the alert's `for`
    board: str = "run"
    subject: str = "Run {{ $labels.run_id }}: "
    command: str = _WHY  # that answers it


def unless_explained_by(*alerts: str, labels: str = RUN) -> str:
    return f'unless on ({labels}) ALERTS{{alertname=~"{"|".join(alerts)}"}}'


def with_faulty_network(alert: str, expression: str) -> str:
    """An alert that names no rank gets the node whose network is at fault, and keeps it."""
    named = f'ALERTS{{alertname="{alert}", host!="", rank=""}} or on ({RUN}) {network.SUSPECT}'
    nodes = f"topk by ({RUN}) (1, group by ({RUN}, {MACHINE}) ({named}))"
    return (
        f"(({expression}) * on ({RUN}, rank) group_left ({MACHINE}) {nodes}\n"
        f"or on ({RUN}) ({expression}))"
    )
