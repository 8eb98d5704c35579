"""Predicts a new shape's FLOPs from counted ones, so that changing lengths need few counts."""

from __future__ import annotations

import math
from fractions import Fraction
from itertools import combinations_with_replacement

from otel_train.core.work import Term, Work

Sizes = tuple[int, ...]

_MAX_OBSERVATIONS = 64
_MAX_VARIABLES = 4
_TOLERANCE = 0.002


class Fit:
    """FLOPs as a polynomial: linear in the batch size, quadratic in the other sizes that vary.

    It predicts only a shape that follows exactly from those counted, and only once a count has
    agreed with what the earlier ones foretold and none has disagreed. The training thread uses it.
    """

    def __init__(self) -> None:
        self._observed: dict[Sizes, Work] = {}
        self._solved: dict[tuple[int, ...], list[tuple[int, list[Fraction]]] | None] = {}
        self._terms: list[Term] = []

    def add(self, sizes: Sizes, work: Work) -> None:
        if len(self._observed) < _MAX_OBSERVATIONS or sizes in self._observed:
            self._observed[sizes] = work
            self._terms = list({term: 0 for seen in self._observed.values() for term in seen.flops})
            self._solved.clear()

    def predict(self, sizes: Sizes) -> Work | None:
        if sizes in self._observed or len(self._observed) < 3:
            return self._observed.get(sizes)
        # Sizes that have always moved together are one variable.
        columns = list(zip(*self._observed, sizes, strict=True))
        variables = tuple(
            i for i, c in enumerate(columns) if len(set(c)) > 1 and columns.index(c) == i
        )
        if len(variables) > _MAX_VARIABLES:
            return None
        if variables not in self._solved:
            self._solved[variables] = self._solve(variables)
        if (basis := self._solved[variables]) is None:
            return None
        features = _features(sizes, variables)
        rest = _reduce([*features, *[Fraction(0)] * len(self._terms)], basis)
        if any(rest[: len(features)]):
            return None
        flops = {t: float(-n) for t, n in zip(self._terms, rest[len(features) :], strict=True)}
        return next(reversed(self._observed.values()))._replace(flops=flops)

    def _solve(self, variables: tuple[int, ...]) -> list[tuple[int, list[Fraction]]] | None:
        """Gaussian elimination in exact arithmetic. Each row is features, then FLOPs by term."""
        # Strides round sizes down, so a convolution over a changing size follows no polynomial.
        for term in (term for term in self._terms if term.convolution):
            per_row = {work.flops.get(term, 0) / max(s[0], 1) for s, work in self._observed.items()}
            if len(per_row) > 1:
                return None
        basis: list[tuple[int, list[Fraction]]] = []
        confirmed = False
        for sizes, work in self._observed.items():
            features = _features(sizes, variables)
            row = _reduce(
                [*features, *(Fraction(work.flops.get(t, 0)) for t in self._terms)], basis
            )
            pivot = next((i for i in range(len(features)) if row[i]), None)
            if pivot is not None:
                basis.append((pivot, [value / row[pivot] for value in row]))
            elif sum(map(abs, row)) <= _TOLERANCE * work.total:
                confirmed = True
            else:
                return None
        return basis if confirmed else None


def _features(sizes: Sizes, variables: tuple[int, ...]) -> list[Fraction]:
    batch, others = (sizes[0] if 0 in variables else None), [sizes[i] for i in variables if i]
    if batch is not None and not others:
        others, batch = [batch], None  # the first size may be a length: rows of one packed text
    monomials = [math.prod(pair) for pair in combinations_with_replacement([1, *others], 2)]
    return [
        Fraction(m) for m in monomials + ([] if batch is None else [batch * m for m in monomials])
    ]


def _reduce(row: list[Fraction], basis: list[tuple[int, list[Fraction]]]) -> list[Fraction]:
    for pivot, other in basis:
        if factor := row[pivot]:
            row = [value - factor * part for value, part in zip(row, other, strict=True)]
    return row
