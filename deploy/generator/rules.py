"""The rule group as YAML: with placeholders for the chart, and filled in for plain Prometheus."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from deploy.generator import recording
from deploy.generator.alerts import ALERTS, Alert

CHART = Path(__file__).parents[1] / "helm" / "otel-train"
_HEADER = "# Written by scripts/generate.py from deploy/generator.\n"


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # A block holds any text, so no value that the chart fills in can break its quoting.
        is_block = "\n" in value or ("${" in value and " " in value)
        return super().represent_scalar(tag, value, "|" if is_block else style)


def _alert(alert: Alert) -> dict[str, Any]:
    return {
        "alert": alert.name,
        "expr": alert.expression.strip(),
        **({"for": f"${{{alert.wait}}}s"} if alert.wait else {}),
        "labels": {"severity": alert.severity},
        "annotations": {"summary": "Run {{ $labels.run_id }}: " + alert.summary},
    }


def template() -> str:
    """One group, so that each rule sees what those before it found at the same moment."""
    records = [{"record": name, "expr": expression} for name, expression in recording.rules()]
    group = {
        "name": "otel-train",
        "interval": "${intervalSeconds}s",
        "rules": [*records, *map(_alert, ALERTS)],
    }
    return _HEADER + yaml.dump({"groups": [group]}, Dumper=_Dumper, sort_keys=False, width=1000)


def filled(overrides: Mapping[str, float] | None = None) -> str:
    """With the chart's default thresholds, but for `overrides`."""
    defaults = yaml.safe_load((CHART / "values.yaml").read_text(encoding="utf-8"))["thresholds"]
    values = {**defaults, "keepLabels": "", **(overrides or {})}
    return re.sub(r"\$\{(\w+)\}", lambda match: str(values[match[1]]), template())
