"""The events that are marked on a run's graphs."""

from __future__ import annotations

from grafana_foundation_sdk.builders import dashboard

from grafana.generator.panels import SOURCE
from grafana.generator.queries import figure, highest, of_run, seen_incidents
from otel_train.core.rollups import CURRENT


def _mark(name: str, colour: str, seconds: str, title: str) -> dashboard.AnnotationQuery:
    """`seconds` gives the event's Unix time, so that a long range does not move the mark."""
    return (
        dashboard.AnnotationQuery()
        .name(name)
        .datasource(SOURCE)
        .enable(True)
        .icon_color(colour)
        .expr(f"1000 * {seconds}")
        .use_value_for_time(True)
        .title_format(title)
    )


def marks() -> list[dashboard.AnnotationQuery]:
    started = highest(of_run(CURRENT, 'rank="0"'))
    saved = highest(figure("last_checkpoint_time", "max"))
    seen = seen_incidents(highest)
    incidents = f'label_replace(topk(20, {seen}), "rank", "rank $1", "rank", "(.+)")'
    return [
        _mark("Restarts", "yellow", f"max(floor({started}))", "Rank 0 started"),
        _mark("Checkpoints", "purple", f"max(floor({saved}))", "Checkpoint"),
        _mark("Incidents", "red", incidents, "{{kind}}").tag_keys("role,place,rank,host,node,pod"),
    ]
