"""Say why a run hung, failed or spiked, or what limits its speed."""

from __future__ import annotations

import argparse
import json
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from otel_train.cli import CommandError, account_view, endpoints, incident_lines, logs, whole_job
from otel_train.cli.log_states import state_of
from otel_train.core import formats
from otel_train.incidents.account import Account, account_of
from otel_train.incidents.finding import Finding, Section
from otel_train.incidents.run_state import RunState
from otel_train.runlog.offline.lifetime import lifetime_of
from otel_train.runlog.offline.parser import Listener, LogError, lines, parse
from otel_train.runlog.offline.segments import SegmentReader
from otel_train.runlog.offline.sources import Source, find_files, is_log

FORMAT = 1
_SUFFIXES = (".jsonl", ".gz", ".log", ".txt", ".out")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "places",
        nargs="*",
        metavar="URL|LOG_DIR|FILE",
        help="endpoints, as HOST[:PORT] or in full, run logs, or the output of `serve`, which "
        "may come from stdin as - (this node's endpoint)",
    )
    parser.add_argument("--json", action="store_true", help="print the account as JSON")
    parser.add_argument("--check", action="store_true", help="exit with 1 unless all is healthy")
    whole_job.configure(parser)


def main(arguments: argparse.Namespace) -> int:
    problems: list[str] = []
    if job := whole_job.named_in(arguments, arguments.places):
        accounts = [account_of(job.read(with_progress=True))]
    else:
        accounts = _from_places(arguments.places, problems)
    if arguments.json:
        runs = [account.to_json() for account in accounts]
        print(json.dumps({"format": FORMAT, "runs": runs, "problems": problems}, indent=2))
    else:
        _show(accounts, problems)
    is_healthy = bool(accounts) and all(account.verdict.healthy for account in accounts)
    return int(arguments.check and not is_healthy)


def _from_places(places: list[str], problems: list[str]) -> list[Account]:
    paths = [place for place in places if _is_path(place)]
    addresses = [place for place in places if not _is_path(place)]
    accounts = _from_files(paths, problems) if paths else []
    if addresses or not paths:
        accounts += map(account_of, _from_endpoints(endpoints.urls_of(addresses), problems))
    if problems and not accounts:
        hint = "" if places else " For a run that has ended, give its log folder or --prometheus."
        raise CommandError(formats.printable(" ".join(problems) + hint))
    return accounts


def _show(accounts: list[Account], problems: list[str]) -> None:
    for problem in problems:
        logs.warn(problem)
    console = Console(highlight=False)
    for index, account in enumerate(accounts):
        if index:
            console.print()
        account_view.show(account, console)
    if not accounts:
        print("No rank is reporting here.")


def _is_path(place: str) -> bool:
    if "://" in place:
        return False
    has_folder = "/" in place and ":" not in place.partition("/")[0]
    return has_folder or place == "-" or place.endswith(_SUFFIXES) or Path(place).exists()


def _from_files(places: list[str], problems: list[str]) -> list[Account]:
    run_logs: list[Path] = []
    printed: list[str] = []
    with logs.plain_errors(), tempfile.TemporaryDirectory() as scratch:
        for index, place in enumerate(places):
            path = _rereadable(place, Path(scratch, f"{index}-input"))
            name = "The input" if place == "-" else place
            if (found := _lines_of_serve(path, problems)) is None:
                run_logs.append(path)
            elif not found:
                problems.append(f"{name} is no run log, and has no line of `otel-train serve`.")
            printed += found or ()
        accounts = _from_logs(run_logs, problems) if run_logs else []
    return accounts + list(map(account_of, incident_lines.runs_in(printed, problems.append)))


def _rereadable(place: str, spare: Path) -> Path:
    if place != "-" and not Path(place).is_fifo():
        return Path(place)
    with (
        open(0 if place == "-" else place, "rb", closefd=place != "-") as pipe,
        spare.open("wb") as copy,
    ):
        shutil.copyfileobj(pipe, copy)
    return spare


def _lines_of_serve(path: Path, problems: list[str]) -> list[str] | None:
    """None for what the reader of run logs is to read, or to find fault with."""
    if not path.is_file() or is_log(path):
        return None
    found = []
    try:
        for line in lines(path, Listener(problems.append)):
            if incident_lines.is_marked(line):
                found.append(line)
            elif not found and (parse(line, path) or {}).get("type") == "run":
                return None
    except LogError:
        return None
    return found


def _from_logs(paths: list[Path], problems: list[str]) -> list[Account]:
    found: list[Path] = []
    with logs.plain_errors():
        for path in paths:
            try:
                found += find_files([path], problems.append)
            except LogError as error:
                problems.append(f"{error}.")
        with logs.opened(found, on_problem=problems.append) as sources:
            accounts = list(map(_with_goodput, sources))
    # What the logs' own notes say of missing ranks and of clocks is for the report's plots.
    notes = {f"run {source.run_id}: {note}" for source in sources for note in source.notes}
    problems[:] = [problem for problem in problems if problem not in notes]
    return accounts


def _with_goodput(source: Source) -> Account:
    account, life = account_of(state_of(source)), lifetime_of(source, SegmentReader(Listener()))
    if not life.seconds["kept"]:
        return account
    details, advice = (life.split(),), life.advice()
    finding = Finding("goodput", Section.GOODPUT, life.headline(), details=details, advice=advice)
    return replace(account, goodput=(finding if life.has_lost_time else None, life.to_json()))


def _from_endpoints(urls: list[str], problems: list[str]) -> list[RunState]:
    runs, failed = endpoints.read(urls)
    # A second reading tells who works and who waits, in a hang too young to be an incident.
    if any(run.is_going for run in runs):
        time.sleep(endpoints.READING_SECONDS)
        runs, again = endpoints.read([url for url in urls if url not in failed], [runs])
        failed |= again
    problems += failed.values()
    return runs
