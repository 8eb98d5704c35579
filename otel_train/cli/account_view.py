"""An account as it is shown in a terminal."""

from __future__ import annotations

from collections.abc import Iterator

from rich.console import Console
from rich.text import Text

from otel_train.core import formats, stacks
from otel_train.core.budget import PARTS
from otel_train.incidents.account import Account
from otel_train.incidents.finding import SECTION_TITLES, Finding, Section, StackGroup
from otel_train.incidents.speed.budget import Budget

Line = tuple[int, str | Text, str]  # its indent, text and style
_BAR_WIDTH = 40
VERDICT_STYLES = {True: "green", None: "yellow", False: "bold red"}  # by `Verdict.healthy`


def show(account: Account, console: Console) -> None:
    """Into a pipe each sentence is one line, so that grep finds it whole."""
    for indent, text, style in _lines(account):
        whole = text if isinstance(text, Text) else Text(formats.printable(text), style)
        width = min(console.width, 110) - indent
        for line in whole.wrap(console, width) if console.is_terminal else [whole]:
            line.rstrip()
            console.print(Text(" " * indent) + line, soft_wrap=True)


def _lines(account: Account) -> Iterator[Line]:
    run, verdict = account.run, account.verdict
    size = formats.count(run.world_size, "rank")
    if run.is_one_process:
        size = f"one process on {run.ranks[0].host}"
    yield 0, f"{run.run_id}  ({size})", "bold"
    if not (current := account.section(Section.CURRENT)):
        yield 0, verdict.sentence, VERDICT_STYLES[verdict.healthy]
    for index, finding in enumerate(current):
        if index:
            yield 0, "", ""
        yield from _finding(finding, 0, "red" if index else "bold red")
    for section, title in SECTION_TITLES.items():
        findings, budget = account.section(section), section == Section.SPEED and account.budget
        if findings or budget:
            yield from ((0, "", ""), (0, title, "bold"))
        if budget:
            yield from _budget(budget)
        for finding in findings:
            yield from _finding(finding, 2, "yellow" if section == Section.PAST else "")


def _budget(budget: Budget) -> Iterator[Line]:
    """A bar for each part can be read without colours, as a stacked one cannot."""
    yield 2, budget.sentence, ""
    width = max(len(PARTS[part].title) for part in budget.parts)
    for part in budget.costliest:
        (title, colour), share = PARTS[part], budget.share(part)
        figures = f"{formats.duration(budget.parts[part]):>8} {formats.percent(share):>6}"
        bar = "#" * round(share * _BAR_WIDTH)
        yield 4, Text.assemble(f"{title:{width}} {figures}  ", (bar, colour)), ""


def _finding(finding: Finding, indent: int, style: str) -> Iterator[Line]:
    yield indent, finding.sentence, style
    yield from ((indent + 2, detail, "") for detail in finding.details)
    for group in finding.stacks:
        yield from _stack(group, indent + 2)
    if finding.advice:
        yield indent + 2, finding.advice, "cyan"


def _stack(group: StackGroup, indent: int) -> Iterator[Line]:
    yield indent, group.heading, ""
    for frame in group.shown_frames:
        style = "" if frame.owner == stacks.SCRIPT else "dim"
        yield indent + 2, frame.listing, style
