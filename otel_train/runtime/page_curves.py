"""The page's small plots of a run's loss and speed, and its latest eval metrics."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from statistics import fmean, median
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from otel_train.core import formats
from otel_train.core.curves import MAX_EVALS, UNITS, Bin, Curves, coarsened, join
from otel_train.core.rates import MEDIAN_LOSS_STEPS
from otel_train.incidents import markup
from otel_train.incidents.markup import tag

STYLE = """
.plots { display: flex; flex-wrap: wrap; gap: 16px 40px; margin: 16px 0 4px; }
.plot { flex: 1 1 300px; max-width: 530px; margin: 0; display: grid; gap: 2px 6px;
  grid-template-columns: 54px 1fr; align-content: end; }
.plot figcaption { grid-column: 1 / 3; font-size: 14px; margin-bottom: 4px; }
.plot svg { width: 100%; height: 110px; overflow: visible; border: solid #c5ccd2;
  border-width: 0 0 1px 1px; }
.plot path { vector-effect: non-scaling-stroke; stroke-linejoin: round; stroke-linecap: round; }
.plot .mean { fill: none; stroke: #0072b2; stroke-width: 1.75; }
.plot .range { fill: #b9d9ec; stroke: #8fc1e0; }
.plot .nonfinite { stroke: #c62828; stroke-width: 2; }
.plot .bad { color: #c62828; }
.plot .x, .plot .y { display: flex; justify-content: space-between; color: #5f6b76;
  font-size: 11px; line-height: 1.2; white-space: nowrap; }
.plot .x { grid-column: 2; }
.plot .y { flex-direction: column; align-items: end; }
"""
# A loss whose highest value is this many times its lowest gets a logarithmic axis.
_LOG_RATIO = 20


class _Point(NamedTuple):
    """What is drawn of one bin."""

    lowest: float
    mean: float
    highest: float


def blocks(by_rank: Mapping[int, Curves], *, is_one_process: bool) -> Iterator[Element]:
    """Nothing before the second step."""
    bins = _merged(list(by_rank.values())) if by_rank else []
    plots = [_loss_plot(bins, by_rank), _speed_plot(bins, is_one_process)] if bins[1:] else []
    if drawn := [plot for plot in plots if plot is not None]:
        yield tag("div", *drawn, style="plots")
        if (note := _legend(by_rank)) is not None:
            yield tag("p", note, style="quiet")
    yield from _evals(by_rank)


def _legend(by_rank: Mapping[int, Curves]) -> str | None:
    steps = max(own.steps_in_a_bin for own in by_rank.values())
    of = [f"{steps:,} steps"] if steps > 1 else []
    of += [f"this node's {len(by_rank):,} ranks"] if len(by_rank) > 1 else []
    if not of:
        return None
    shade = "The shade shows the range of the loss, and the slowest step."
    return f"Each point is the mean of {' on '.join(of)}. {shade}"


def _merged(curves: Sequence[Curves]) -> list[Bin]:
    widest = max(own.steps_in_a_bin for own in curves)
    bins: dict[int, Bin] = defaultdict(dict)
    for own in curves:
        for index, steps in enumerate(coarsened(own.bins, widest // own.steps_in_a_bin)):
            join(bins[index], steps)
    return list(bins.values())


def _loss_plot(bins: Sequence[Bin], by_rank: Mapping[int, Curves]) -> Element | None:
    points = [
        _Point(own["lowest_loss"], own["loss"] / own["losses"], own["highest_loss"])
        if "losses" in own
        else None
        for own in bins
    ]
    nonfinite = [index for index, own in enumerate(bins) if "nonfinite" in own]
    if not (any(points) or nonfinite):
        return None
    low = min((point.lowest for point in points if point), default=0.0)
    high = max((point.highest for point in points if point), default=0.0)
    is_log = low > 0 and high > _LOG_RATIO * low
    caption: list[Element | str] = [tag("b", "Loss"), " (log scale)" if is_log else ""]
    # An older median would hide that the latest losses are not finite.
    has_gone_bad = bool(nonfinite) and not any(points[nonfinite[-1] :])
    if not has_gone_bad and (losses := _last_losses(by_rank)):
        caption.append(f": median {formats.loss(median(losses))} in the last {len(losses)} steps")
    if nonfinite:
        caption += [". ", tag("span", "Red marks a loss that is not finite.", style="bad")]
    figure = _plot(caption, bins, points, (low, high), math.log if is_log else float)
    marks = "".join(f"M{_x(index, len(bins))},0V100" for index in nonfinite)
    if marks:
        SubElement(figure[2], "path", {"class": "nonfinite", "d": marks})
    return figure


def _last_losses(by_rank: Mapping[int, Curves]) -> list[float]:
    """Each step's mean over the ranks."""
    by_step = defaultdict(list)
    for own in by_rank.values():
        for step, loss in own.last_losses.items():
            by_step[int(step)].append(loss)
    return [fmean(by_step[step]) for step in sorted(by_step)[-MEDIAN_LOSS_STEPS:]]


def _speed_plot(bins: Sequence[Bin], is_one_process: bool) -> Element | None:
    [total] = coarsened(bins, len(bins))
    if (unit := next((unit for unit in UNITS if total.get(unit)), None)) is None:
        return None

    def rate(own: Bin) -> float:
        return own[unit] / own[f"{unit} seconds"]

    points = [
        _Point(own[f"lowest {unit}"], rate(own), rate(own)) if unit in own else None for own in bins
    ]
    each = "" if is_one_process or unit == "steps" else "/device"
    text = f": {formats.scaled(rate(total))} {unit}/s{each} since the start"
    high = max(point.highest for point in points if point)
    return _plot([tag("b", "Speed"), text], bins, points, (0.0, high), float)


def _x(index: int, count: int) -> str:
    return f"{100 * index / (count - 1):.2f}"


def _plot(
    caption: Sequence[Element | str],
    bins: Sequence[Bin],
    points: Sequence[_Point | None],
    ends: tuple[float, float],
    scale: Callable[[float], float],
) -> Element:
    """The labels are HTML, so they keep their size at any width. Its third child is the SVG."""
    bottom, top = map(scale, ends)

    def at(index: int, value: float) -> str:
        height = (scale(value) - bottom) / (top - bottom) if top > bottom else 0.5
        return f"{_x(index, len(points))},{100 * (1 - height):.1f}"

    ranges = means = ""
    for _, stretch in groupby(enumerate(points), lambda pair: pair[1] is None):
        if known := [(index, point) for index, point in stretch if point]:
            edge = [at(index, point.highest) for index, point in known]
            edge += [at(index, point.lowest) for index, point in reversed(known)]
            ranges += f"M{' '.join(edge)}Z"
            means += f"M{' '.join(at(index, point.mean) for index, point in known)}h0"
    svg = Element("svg", viewBox="0 0 100 100", preserveAspectRatio="none", role="img")
    SubElement(svg, "path", {"class": "range", "d": ranges})
    SubElement(svg, "path", {"class": "mean", "d": means})
    labels = [_label(end) for end in reversed(ends)] if any(points) else []
    first, last = formats.whole(bins[0]["first_step"]), formats.whole(bins[-1]["last_step"])
    return tag(
        "figure",
        tag("figcaption", *caption),
        tag("div", *labels, style="y"),
        svg,
        tag("div", f"step {first} ", last, style="x"),
        style="plot",
    )


def _label(value: float) -> str:
    return formats.scaled(value) if abs(value) < 1e15 else f"{value:.1e}"


def _evals(by_rank: Mapping[int, Curves]) -> Iterator[Element]:
    """Each metric's latest value, from the first rank that has it. Nothing averages them."""
    found: dict[str, list[tuple[int, int, str]]] = defaultdict(list)
    for rank, own in sorted(by_rank.items()):
        for name, value in own.evals.items():
            found[name].append((own.eval_steps[name], rank, f"{value:.4g}"))
    rows = []
    for name, values in list(found.items())[:MAX_EVALS]:
        step, rank, text = max(values, key=lambda value: value[0])
        if any(other != text for at, _, other in values if at == step):
            text += f" on rank {rank}"
        rows.append(tag("tr", *(tag("td", cell) for cell in (name, text, formats.whole(step)))))
    if rows:
        yield tag("h3", "Latest eval")
        yield markup.table(("Metric", "Value", "Step"), rows)
