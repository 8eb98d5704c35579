"""The three kinds of panel that the boards use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus
from grafana_foundation_sdk.builders import stat as stats
from grafana_foundation_sdk.builders import table as tables
from grafana_foundation_sdk.builders import timeseries as graphs
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from otel_train.core.rollups import Status

Panel = stats.Panel | tables.Panel | graphs.Panel
Row = dashboard.Row
Steps = Sequence[tuple[float | None, str]]
Links = Mapping[str, tuple[str, str]]

SOURCE = options.DataSourceRef(type_val="prometheus", uid="${datasource}")
UNKNOWN = "unknown"
PLAIN: Steps = ((None, "text"),)

_STATUS_COLOURS = {
    Status.FINISHED: "blue",
    Status.STOPPED: "purple",
    Status.STARTING: "yellow",
    Status.STEPPING: "green",
    Status.PAUSED: "yellow",
}
STATUS_NAMES = model.ValueMap(
    {
        str(status.value): model.ValueMappingResult(
            "Eval or saving"
            if status is Status.PAUSED
            else status.name.replace("_", " ").capitalize(),
            _STATUS_COLOURS.get(status, "red"),
        )
        for status in Status
    }
)


def verdicts(*texts: tuple[str, str]) -> model.ValueMap:
    """A text and a colour for each of the values 0, 1 and so on."""
    return model.ValueMap({str(n): model.ValueMappingResult(*text) for n, text in enumerate(texts)})


def _thresholds(steps: Steps) -> dashboard.ThresholdsConfig:
    config = dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE)
    return config.steps([model.Threshold(*step) for step in steps])


def _query(expression: str, index: int) -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).expr(expression).ref_id(ascii_uppercase[index])


def _properties(values: Mapping[str, object]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(k, value) for k, value in values.items() if value is not None]


def _transformation(name: str, **settings: object) -> model.DataTransformerConfig:
    return model.DataTransformerConfig(name, options=settings)


def stat(
    title: str, description: str, expression: str, unit: str = "none", *, steps: Steps = PLAIN
) -> stats.Panel:
    """The present value alone: the last one of a range would pass off an old number as current."""
    # A value that is unknown takes the first colour, and must not look healthy.
    (_, lowest), *higher = steps
    steps = steps if steps is PLAIN else (*PLAIN, (0, lowest), *higher)
    return (
        stats.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .with_target(_query(expression, 0).instant())
        .unit(unit)
        .no_value(UNKNOWN)
        .thresholds(_thresholds(steps))
        .graph_mode(options.BigValueGraphMode.NONE)
        .color_mode(options.BigValueColorMode.VALUE)
        .text(common.VizTextDisplayOptions().value_size(26))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .span(3)
        .height(3)
    )


def graph(
    title: str,
    description: str,
    lines: Mapping[str, str],
    unit: str = "none",
    *,
    absent: str = UNKNOWN,
    colours: Mapping[str, str] | None = None,
    legend: bool = True,
) -> graphs.Panel:
    """`lines` maps each legend to its query. `absent` is shown where none has data."""
    key = common.VizLegendOptions().show_legend(legend).placement(options.LegendPlacement.BOTTOM)
    panel = (
        graphs.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .unit(unit)
        .no_value(absent)
        .color_scheme(dashboard.FieldColor().mode(model.FieldColorModeId.PALETTE_CLASSIC))
        .show_points(options.VisibilityMode.NEVER)
        .line_width(2)
        .legend(key.display_mode(options.LegendDisplayMode.LIST))
        .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI))
        .span(8)
        .height(7)
    )
    for index, (name, expression) in enumerate(lines.items()):
        panel.with_target(_query(expression, index).range().legend_format(name))
    for name, colour in (colours or {}).items():
        fixed = {"color": {"mode": "fixed", "fixedColor": colour}}
        panel.override_by_name(name, _properties(fixed))
    return panel


@dataclass(frozen=True)
class Column:
    """A column of a table, with the query that fills it."""

    title: str | None  # None for a query that is there for its labels
    expression: str
    unit: str = "none"
    decimals: int | None = None
    steps: Steps | None = None
    mapping: model.ValueMap | None = None
    absent: str = UNKNOWN


def _coloured(steps: Steps | None) -> dict[str, Any]:
    return {
        "custom.cellOptions": {"type": "color-background", "mode": "basic"},
        "thresholds": _thresholds(steps or PLAIN).build(),
    }


def _table(title: str, description: str, expressions: Sequence[str], absent: str) -> tables.Panel:
    panel = tables.Panel().title(title).description(description).datasource(SOURCE)
    for index, expression in enumerate(expressions):
        panel.with_target(_query(expression, index).instant().format(PromQueryFormat.TABLE))
    return panel.unit("none").no_value(absent).min_width(60).span(12).height(9)


def table(
    title: str,
    description: str,
    labels: Mapping[str, str],
    columns: Sequence[Column],
    *,
    absent: str = UNKNOWN,
    descending: bool = True,
    widths: Mapping[str, int] | None = None,
    links: Links | None = None,
    words: Mapping[str, Mapping[str, str]] | None = None,
) -> tables.Panel:
    """Rows are joined on their labels, and sorted by the first column.

    `labels` maps each label to its heading, and `links` a heading to a link's title and URL.
    `words` maps a heading to what is shown for each of its label's values.
    """
    panel = _table(title, description, [column.expression for column in columns], absent)
    values = [f"Value #{letter}" for letter in ascii_uppercase] if len(columns) > 1 else ["Value"]
    shown = {value: c for value, c in zip(values, columns, strict=False) if c.title}
    names = {**labels, **{value: column.title for value, column in shown.items()}}
    panel.transformations(
        [
            _transformation("merge"),
            _transformation("filterFieldsByName", include={"names": list(names)}),
            _transformation(
                "organize",
                indexByName={name: index for index, name in enumerate(names)},
                renameByName=names,
            ),
            _transformation("sortBy", sort=[{"field": columns[0].title, "desc": descending}]),
        ]
    )
    settings: dict[str, dict[str, Any]] = {
        # As text, or rank 0 and a run named 1e3 would be formatted as numbers.
        heading: {"unit": "string", "noValue": "-"}
        for heading in labels.values()
    }
    for column in shown.values():
        settings[str(column.title)] = {
            "unit": column.unit,
            "decimals": column.decimals,
            "noValue": column.absent,
            "mappings": column.mapping and [column.mapping],
            **(_coloured(column.steps) if column.steps or column.mapping else {}),
        }
    for heading, width in (widths or {}).items():
        settings[heading]["custom.width"] = width
    for heading, (text, url) in (links or {}).items():
        settings[heading]["links"] = [{"title": text, "url": url}]
    for heading, texts in (words or {}).items():
        results = {value: model.ValueMappingResult(text) for value, text in texts.items()}
        settings[heading]["mappings"] = [model.ValueMap(results)]
    for heading, properties in settings.items():
        panel.override_by_name(heading, _properties(properties))
    return panel


def grid(title: str, description: str, expression: str, steps: Steps) -> tables.Panel:
    """A share for each value of the labels `DP` and `PP`."""
    matrix = _transformation(
        "groupingToMatrix", rowField="DP", columnField="PP", valueField="Value", emptyValue="null"
    )
    cells = {"unit": "percentunit", "decimals": 1, **_coloured(steps)}
    return (
        _table(title, description, [expression], UNKNOWN)
        .with_transformation(matrix)
        .override_by_regexp("/^stage /", _properties(cells))
    )
