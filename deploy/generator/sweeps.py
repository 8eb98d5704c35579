"""Rules that read every rank, and so are too dear to evaluate at each interval for a large run.

Such a rule is evaluated twice. Among the status rules it reads the first hundred ranks, which is
all of a small run. Among the trends it sweeps all the ranks of the large runs, and the status rule
hands that result on. So the series has one name for a run of any size.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from deploy.generator.promql import RUN, Rules
from otel_train.core.rollups import CURRENT

LARGE = "run:train_ranks:large"
_FIRST_HUNDRED = 'rank=~".{1,2}"'
_METRIC = re.compile(r"(?<![:\w])(train_\w+)(\{)?")


class Swept(NamedTuple):
    """A recording rule that reads every rank, and is evaluated less often for a large run."""

    name: str
    expression: str


def large_runs() -> Rules:
    """Every fifth rank from the hundredth on is enough to tell."""
    yield LARGE, f'group by ({RUN}) ({CURRENT}{{rank=~"..+[05]"}})'


def at_each_interval(rules: Iterable[tuple[str, str]]) -> Rules:
    for rule in rules:
        if isinstance(rule, Swept):
            small = _METRIC.sub(
                lambda found: f"{found[1]}{{{_FIRST_HUNDRED}{', ' if found[2] else '}'}",
                rule.expression,
            )
            large = f"{rule.name}_swept and on ({RUN}) {LARGE}"
            yield rule.name, f"({small})\nunless on ({RUN}) {LARGE} or {large}"
        else:
            yield rule


def sweeps(rules: Iterable[tuple[str, str]]) -> Rules:
    """A sweep reads the sweeps before it, whose results have not been handed on yet."""
    earlier: list[str] = []
    for name, expression in (rule for rule in rules if isinstance(rule, Swept)):
        for other in earlier:
            expression = re.sub(rf"{other}\b", f"{other}_swept", expression)
        yield f"{name}_swept", f"({expression})\nand on ({RUN}) {LARGE}"
        earlier.append(name)
