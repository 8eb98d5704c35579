"""Finds the files of run logs, and sorts what they hold into runs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from pathlib import Path

from otel_train.runlog.offline.attempts import attempts_of
from otel_train.runlog.offline.parser import MAX_WORLD_SIZE, Listener, LogError, count, lines, parse
from otel_train.runlog.offline.processes import Process, by_rank
from otel_train.runlog.offline.reruns import separate_runs
from otel_train.runlog.offline.segments import Segment, name_bad_lines, segments_of

_NAME = re.compile(r"rank-(\d+)\.jsonl(\.gz)?", re.ASCII)


class Source:
    """One run's logs."""

    def __init__(
        self, run_id: str, folder: Path, processes: list[Process], warn: Callable[[str], object]
    ) -> None:
        self.folder = folder
        self.run_id = run_id
        self.files = {segment.path for process in processes for segment in process.segments}
        self.lines = sum(segment.length + 1 for p in processes for segment in p.segments)
        # What is odd about the logs, and what that does to the result.
        self.notes: list[str] = []
        self._warn = warn
        self.ranks = by_rank(processes, self.note)
        self.attempts = attempts_of(self.ranks, self.note)

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)
            self._warn(f"run {self.run_id}: {sentence}")


def is_log(path: Path) -> bool:
    return _NAME.fullmatch(path.name) is not None


def find_files(paths: Iterable[Path], warn: Callable[[str], object]) -> list[Path]:
    """Each path is a run's folder, a folder of runs, or a file."""
    found: dict[Path, None] = {}
    for path in paths:
        if not path.exists():
            raise LogError(f"{path} does not exist")
        files = [path]
        if path.is_dir():
            files = [f for f in sorted([*path.glob("*"), *path.glob("*/*")]) if _is_wanted(f, warn)]
        if not files:
            raise LogError(f"{path} holds no rank-N.jsonl, and nor does any folder directly in it")
        found |= dict.fromkeys(file.parent.resolve() / file.name for file in files)
    return list(found)


def _is_wanted(path: Path, warn: Callable[[str], object]) -> bool:
    """A log that was renamed is known by its first row, and a data set is left alone."""
    if is_log(path):
        return True
    if ".jsonl" not in path.name.lower() or path.name.startswith(".") or not path.is_file():
        return False
    rows = (parse(line, path) for line in islice(lines(path, Listener()), 3))
    try:
        if next(filter(None, rows), {}).get("type") == "run":
            return True
    except LogError as error:
        if path.name.lower().startswith("rank-"):
            warn(f"{error}. It is left out.")
        return False
    if path.name.lower().startswith("rank-"):
        warn(f"{path} is left out, since it is no run log in plain text or gzip.")
    return False


def find_runs(files: Sequence[Path], listener: Listener, *, lenient: bool = False) -> list[Source]:
    """A run and a rank are known by the `run` row, and not by the name of the file.

    With `lenient`, a file that cannot be read is a warning, and so are lines that are cut short.
    """
    # By run id and folder. A renamed file with no rank-N.jsonl beside it is a folder to itself.
    found: dict[str, dict[Path, list[Segment]]] = defaultdict(lambda: defaultdict(list))
    log_folders = {file.parent for file in files if file.name.startswith("rank-")}
    empty = []
    for file in files:
        try:
            segments = segments_of(file, listener)
        except LogError as error:
            if not lenient:
                raise
            listener.warn(f"{error}. It is left out.")
            continue
        if not segments:
            empty.append(file)
        if lenient:
            name_bad_lines(file, [n for segment in segments for n in segment.cut_lines], listener)
        place = file.parent if file.parent in log_folders else file
        for segment in segments:
            found[segment.opening["labels"]["run_id"]][place].append(segment)
    if not found and (empty or not lenient):
        raise LogError(f"the logs in {files[0].parent} are empty")
    for file in empty:
        listener.warn(f"{file} holds no row, and is left out.")
    sources = []
    for run_id, by_folder in found.items():
        runs = _runs(by_folder)
        if len(runs) > 1:
            listener.warn(
                f"{' and '.join(map(str, runs))} hold different logs of the run id {run_id}, so "
                "they are read as separate runs. If one is a restart, join them with `cat`."
            )
        for folder, processes in runs.items():
            for number, own in enumerate(separate_runs(processes), 1):
                name = run_id if number == 1 else f"{run_id}#{number}"
                sources.append(Source(name, folder, own, listener.warn))
    return sources


def _runs(by_folder: dict[Path, list[Segment]]) -> dict[Path, list[Process]]:
    """Folders are of one run if they share a process, as copies do, or no rank, as nodes do."""
    processes: dict[tuple[int, float], list[Process]] = defaultdict(list)
    runs: dict[Path, dict[Process, None]] = {}
    for folder, segments in by_folder.items():
        own = dict.fromkeys(_process_of(segment, processes) for segment in segments)
        copied = [other for other, theirs in runs.items() if not own.keys().isdisjoint(theirs)]
        for other in copied[1:]:
            runs[copied[0]] |= runs.pop(other)
        runs.setdefault(copied[0] if copied else folder, {}).update(own)
    joined: dict[Path, list[Process]] = {}
    for folder, own in runs.items():
        ranks, sizes = {p.rank for p in own}, {p.world_size for p in own}
        start = min(process.opening["at"] for process in own)
        distances = {
            other: min(abs(process.opening["at"] - start) for process in theirs)
            for other, theirs in joined.items()
            if ranks.isdisjoint(p.rank for p in theirs) and sizes & {p.world_size for p in theirs}
        }
        joined.setdefault(min(distances, key=distances.__getitem__, default=folder), []).extend(own)
    return joined


def _process_of(segment: Segment, known: dict[tuple[int, float], list[Process]]) -> Process:
    rank = count(segment.opening["labels"].get("rank"))
    if rank is None:
        match = _NAME.match(segment.path.name)
        rank = int(match[1]) if match and int(match[1]) < MAX_WORLD_SIZE else 0
    alike = known[rank, segment.opening["at"]]
    for process in alike:
        if process.wrote(segment):
            process.add(segment)
            return process
    alike.append(Process(segment, rank))
    return alike[-1]
