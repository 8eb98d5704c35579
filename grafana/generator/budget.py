"""The panels on the budget of a step: whole on the Run board, and its waits on the Ranks board."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from grafana_foundation_sdk.builders import common, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model

from deploy.generator.budget import OF_RANK, OF_RUN, OF_STAGE
from deploy.generator.promql import REPLACED, WHO, series
from grafana.generator.board import RANK_LABELS, RANK_LINK
from grafana.generator.panels import Column, Panel, graph, table
from grafana.generator.queries import if_chosen, of_ranks, of_run
from otel_train.core.budget import PARTS, WAIT_PARTS

_WAITS = dict(sorted(WAIT_PARTS.items(), key=lambda wait: list(PARTS).index(wait[1])))
_IMBALANCE = (
    "The waits include the imbalance, which is the wait for a rank that came later. "
    "otel-train why tells the two apart."
)
_WITNESSES = "Of a large run, the first 1,000 ranks are read, and every hundredth after them."


def _is(part: str) -> str:
    return f'part="{part}"'


def _graph(
    title: str, description: str, parts: Iterable[str], absent: str, **more: str
) -> timeseries.Panel:
    """Each part has a query of its own, since Grafana draws them in the order of the queries."""
    lines = {PARTS[part].title: f"max({of_run(OF_RUN, _is(part))})" for part in parts}
    colours = {look.title: look.colour for look in PARTS.values() if look.title in lines}
    return graph(title, description, lines | more, "s", absent=absent, colours=colours).min(0)


def of_one_run() -> Panel:
    legend = (
        common.VizLegendOptions()
        .show_legend(True)
        .display_mode(options.LegendDisplayMode.TABLE)
        .placement(options.LegendPlacement.RIGHT)
        .calcs(["last"])
    )
    return (
        _graph(
            "The budget of a step",
            "Seconds of a mean step on a mean rank. They add up to the step time, and the FLOPs' "
            f"share is the MFU. What is not known stays in {PARTS['compute'].title}. {_IMBALANCE}",
            (part for part in PARTS if part != "imbalance"),
            "unknown: no step has been timed, or ranks are missing",
        )
        .stacking(common.StackingConfig().mode(options.StackingMode.NORMAL))
        .fill_opacity(100)  # so that a part has one colour in both themes
        .line_width(0)
        .legend(legend)
        .span(24)
        .height(11)
    )


def _waits() -> Panel:
    own = of_run(OF_RANK, if_chosen("rank"), 'part=~"wait_.*"')
    by_axis = f'max by (axis) (label_replace({own}, "axis", "$1", "part", "wait_(.*)"))'
    panel = _graph(
        "Waits by axis",
        "Seconds of a mean step, on a mean rank and, dashed, on the one chosen above. "
        f"{_IMBALANCE} {_WITNESSES}",
        _WAITS.values(),
        "no wait seen: one rank, or collectives in a CUDA graph",
        **{"rank $rank, {{axis}}": by_axis},
    ).line_width(4)  # as thin lines, the darker colours are lost in the dark theme
    for axis, part in _WAITS.items():
        look = {
            "color": {"mode": "fixed", "fixedColor": PARTS[part].colour},
            "custom.lineStyle": {"fill": "dash", "dash": [10, 10]},
        }
        settings = [model.DynamicConfigValue(*setting) for setting in look.items()]
        panel.override_by_regexp(f"/^rank .*, {axis}$/", settings)
    return panel


def _waits_by_stage() -> Panel:
    def column(title: str, parts: str) -> Column:
        chosen = of_run(OF_STAGE, f'part=~"{parts}"')
        return Column(title, f"sum by (pp_rank) ({chosen})", "s", absent="-")

    return table(
        "Waits by pipeline stage",
        "Seconds of a mean step on the stage's mean rank. The stage that waits least sets the "
        f"pace. {_IMBALANCE}",
        {"pp_rank": "Stage"},
        [column("All", "wait_.*"), *(column(*axis) for axis in _WAITS.items())],
        absent="No wait seen",
        descending=False,
    )


def _held_up_by_hosts() -> list[Panel]:
    def worst(title: str, description: str, column: Column, absent: str) -> Panel:
        ten = replace(column, expression=f"topk(10, max by ({WHO}) ({column.expression}))")
        return table(
            title,
            description,
            RANK_LABELS,
            [ten],
            absent=absent,
            widths={"Rank": 60},
            links=RANK_LINK,
        )

    no_core = f"irate({of_ranks(series('cpu_wait_seconds'))}[5m]) unless {of_ranks(REPLACED)}"
    return [
        worst(
            PARTS["starved"].title,
            "The ranks whose device has nothing queued for longest in a mean step, apart from "
            f"loading data. It is an estimate. {_WITNESSES}",
            Column("Of a step", of_ranks(OF_RANK, _is("starved")), "s"),
            "No device is known to starve",
        ),
        worst(
            "Waiting for a core",
            "The share of the last scrape interval in which the training thread was ready and "
            "had no core. Look for too many threads, or a limit on the CPU.",
            Column("Of the time", no_core, "percentunit", 1),
            "unknown: no rank reports it",
        ),
    ]


def of_ranks_board() -> list[Panel]:
    panels = [_waits(), _waits_by_stage(), *_held_up_by_hosts()]
    return [panel.span(12).height(8) for panel in panels]
