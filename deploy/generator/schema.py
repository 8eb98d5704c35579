"""The chart's values schema."""

from __future__ import annotations

from typing import Any

import yaml

from deploy.generator.alerts import ALERTS
from deploy.generator.rules import CHART

Schema = dict[str, Any]

_FLAG = {"type": "boolean"}
_TEXT = {"type": "string"}
_ALERT = {"enum": [alert.name for alert in ALERTS]}
_TEXTS = {"type": "object", "additionalProperties": _TEXT}


def _only(*optional: str, **properties: Schema) -> Schema:
    """A misspelt key is an error, and not a setting that silently does nothing."""
    return {
        "type": "object",
        "additionalProperties": False,
        "required": [name for name in properties if name not in optional],
        "properties": properties,
    }


def _list(items: Schema) -> Schema:
    return {"type": "array", "uniqueItems": True, "items": items}


def _matching(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^{pattern}$"}


def _threshold(name: str) -> Schema:
    if name.endswith("Seconds"):
        return {"type": "integer", "minimum": 1, "maximum": 30 * 86400}
    is_share = name.endswith(("Share", "Drop"))
    return {"type": "number", "exclusiveMinimum": 0, **({"maximum": 1} if is_share else {})}


def values_schema() -> Schema:
    thresholds = yaml.safe_load((CHART / "values.yaml").read_text(encoding="utf-8"))["thresholds"]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        **_only(
            "global",
            prometheusRelease=_TEXT,
            labels=_TEXTS,
            podMonitor=_only(
                enabled=_FLAG,
                port=_matching("[a-z0-9-]{1,15}"),
                interval=_matching("[1-9][0-9]*[sm]"),
                matchLabels=_TEXTS,
                namespaces=_list(_TEXT),
                podLabels=_list(_matching("[A-Za-z][A-Za-z0-9_./-]*")),
            ),
            rules=_only(
                enabled=_FLAG,
                keepLabels=_list(_matching("[A-Za-z][A-Za-z0-9_]*")),
                disabledAlerts=_list(_ALERT),
                severities=_list(
                    _only(
                        "alert",
                        "namespace",
                        alert=_ALERT,
                        namespace=_matching("[a-z0-9-]{1,63}"),
                        severity=_matching("[A-Za-z0-9_-]+"),
                    )
                ),
                grafanaUrl=_matching("(https?://[^ {}#?]+)?"),
                prometheusUrl=_matching("(https?://[A-Za-z0-9_.:/%~-]+)?"),
                runbookUrl=_matching("(https?://[^ {}#]+)?"),
            ),
            dashboards=_only(enabled=_FLAG, namespace=_TEXT, labels=_TEXTS, annotations=_TEXTS),
            thresholds=_only(**{name: _threshold(name) for name in thresholds}),
            **{"global": {"type": "object"}},  # Helm passes it to a subchart
        ),
    }
