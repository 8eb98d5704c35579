"""Say why a run hung, failed or spiked, or what limits its speed."""

from __future__ import annotations

import argparse
import json
import os
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from otel_train.cli import CommandError, account_view, endpoints, incident_lines, logs, whole_job
from otel_train.cli.log_states import state_of
from otel_train.cli.past_runs import NodeRuns, ending_of
from otel_train.core import formats
from otel_train.core.timestamps import timestamp
from otel_train.incidents.account import Account, account_of
from otel_train.incidents.finding import Finding, Section
from otel_train.incidents.run_state import RunState
from otel_train.runlog.offline.lifetime import lifetime_of
from otel_train.runlog.offline.parser import Listener, LogError, lines, parse
from otel_train.runlog.offline.segments import SegmentReader
from otel_train.runlog.offline.sources import Source, find_files, is_log

FORMAT = 1
_SUFFIXES = (".jsonl", ".gz", ".log", ".txt", ".out")
# The usual folders of run logs. A host of such a name needs its port.
_FOLDERS = ("logs", "runs")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "places",
        nargs="*",
        metavar="URL|LOG_DIR|FILE",
        help="endpoints, as HOST[:PORT] or in full, run logs, or the output of `serve`, which "
        "may come from stdin as - (this node's running jobs, or else its last one)",
    )
    parser.add_argument("--json", action="store_true", help="print the account as JSON")
    parser.add_argument("--check", action="store_true", help="exit with 1 unless all is healthy")
    whole_job.configure(parser)


def main(arguments: argparse.Namespace) -> int:
    problems: list[str] = []
    past: RunState | None = None
    is_on_node = arguments.prometheus is None and arguments.namespace is None
    if is_on_node and not arguments.places:
        runs, past = _from_node(arguments.run, problems)
        accounts = list(map(account_of, runs))
    elif job := whole_job.named_in(arguments, arguments.places):
        accounts = [account_of(job.read(with_progress=True))]
    else:
        accounts = _from_places(arguments.places, problems)
    problems = list(dict.fromkeys(problems))
    if problems and not accounts:
        raise CommandError(formats.printable(" ".join(problems)))
    if arguments.json:
        ended = {"ended_at": timestamp(past.seen_at)} if past else {}
        shown = [account.to_json() | ended for account in accounts]
        print(json.dumps({"format": FORMAT, "runs": shown, "problems": problems}, indent=2))
    else:
        _show(accounts, problems, past)
    is_healthy = bool(accounts) and all(account.verdict.healthy for account in accounts)
    return int(arguments.check and not is_healthy)


def _from_node(run_id: str | None, problems: list[str]) -> tuple[list[RunState], RunState | None]:
    """The runs to show, and the one among them that comes from the node's record."""
    if run_id is not None:
        try:
            run = NodeRuns(problems.append).named(run_id)
        except CommandError:
            for problem in dict.fromkeys(problems):
                logs.warn(problem)
            raise
        return [run], None if run.is_going else run
    served, failed = _from_endpoints(endpoints.urls_of(()))
    if not any(run.is_going for run in served):
        node = NodeRuns(problems.append)
        if going := node.going():
            return going, None
        # The endpoint may show a later run, of which no record is kept.
        last = max(served, key=lambda run: run.seen_at, default=None)
        if (past := node.newest()) and (last is None or _stands_for(past, last)):
            return [past], past
    problems += failed.values()
    if failed and not served:
        problems.append(
            "This node has no record of a past run either. For a run elsewhere, give its host, its "
            "log folder or --prometheus."
        )
    return served, None


def _stands_for(recorded: RunState, served: RunState) -> bool:
    """Whether the recorded run is the served one, or ended later."""
    started_at = max(rank.started_at for rank in served.ranks)
    is_same = recorded.run_id == served.run_id and recorded.seen_at >= started_at
    return is_same or recorded.seen_at >= served.seen_at


def _from_places(places: list[str], problems: list[str]) -> list[Account]:
    paths = [place for place in places if _is_path(place)]
    addresses = [place for place in places if not _is_path(place)]
    accounts = _from_files(paths, problems) if paths else []
    if addresses:
        runs, failed = _from_endpoints(endpoints.urls_of(addresses))
        for name in addresses:
            if (url := endpoints.url_of(name)) in failed and endpoints.is_unknown_name(name):
                failed[url] = f"There is no file or folder {name!r}, and no host of that name."
        accounts += map(account_of, runs)
        problems += failed.values()
    return accounts


def _show(accounts: list[Account], problems: list[str], past: RunState | None) -> None:
    for problem in problems:
        logs.warn(problem)
    console = Console(highlight=False)
    if past is not None:
        console.print(ending_of(past), style="yellow", soft_wrap=True)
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
    is_known = place in ("-", *_FOLDERS, os.environ.get("OTEL_TRAIN_LOG_DIR"))
    return has_folder or is_known or place.endswith(_SUFFIXES) or os.path.lexists(place)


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


def _from_endpoints(urls: list[str]) -> tuple[list[RunState], dict[str, str]]:
    """The runs, and a sentence for each URL that could not be read."""
    runs, failed = endpoints.read(urls)
    # A second reading tells who works and who waits, in a hang too young to be an incident.
    if any(run.is_going for run in runs):
        time.sleep(endpoints.READING_SECONDS)
        runs, again = endpoints.read([url for url in urls if url not in failed], [runs])
        failed |= again
    return runs, failed
