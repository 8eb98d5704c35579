"""A client of Prometheus's query API."""

from __future__ import annotations

import json
import os
import re
import time
import urllib.error
import urllib.parse
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from otel_train.cli import CommandError, web
from otel_train.core import formats
from otel_train.incidents import clocks

TOKEN_VARIABLE = "OTEL_TRAIN_PROMETHEUS_TOKEN"
# Until it has answered once, and from then on.
FIRST_TIMEOUT_SECONDS = 10.0
_TIMEOUT_SECONDS = 60.0
_DEFAULT_PORT = 9090
_MAX_POINTS = 10_000  # Prometheus refuses over 11,000 for a series

_T = TypeVar("_T")
Labels = dict[str, str]
Series = tuple[Labels, list[tuple[float, float]]]  # with its times and values


def equals(name: str, text: str) -> str:
    """A label matcher. JSON's escapes are PromQL's too."""
    return f"{name}={json.dumps(text, ensure_ascii=False)}"


def one_of(name: str, texts: Iterable[str]) -> str:
    pattern = "|".join(re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text) for text in texts)
    return f"{name}=~{json.dumps(pattern, ensure_ascii=False)}"


def span(seconds: float) -> str:
    return f"{max(round(seconds * 1000), 1)}ms"


class Prometheus:
    """Every failure is a CommandError that names the cause. Times are on the server's clock."""

    def __init__(self, address: str) -> None:
        self.url = _url_of(address)
        self._token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._token):
            raise CommandError(
                f"{TOKEN_VARIABLE} must hold only the token, in ASCII and on one line"
            )
        self._timeout = FIRST_TIMEOUT_SECONDS

    def clock(self) -> tuple[float, float, float]:
        """Its time, how far that is ahead of ours, and the doubt about that."""
        asked_at = time.time()
        now = self._call("query", {"query": "time()"}, lambda data: float(data["result"][1]))
        return now, *clocks.compare(now, asked_at, time.time())

    def at(self, moment: float, query: str) -> list[tuple[Labels, float]]:
        return self._call("query", {"query": query, "time": f"{moment:.3f}"}, _vector)

    def samples(self, moment: float, selector: str, seconds: float) -> list[Series]:
        """As they were stored, in the time up to `moment`."""
        form = {"query": f"{selector}[{span(seconds)}]", "time": f"{moment:.3f}"}
        return self._call("query", form, _series)

    def over(self, start: float, steps: int, step: float, query: str) -> list[Series]:
        """At `start`, and after each of the steps. A long series comes in several parts."""
        found = []
        for first in range(0, steps + 1, _MAX_POINTS):
            last = min(first + _MAX_POINTS - 1, steps)
            times = {"start": f"{start + first * step:.3f}", "end": f"{start + last * step:.3f}"}
            found += self._call(
                "query_range", {"query": query, "step": span(step)} | times, _series
            )
        return found

    def label_values(self, name: str, selector: str, since: float) -> list[str]:
        """It reads only the index, so it may also give values from a while before `since`."""
        query = urllib.parse.urlencode({"match[]": selector, "start": f"{since:.3f}"})
        return self._call(f"label/{name}/values?{query}", None, lambda data: list(data or ()))

    def _call(self, path: str, form: dict[str, str] | None, read: Callable[[Any], _T]) -> _T:
        url = f"{self.url}/api/v1/{path}"
        try:
            body = web.request(url, self._timeout, form=form, token=self._token)
            data = read(json.loads(body.text())["data"])
        except urllib.error.HTTPError as error:
            problem = self._refusal(error)
        except OSError as error:
            cause = getattr(error, "reason", error)
            problem = f"cannot be reached: {cause}."
            if isinstance(cause, TimeoutError):
                problem = f"did not answer within {formats.duration(self._timeout)}."
        except (LookupError, RecursionError, TypeError, ValueError):
            problem = "gave an answer that is not from Prometheus's API. Check the address."
        else:
            self._timeout = _TIMEOUT_SECONDS
            return data
        problem = problem.replace(self._token, "***") if self._token else problem
        raise CommandError(formats.printable(f"Prometheus at {self.url} {problem}"[:600]))

    def _refusal(self, error: urllib.error.HTTPError) -> str:
        said = f"answered {error.code} {error.reason}"
        if error.code in (401, 403):
            remedy = "Check the token in" if self._token else "Put a bearer token in"
            return f"{said}. {remedy} {TOKEN_VARIABLE}."
        if location := error.headers["Location"]:
            place = location.partition("?")[0]
            return f"redirects to {place}, which is not followed. Give the API's own address."
        try:
            body = web.Body(error.read(1 << 16), error.headers["Content-Encoding"] == "gzip")
            return f"{said}: {json.loads(body.text())['error']}"
        except (KeyError, OSError, TypeError, ValueError):
            return f"{said}. Check the address, with any path before /api/v1."


def _url_of(address: str) -> str:
    if "@" in address:
        raise CommandError(f"--prometheus takes no user or password. Set {TOKEN_VARIABLE}.")
    try:
        url = web.completed(address, _DEFAULT_PORT)
    except ValueError as error:
        raise CommandError(f"{address!r} is no address of a Prometheus: {error}") from None
    # As it may be copied from a browser or from a data source's settings.
    path = re.sub(r"/(graph|query|alerts|targets|api/v1(/.*)?)$", "", url.path.rstrip("/"))
    return f"{url.scheme}://{url.netloc}{path}"


def _vector(data: Any) -> list[tuple[Labels, float]]:
    return [(row["metric"], float(row["value"][1])) for row in data["result"]]


def _series(data: Any) -> list[Series]:
    return [
        (row["metric"], [(at, float(value)) for at, value in row["values"]])
        for row in data["result"]
    ]
