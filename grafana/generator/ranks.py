"""The board that finds the slow or stuck rank."""

from __future__ import annotations

from typing import Any

from deploy.generator.hangs import COLLECTIVES, SUSPICION
from deploy.generator.promql import PROCESS, REPLACED, WHO, series
from deploy.generator.recording import EXCESS, WORST_EXCESS
from grafana.generator import budget, failures, network
from grafana.generator.board import RANK_LABELS, RANK_LINK, board, status
from grafana.generator.panels import Column, Panel, Steps, graph, grid, stat, table
from grafana.generator.queries import each_rank, figure, highest, last, of_ranks, of_run, one_rank
from otel_train.core.criteria import Sign
from otel_train.core.rollups import CURRENT, RANKS

_SLOW: Steps = ((None, "transparent"), (0.05, "orange"), (0.1, "red"))
_AXES = {"dp_rank": "DP", "pp_rank": "PP", "tp_rank": "TP"}
_NARROW = dict.fromkeys(("Rank", *_AXES.values()), 60)
_ROW = f"{WHO}, dp_rank, pp_rank, tp_rank"


def _grid() -> Panel:
    excess = of_ranks(EXCESS)
    cells = (
        f"max by (dp_rank, pp_rank) ({excess})"
        f" and on (dp_rank) topk(8, max by (dp_rank) ({excess}))"
    )
    named = (
        f'label_replace(label_replace({cells}, "DP", "$1", "dp_rank", "(.*)"),'
        ' "PP", "stage $1", "pp_rank", "(.*)")'
    )
    description = (
        "How much more of the time each replica is busy than the median of its pipeline stage. "
        "A cell holds its slowest tensor-parallel rank. The eight slowest replicas are shown."
    )
    return grid("Busy time over the stage's median", description, named, _SLOW)


def _slowest() -> Panel:
    info = of_ranks(series("info"))
    slowest = f"topk(10, {of_ranks(EXCESS)})"
    return table(
        "Slowest ranks",
        "The others wait for a rank for this share of the time. GPU is its place on the host.",
        {**RANK_LABELS, "local_rank": "GPU", "gpu_uuid": "UUID", **_AXES},
        [
            Column(
                "Excess",
                f"max by ({_ROW}, local_rank, gpu_uuid)"
                f" ({slowest} * on ({PROCESS}) group_right () {info})",
                "percentunit",
                1,
                _SLOW,
            )
        ],
        widths={**_NARROW, "GPU": 60, "UUID": 360, "Excess": 90},
        links=RANK_LINK,
    )


def _behind() -> Panel:
    count = of_ranks(COLLECTIVES)
    lag = f"max by (pp_rank) ({count}) - on (pp_rank) group_right () {count}"
    # Only while the run is overdue. As it steps, ranks differ by when they were scraped.
    waiting = of_ranks(series("incident"), 'role="effect"')
    suspects = f"{of_ranks(SUSPICION)} unless on (rank, host) {waiting}"
    score = f"topk(10, max by (rank, host) ({suspects}))"
    # irate reads the last two samples. $__rate_interval may hold only one at a 60 s scrape.
    working = f"irate({of_ranks(series('busy_seconds'))}[5m]) unless {of_ranks(REPLACED)}"

    def chosen(expression: str, *labels: str) -> str:
        return f"max by ({', '.join([_ROW, *labels])}) (({expression}) and on (rank, host) {score})"

    return (
        table(
            "In a hang: who is behind, and where",
            f"Suspicion counts {Sign.WORKING:d} for working while the others wait, {Sign.BEHIND:d} "
            f"for the fewest collectives in the rank's stage, and {Sign.SILENT:d} for silence, "
            "since a silent rank may only wait for its GPU. "
            f"On a CPU, silence adds {Sign.SILENT_ON_CPU:d}.",
            {**RANK_LABELS, **_AXES, "phase": "Phase"},
            [
                Column(
                    "Suspicion",
                    f"max by ({_ROW}) (({of_ranks(CURRENT)} and on (rank, host) {score}) * 0"
                    f" + on (rank, host) group_left () {score})",
                    steps=((None, "transparent"), (1, "orange"), (Sign.WORKING.value, "red")),
                ),
                Column("Working", chosen(working), "percentunit", 0),
                Column("Collectives behind", chosen(lag)),
                Column("Silent for", chosen(each_rank("age_seconds")), "s", 0),
                Column("Step", chosen(each_rank("global_step")), "locale"),
                # Ten series a rank, so each fifth of the ranks has a query of its own.
                *(
                    Column(None, chosen(each_rank("phase", " == 1", some), "phase"))
                    for some in (f'rank=~".*[{digit}{digit + 5}]"' for digit in range(5))
                ),
            ],
            absent="No step is overdue, or every rank that reports only waits for a peer",
            widths=_NARROW,
            links=RANK_LINK,
        )
        .span(24)
        .height(7)
    )


def build() -> dict[str, Any]:
    fastest, slowest = figure("tokens_per_second", "max"), figure("tokens_per_second", "min")
    by_state = of_run(RANKS)
    down = of_run(RANKS, 'state=~"failed|lost"')
    panels = [
        status().span(6),
        stat(
            "Ranks failed or lost",
            "The most at any one time in the time range.",
            f"sum(max_over_time({down}[$__range])) or 0 * sum({last(by_state)})",
            steps=((None, "green"), (1, "red")),
        ).span(6),
        stat(
            "Time lost to the slowest rank",
            "How much more of the time it is busy than the median of its stage.",
            f"max({of_run(WORST_EXCESS)})",
            "percentunit",
            steps=((None, "green"), *_SLOW[1:]),
        )
        .decimals(1)
        .span(6),
        stat(
            "Token imbalance",
            "How many fewer tokens the least loaded rank trains on than the most loaded.",
            f"max(1 - {slowest} / ({fastest} > 0))",
            "percentunit",
        )
        .decimals(1)
        .span(6),
        failures.of_one_run(),
        failures.silent_hosts().span(24).height(4),
        _slowest().span(24).height(8),
        _behind(),
        failures.incidents().span(24).height(6),
        _grid().span(12).height(10),
        graph(
            "Busy time over the stage's median",
            "The run's slowest rank, and the one chosen above.",
            {"slowest rank": highest(of_run(WORST_EXCESS)), "rank $rank": one_rank(EXCESS)},
            "percentunit",
        )
        .axis_soft_min(0)
        .axis_soft_max(0.1)
        .span(12)
        .height(10),
        *budget.of_ranks_board(),
        graph(
            "Tokens/s of one rank",
            "A gap means that ranks get unequal batches, and the lighter ones wait.",
            {
                "most": fastest,
                "fewest": slowest,
                "rank $rank": one_rank(series("tokens_per_second")),
            },
            "sishort",
        )
        .min(0)
        .span(12),
        graph(
            "Ranks by state",
            "Each rank counts once, as its newest process.",
            {"{{state}}": highest(by_state)},
            colours={"running": "green", "finished": "blue", "failed": "red", "lost": "dark-red"},
        )
        .min(0)
        .decimals(0)
        .span(12),
        *network.panels(),
    ]
    return board("ranks", "Ranks", "Which rank is slow or stuck, and on which host.", panels)
