"""The board of one run."""

from __future__ import annotations

from typing import Any

from grafana_foundation_sdk.builders.common import StackingConfig
from grafana_foundation_sdk.models.common import BigValueTextMode, StackingMode

from deploy.generator.promql import labelled
from grafana.generator import budget, failures, layers, lifetime, scalars
from grafana.generator.board import alerts, board, status
from grafana.generator.panels import Panel, Row, graph, stat
from grafana.generator.queries import RUN, figure, highest, last, lowest, of_run
from otel_train.core import rollups

_NO_TOKENS = "unknown: the model has no token input, or ranks are missing"
_PHASE_COLOURS = {
    "forward": "green",
    "backward": "dark-green",
    "optimizer": "light-green",
    "data": "orange",
    "other": "#8e8e8e",
    "startup": "yellow",
    "eval": "blue",
    "generate": "light-blue",
    "checkpoint": "purple",
    "idle": "#5a5a5a",
}


def _headlines() -> list[Panel]:
    step = last(figure("global_step", "max"))
    running = of_run(rollups.RANKS, 'state="running"')
    # The count becomes a label, to stand beside the world size, which is one. The panel's text is
    # made from the two, so neither may be absent.
    count = f'count_values("running", sum({running}) or vector(0))'
    earlier = f"group by (world_size) ({last(of_run(rollups.INFO))})"
    size = (
        f"topk(1, {of_run(rollups.INFO)}) or on () ({earlier} and on () count({earlier}) == 1)"
        f" or on () {labelled('vector(1)', 'world_size', '?')}"
    )
    ranks = f"{count} * on () group_left (world_size) ({size})"
    return [
        status(),
        stat(
            "Since last step",
            "The time since any rank ended a step.",
            f"max({of_run(rollups.IDLE)})",
            "s",
        ).decimals(0),
        stat("Step", "The global step, counted across resumes.", f"max({step})", "locale"),
        stat(
            "ETA",
            "The steps left at the present step time, without eval and checkpoints. "
            "It needs total_steps.",
            f"max({of_run(rollups.ETA)})",
            "s",
        ).decimals(1),
        stat(
            "Loss", "The last step's, as the mean across ranks.", f"max({figure('loss', 'avg')})"
        ).decimals(3),
        stat(
            "Tokens/s",
            "The whole job's, without eval and checkpoint time. Unknown while ranks are missing.",
            f"max({figure('tokens_per_second', 'sum')})",
            "sishort",
        ).decimals(1),
        stat(
            "MFU",
            "The mean across ranks. It needs a known device, or peak_flops.",
            f"max({figure('mfu', 'avg')})",
            "percentunit",
        ).decimals(1),
        stat(
            "Goodput",
            "The share of wall time spent in steps since the run's processes started.",
            f"max({last(of_run(rollups.GOODPUT))})",
            "percentunit",
        ).decimals(1),
        failures.of_one_run(),
        failures.silent_hosts().span(24).height(4),
        alerts(RUN, with_run=False).span(15).height(4),
        stat("Ranks running", "Against the world size.", ranks)
        .display_name("${__field.labels.running} of ${__field.labels.world_size}")
        .text_mode(BigValueTextMode.NAME)
        .height(4),
        stat(
            "Checkpoint age",
            "Unknown until this run's processes write one. Mark others with run.phase.",
            f"time() - max({figure('last_checkpoint_time', 'max')})",
            "s",
        )
        .decimals(0)
        .height(4),
        stat(
            "Restarts",
            "According to torchrun, SLURM or the loaded state.",
            f"max({last(figure('restarts', 'max'))})",
        ).height(4),
    ]


def _graphs() -> list[Panel]:
    return [
        graph(
            "Loss",
            "The maximum is over all ranks and the last two minutes, so no spike is missed.",
            {"mean of ranks": figure("loss", "avg"), "maximum": highest(figure("loss_max", "max"))},
        ),
        graph(
            "Tokens/s",
            "The whole job's, without eval and checkpoint time. It decays in a hang.",
            {"tokens/s": figure("tokens_per_second", "sum")},
            "sishort",
            absent=_NO_TOKENS,
        ).min(0),
        graph(
            "Where the time goes",
            "Each phase's share of the ranks' wall time.",
            {"{{phase}}": f"{of_run(rollups.PHASE_SHARE)} > 0"},
            "percentunit",
            colours=_PHASE_COLOURS,
        )
        .stacking(StackingConfig().mode(StackingMode.NORMAL))
        .fill_opacity(80)
        .line_width(0)
        .min(0)
        .max(1),
        graph(
            "Gradient norm",
            "Before clipping. The maximum is over the last two minutes.",
            {
                "last step": figure("grad_norm", "max"),
                "maximum": highest(figure("grad_norm_max", "max")),
            },
            absent="unknown: clip, or call run.record(grad_norm=...)",
        ).min(0),
        graph(
            "MFU",
            "Model FLOP/s over the device's peak, as the mean across ranks.",
            {"MFU": figure("mfu", "avg")},
            "percentunit",
            absent="unknown: pass peak_flops or flops_per_token",
        ).min(0),
        graph(
            "Step time",
            "Over the last two minutes, without eval and checkpoint time.",
            {
                "mean": figure("step_seconds", "avg"),
                "longest": highest(figure("max_step_seconds", "max")),
            },
            "s",
        ).min(0),
        budget.of_one_run(),
        graph(
            "Learning rate",
            "By parameter group.",
            {"group {{group}}": figure("learning_rates", "max")},
            "sci",
        )
        .decimals(1)
        .span(5),
        graph(
            "Loss scale",
            "The gradient scaler's, on the rank where it is lowest.",
            {"scale": lowest(figure("loss_scale", "min"))},
            "locale",
            absent="no gradient scaler seen",
        )
        .min(0)
        .span(4),
        graph(
            "Skipped and non-finite steps",
            "Skipped by the scaler, or with a NaN or infinite loss, since the processes started.",
            {
                "skipped": highest(figure("skipped_steps", "max")),
                "non-finite": highest(figure("nonfinite_steps", "max")),
            },
        )
        .min(0)
        .axis_soft_max(4)
        .decimals(0)
        .span(6),
        graph(
            "Padding",
            "The share of tokens that the attention mask marks as padding.",
            {"padding": of_run(rollups.PADDING_SHARE)},
            "percentunit",
            absent="unknown: no attention mask seen",
        )
        .min(0)
        .span(4),
        graph(
            "Global step",
            "A flat stretch is a stall or a pause, and a drop is a resume from a checkpoint.",
            {"step": figure("global_step", "max")},
            "locale",
        ).span(5),
    ]


def build() -> dict[str, Any]:
    panels = [
        *_headlines(),
        failures.incidents().span(24).height(5),
        *_graphs(),
        *scalars.trainers_metrics(),
        *layers.row(),
        Row("Across restarts"),
        *lifetime.of_one_run(),
        *scalars.each_scalar(),
    ]
    return board("run", "Run", "Whether one run is stepping, learning and fast.", panels)
