import gzip
import json
import math
import shutil
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_train.cli import main
from otel_train.runlog.sinks.files import LogFile
from tests.support.processes import ROOT
from tests.support.run_logs import as_csv, column, part, row, text_of, write

FORMAT_1 = ROOT / "tests" / "data" / "run-log-format-1"


def test_a_log_of_format_1_opens_whole(tmp_path):
    lines = (FORMAT_1 / "rank-0.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines if line.endswith("}")]
    assert {row["type"] for row in rows} == {"run", "info", "step", "scalars", "sample", "end"}
    table = as_csv(FORMAT_1, tmp_path)
    losses = column(table, "loss")
    assert math.isnan(losses.pop(6))
    assert losses == {1: 5.0, 2: 4.0, 3: 3.25, 4: 2.75, 5: 2.5}
    assert column(table, "tokens") == dict.fromkeys(range(1, 7), 64)
    assert column(table, "custom/eval/loss") == {2: 4.5}
    assert column(table, "learning_rate/0")[5] == 0.01
    assert max(column(table, "peak_allocated_bytes").values()) == 20 * 2**30
    for command in (["report"], ["export", "--to=openmetrics"]):
        assert main([*command, str(FORMAT_1), f"-o{tmp_path / 'out.txt'}"]) == 0


FORMS = {
    "a byte-order mark": lambda data: b"\xef\xbb\xbf" + data,
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "blank lines": lambda data: b"\n" + data.replace(b"\n", b"\n \n"),
    "gzip": gzip.compress,
    "all of those": lambda data: gzip.compress(b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n")),
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "no last newline": bytes.rstrip,
    "a torn last line": lambda data: data + b'{"type":"step","created_at":"2026-',
    "zeros after a crash": lambda data: data + bytes(512),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_form_of_a_file_changes_nothing(tmp_path, capsys, form):
    (folder := tmp_path / "run").mkdir()
    data = FORMS[form]((FORMAT_1 / "rank-0.jsonl").read_bytes())
    (folder / ("rank-0.jsonl" + ".gz" * (form == "gzip"))).write_bytes(data)
    assert as_csv(folder, tmp_path) == as_csv(FORMAT_1, tmp_path)
    assert not capsys.readouterr().err


def test_a_run_that_resumed_beside_its_compressed_log_is_one_run(tmp_path):
    folder = write(tmp_path / "run", part(range(1, 5), float))
    (folder / "rank-0.jsonl.gz").write_bytes(gzip.compress((folder / "rank-0.jsonl").read_bytes()))
    write(folder, part(range(3, 6), lambda step: -step, at=100))
    assert column(as_csv(folder, tmp_path), "loss") == {1: 1, 2: 2, 3: -3, 4: -4, 5: -5}


def test_ranks_are_merged_and_those_that_a_restart_left_out_lose_their_repeated_steps(tmp_path):
    before = [part(range(1, 5), lambda _, r=r: r, rank=r, size=3, end=None) for r in range(3)]
    after = [part(range(3, 6), lambda _, r=r: 10 + r, at=99, rank=r, size=2) for r in range(2)]
    folder = write(tmp_path / "run", before[0] + after[0], before[1] + after[1], before[2])
    table = as_csv(folder, tmp_path)
    assert column(table, "loss") == {1: 1, 2: 1, 3: 10.5, 4: 10.5, 5: 10.5}
    assert column(table, "loss_max") == {1: 2, 2: 2, 3: 11, 4: 11, 5: 11}
    assert column(table, "tokens") == {1: 300, 2: 300, 3: 200, 4: 200, 5: 200}
    assert column(table, "tokens_per_second") == {2: 300, 4: 200, 5: 200}
    # Without every rank's file the job's total is not known.
    (folder / "rank-2.jsonl").unlink()
    assert column(as_csv(folder, tmp_path), "tokens") == {3: 200, 4: 200, 5: 200}


ATTEMPTS = st.lists(st.tuples(st.integers(1, 8), st.integers(1, 8), st.integers(1, 3)), min_size=1)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(ATTEMPTS)
def test_each_step_is_that_of_the_last_attempt_to_make_it(tmp_path_factory, attempts):
    ranks, expected = [[], [], []], {}
    for number, (first, count, size) in enumerate(attempts):
        steps = range(first, first + count)
        for rank in range(size):
            loss = 10 * number + 2 * rank
            ranks[rank] += part(steps, lambda _, x=loss: x, at=100 * number, rank=rank, size=size)
        expected |= dict.fromkeys(steps, 10 * number + size - 1)
    folder = write(tmp_path_factory.mktemp("run"), *filter(None, ranks))
    assert column(as_csv(folder, folder), "loss") == expected


def test_a_torn_line_is_no_damage_if_only_the_endpoints_rows_follow(tmp_path, capsys):
    *rows, end = part([1, 2], float, end="lost")
    (tmp_path / "rank-0.jsonl").write_text(text_of(rows) + '{"type":"st\n' + text_of([end]))
    assert len(as_csv(tmp_path, tmp_path)) == 2 and not capsys.readouterr().err


@pytest.mark.parametrize("kind", ["STEP", "step.", " step ", "\uff53tep", 7])
def test_a_row_whose_type_is_misspelt_is_named(tmp_path, capsys, kind):
    rows = part([1, 2], float)
    rows[1]["type"] = kind
    assert column(as_csv(write(tmp_path / "run", rows), tmp_path), "loss") == {2: 2}
    assert "line 2 cannot be read as a row" in capsys.readouterr().err


def test_a_damaged_line_or_archive_is_named_and_the_rest_is_read(tmp_path, capsys):
    rows = part(range(1, 3000), float)
    rows[2], rows[3]["phase_seconds"], rows[4]["loss"] = [], 3, {"a": 1}
    folder = write(tmp_path / "run", [*rows, row("from a later release", 0)])
    assert list(column(as_csv(folder, tmp_path), "loss"))[:3] == [1, 5, 6]
    assert "rank-0.jsonl: line 3 and 1 more cannot be read" in capsys.readouterr().err
    path = folder / "rank-0.jsonl"
    path.write_bytes(gzip.compress(path.read_bytes())[:-2000])
    assert 2000 < len(as_csv(folder, tmp_path)) < 2996
    assert "rank-0.jsonl is cut short" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", [["report"], ["export", "--to=csv"], ["export", "--to=openmetrics"]]
)
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(row("run", 0, format=2)), "has format 2, and this otel-train reads up to 1"),
        ("step,loss\n1,2.0\n", "is no run log"),
        ('{"loss": 2.0}\n', "is no run log"),
        (json.dumps(row("step", 0, global_step=1)), "is no run log"),
        ("\x89PNG\r\n\x1a\n\xff", "is no run log"),
    ],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(tmp_path, capsys, command, text, cause):
    (path := tmp_path / "rank-0.jsonl").write_bytes(text.encode("latin-1"))
    (output := tmp_path / "earlier.txt").write_text("kept")
    assert main([*command, str(tmp_path), f"-o{output}"]) == 2
    assert f"{path} {cause}" in capsys.readouterr().err
    assert (output.read_text(), len(list(tmp_path.iterdir()))) == ("kept", 2)


def test_bad_paths_are_named_and_no_log_is_overwritten(tmp_path, capsys):
    run = shutil.copytree(FORMAT_1, tmp_path / "logs" / "run")
    for arguments, words in (
        ([tmp_path / "nothing"], "nothing does not exist"),
        ([tmp_path], "holds no rank-N.jsonl"),
        ([run, "-o", run / "rank-0.jsonl"], "is the name of a run log"),
        ([run, "-o", run / "rank-0.jsonl" / "page.html"], "cannot write"),
    ):
        assert main(["report", *map(str, arguments)]) == 2
        assert words in capsys.readouterr().err
    assert (run / "rank-0.jsonl").read_bytes() == (FORMAT_1 / "rank-0.jsonl").read_bytes()


def test_a_folder_of_runs_gives_one_csv_in_it_whose_names_stay_text(tmp_path):
    scalars = row("scalars", 11, global_step=1, values={'=cmd|"a",\n': -1, "loss": 7})
    write(tmp_path / "a", [*part([1], float, run_id="=1+1"), scalars])
    write(tmp_path / "b", part([1], float, run_id="b"))
    assert main(["export", str(tmp_path), "--to", "csv"]) == 0
    first, second = as_csv(tmp_path, tmp_path)
    assert (tmp_path / "steps.csv").read_bytes() == (tmp_path / "out.csv").read_bytes()
    assert (first["run_id"], first['custom/=cmd|"a",\n'], second["run_id"]) == (
        "'=1+1",
        "-1.0",
        "b",
    )
    assert (first["loss"], first["custom/loss"], second["custom/loss"]) == ("1.0", "7.0", "")


COMMANDS = (["why"], ["report"], ["export", "--to=csv"], ["export", "--to=openmetrics"])


def assert_refused(capsys, folder, words):
    for command in COMMANDS:
        assert main([*command, str(folder)]) != 0
        error = capsys.readouterr().err
        assert words in error and "rank-0.jsonl" in error and len(error) < 500


@pytest.mark.parametrize("name", ["rank-0.jsonl", "rank-0.jsonl.gz"])
def test_a_huge_line_is_refused_without_being_read(tmp_path, capsys, name):
    with (
        gzip.open(tmp_path / name, "wt", 1) if "gz" in name else open(tmp_path / name, "w") as file
    ):
        file.write(text_of(part([1, 2], float, end=None)))
        file.writelines("x" * 2**20 for _ in range(150 if "gz" in name else 20))
    assert_refused(capsys, tmp_path, "is longer than 16 MB")
    tracemalloc.start()
    try:
        main(["why", str(tmp_path)])
        assert tracemalloc.get_traced_memory()[1] < 70 * 2**20
    finally:
        tracemalloc.stop()
    assert "line 4 of " in capsys.readouterr().err


def test_a_long_run_of_zeros_from_a_crash_loses_no_row(tmp_path):
    rows = part([1, 2, 3], float)
    (tmp_path / "rank-0.jsonl").write_text(
        text_of(rows[:2]) + "\0" * 17 * 2**20 + text_of(rows[2:])
    )
    assert column(as_csv(tmp_path, tmp_path), "loss") == {1: 1, 2: 2, 3: 3}


def test_a_config_never_makes_a_line_that_is_refused(tmp_path):
    rows = part([1, 2], float, config={"text": "x" * 17 * 2**20})
    LogFile(tmp_path / "rank-0.jsonl", tmp_path).write(rows)
    assert column(as_csv(tmp_path, tmp_path), "loss") == {1: 1, 2: 2}


@pytest.mark.parametrize("kind", ["run", "info"])
@pytest.mark.parametrize(
    ("rank", "info", "words"),
    [
        (0, {"world_size": "0"}, "a world_size of '0', where it must be 1 to 1,048,576"),
        (0, {"world_size": -4}, "a world_size of -4"),
        (0, {"world_size": "9" * 300}, "a world_size of '999"),
        (0, {"world_size": "many"}, "a world_size of 'many'"),
        (0, {"world_size": "2", "pp_size": "-1"}, "a pp_size of '-1'"),
        (2, {"world_size": "2"}, "the rank 2, where it must be 0 to 1"),
        (-1, {}, "the rank -1"),
    ],
)
def test_a_place_that_no_job_has_is_refused(tmp_path, capsys, kind, rank, info, words):
    rows = part([1, 2], float)
    bad = rows[0] | {"type": kind, "info": info, "labels": {"run_id": "toy", "rank": str(rank)}}
    write(tmp_path, [bad, *rows[1:]] if kind == "run" else [rows[0], bad, *rows[1:]])
    assert_refused(capsys, tmp_path, words)
