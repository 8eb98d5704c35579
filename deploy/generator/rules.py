"""The rule groups as YAML: with placeholders for the chart, and filled in for plain Prometheus."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from deploy.generator import recording
from deploy.generator.alert import Alert
from deploy.generator.alerts import ALERTS
from deploy.generator.promql import Rules
from otel_train.core import criteria

CHART = Path(__file__).parents[1] / "helm" / "otel-train"
_HEADER = "# Written by scripts/generate.py from deploy/generator.\n"
# Between evaluations of the trends, which look back this far for a rank's last word.
_LONGEST_SECONDS = 120
# The chart's thresholds whose defaults are those of `why`. Its times are longer, since they page.
_SHARED_THRESHOLDS = {
    "stallSteps": criteria.STALL_STEPS,
    "stragglerShare": criteria.SLOW_SHARE,
    "dataShare": criteria.DATA_BOUND_SHARE,
}
_VARIABLES = (
    "{{ with $labels.run_id }}var-run={{ urlquery . }}{{ end }}"
    "{{ with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}"
)


class _Dumper(yaml.SafeDumper):
    """Writes long expressions, and texts that the chart fills in, as YAML blocks."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # A block holds any text, so no value that the chart fills in can break its quoting.
        is_block = "\n" in value or ("${" in value and " " in value)
        return super().represent_scalar(tag, value, "|" if is_block else style)


def _alert(alert: Alert, linked: bool) -> dict[str, Any]:
    description = f"{alert.advice} To learn more, run: {alert.command}"
    annotations = {"summary": alert.subject + alert.summary, "description": description}
    if linked:  # the chart puts Grafana's address in front, or takes the link out
        annotations["dashboard_url"] = f"/d/otel-train-{alert.board}?{_VARIABLES}"
    return {
        "alert": alert.name,
        "expr": alert.expression.strip(),
        **({"for": f"${{{alert.wait}}}s"} if alert.wait else {}),
        "labels": {"severity": alert.severity},
        "annotations": annotations,
    }


def template(*, linked: bool = True) -> str:
    """Within a group, each rule sees what those before it found at the same moment."""

    def group(name: str, interval: str, records: Rules, alerts: Iterable[Alert]) -> dict[str, Any]:
        rules = [{"record": record, "expr": expression} for record, expression in records]
        rules += [_alert(alert, linked) for alert in alerts]
        return {"name": name, "interval": f"${{{interval}}}s", "rules": rules}

    groups = [
        group("otel-train", "intervalSeconds", recording.of_status(), ALERTS),
        group("otel-train-trends", "trendSeconds", recording.of_trends(), ()),
    ]
    return _HEADER + yaml.dump({"groups": groups}, Dumper=_Dumper, sort_keys=False, width=1000)


def chart_values() -> str:
    """The chart's values.yaml, which is written by hand but for the shared thresholds."""
    text = (CHART / "values.yaml").read_text(encoding="utf-8")
    for name, value in _SHARED_THRESHOLDS.items():
        text = re.sub(rf"(?m)^  {name}: .*$", f"  {name}: {value}", text)
    return text


def filled(overrides: Mapping[str, float] | None = None) -> str:
    """With the chart's default thresholds, but for `overrides`."""
    defaults = yaml.safe_load(chart_values())["thresholds"]
    values = {**defaults, "keepLabels": "", **(overrides or {})}
    values["trendSeconds"] = min(4 * values["intervalSeconds"], _LONGEST_SECONDS)
    return re.sub(r"\$\{(\w+)\}", lambda match: str(values[match[1]]), template(linked=False))
