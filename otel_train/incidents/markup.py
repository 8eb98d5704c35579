"""An account as HTML, for the endpoint's page and the report. A user's text stays text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from otel_train.core import formats, stacks
from otel_train.core.budget import PARTS
from otel_train.core.timestamps import timestamp
from otel_train.incidents import words
from otel_train.incidents.account import Account
from otel_train.incidents.finding import SECTION_TITLES, Finding, Section
from otel_train.incidents.run_state import RunState, is_alone
from otel_train.incidents.speed.budget import Budget

MAX_ROWS = 100

STYLE = """
.finding { border-left: 4px solid #8a96a0; padding: 2px 12px; margin: 12px 0; max-width: 60em; }
.finding p { margin: 4px 0; }
.finding.current { border-color: #c62828; background: #fdf0ef; }
.finding.past { border-color: #e69f00; background: #fdf6e3; }
.finding.healthy { border-color: #009e73; background: #eef8f4; }
.finding.current > p:first-child, .finding.healthy > p:first-child { font-weight: 600; }
.finding .advice { color: #005a8d; }
.finding ul { list-style: none; margin: 0 0 8px; padding-left: 16px; }
.finding li, code { font: 13px/1.5 ui-monospace, monospace; }
.finding li.library { color: #5f6b76; }
.budget { max-width: 60em; margin: 12px 0; }
.budget .bar { display: flex; gap: 1px; height: 28px; margin: 6px 0 8px; }
.budget .key { display: inline-block; width: 11px; height: 11px; margin-right: 8px; }
.budget td + td { text-align: right; }
.rows { overflow-x: auto; }
.rows td { font: inherit; white-space: nowrap; }
.rows th { white-space: nowrap; }
.rows.incidents td:last-child { white-space: normal; min-width: 24em; }
.rows .blamed { color: #c62828; }
"""


def tag(name: str, *children: Element | str, style: str = "") -> Element:
    element = Element(name, {"class": style} if style else {})
    for child in children:
        if isinstance(child, str):
            SubElement(element, "span").text = formats.printable(child)
        else:
            element.append(child)
    return element


def html(elements: Iterable[Element]) -> str:
    return "\n".join(tostring(element, "unicode", "html") for element in elements)


def prose(name: str, text: str, style: str = "") -> Element:
    """What stands between backticks is code."""
    parts = text.split("`") if text.count("`") % 2 == 0 else [text]
    marked = (tag("code", part) if index % 2 else part for index, part in enumerate(parts))
    return tag(name, *marked, style=style)


def table(titles: Sequence[str], rows: Iterable[Element], style: str = "") -> Element:
    heading = tag("tr", *(tag("th", title) for title in titles))
    return tag("div", tag("table", heading, *rows), style=f"rows {style}")


def finding_block(finding: Finding) -> Element:
    parts = [prose("p", text) for text in (finding.sentence, *finding.details)]
    for group in finding.stacks:
        frames = (
            tag("li", frame.listing, style="" if frame.owner == stacks.SCRIPT else "library")
            for frame in group.shown_frames
        )
        parts += [prose("p", group.heading), tag("ul", *frames)]
    parts += [prose("p", finding.advice, "advice")] if finding.advice else []
    return tag("div", *parts, style=f"finding {finding.section.name.lower()}")


def budget_block(budget: Budget) -> Element:
    """One stacked bar, and its parts by their cost."""

    def swatch(part: str, **attributes: str) -> Element:
        style = f"background: {PARTS[part].colour}; {attributes.pop('style', '')}"
        return Element("span", attributes, style=style, title=PARTS[part].title)

    bar = (swatch(part, style=f"flex: {budget.share(part):.4f}") for part in budget.parts)
    rows = (
        tag(
            "tr",
            tag("td", swatch(part, **{"class": "key"}), PARTS[part].title),
            tag("td", formats.duration(budget.parts[part])),
            tag("td", formats.percent(budget.share(part))),
        )
        for part in budget.costliest
    )
    parts = table(("Part", "Time", "Share"), rows)
    return tag(
        "div", tag("p", budget.sentence), tag("div", *bar, style="bar"), parts, style="budget"
    )


def section_blocks(
    account: Account, section: Section, findings: Sequence[Finding]
) -> list[Element]:
    """With its title, unless it is empty."""
    budget = account.budget if section == Section.SPEED else None
    blocks = [*([budget_block(budget)] if budget else []), *map(finding_block, findings)]
    return [tag("h3", SECTION_TITLES[section]), *blocks] if blocks else []


def incident_table(run: RunState) -> Iterator[Element]:
    """Each rank's own record, oldest first, if there is any."""
    found = sorted(run.all_incidents(), key=lambda pair: pair[1].began_at)
    if not found:
        return
    # The first are the likeliest causes, and the latest tell how it ended.
    shown = found[: MAX_ROWS // 2] + found[MAX_ROWS // 2 :][-MAX_ROWS // 2 :]
    rows, has_ranks = [], not all(is_alone(rank) for rank, _ in found)
    for rank, incident in shown:
        began = timestamp(incident.began_at)[:19].replace("T", " ")
        step = formats.whole(incident.global_step)
        place = (str(rank.number), rank.host) if has_ranks else ()
        cells = (began, incident.kind, *place, step)
        repeats = f" It happened {words.times(incident.count)}." if incident.count > 1 else ""
        summary = prose("td", incident.summary + repeats)
        rows.append(tag("tr", *(tag("td", cell) for cell in cells), summary))
    titles = ("Began (UTC)", "Kind", *(("Rank", "Host") if has_ranks else ()), "Step", "What")
    yield table(titles, rows, "incidents")
    if more := len(found) - len(shown):
        yield tag("p", f"This leaves out {formats.count(more, 'incident')} in between.")
