"""Logs that were joined, copied, split, written by wrong clocks or left incomplete."""

import gzip
import os
import random
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from otel_train.cli import main
from tests.support.run_logs import as_csv, as_report, backfilled, column, part, text_of, write


def job(rank, *, first_at=0, second_at=100):
    """Steps 1 to 6 until a kill, and then 5 to 9. The ranks' mean losses are 2 and 20."""
    options = {"rank": rank, "size": 2}
    first = part(range(1, 7), lambda _: 1 + 2 * rank, at=first_at, end=None, **options)
    return first, part(range(5, 10), lambda _: 19 + 2 * rank, at=second_at, **options)


LOSSES = dict.fromkeys(range(1, 5), 2) | dict.fromkeys(range(5, 10), 20)
(A0, B0), (A1, B1) = (map(text_of, job(rank)) for rank in range(2))
A0_LINES = A0.splitlines(keepends=True)
RANK_1 = {"rank-1.jsonl": A1 + B1}
BOTH = {"rank-0.jsonl": A0 + B0, **RANK_1}


def lay_out(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return folder


LAYOUTS = {
    "joined by rank": {"rank-0.jsonl": A1 + B1 + A0 + B0},
    "joined by restart, renamed and compressed": {"all.jsonl.gz": A0 + A1 + B1 + B0},
    "joined with no line ends": {"rank-0.jsonl": "".join(map(str.rstrip, (A0, B0, A1, B1)))},
    "joined after a torn line": {"rank-0.jsonl": A0 + '{"type": "st' + A1 + B0 + B1},
    "joined beside the originals": {**BOTH, "all.jsonl": A0 + B0 + A1 + B1},
    "joined to itself": {"rank-0.jsonl": (A0 + B0) * 2, **RANK_1},
    "beside its gzip": {**BOTH, "rank-0.jsonl.gz": A0 + B0},
    "beside an earlier gzip": {**BOTH, "rank-0.jsonl.gz": "".join(A0_LINES[:3])},
    "copied to another rank's name": {**BOTH, "rank-2.jsonl": A0 + B0},
    "copied to another folder": {"copy/rank-0.jsonl": A0, **{f"x/{n}": BOTH[n] for n in BOTH}},
    "downloaded in two parts": {"rank-0.jsonl": A0, "rank-0 (1).jsonl": B0, **RANK_1},
    "rotated while it ran": {
        "rank-0.jsonl.1": "".join(A0_LINES[:3]),
        "rank-0.jsonl": "".join([A0_LINES[0], *A0_LINES[3:], B0]),
        **RANK_1,
    },
    "a folder for each node": {"a/rank-0.jsonl": A0 + B0, "b/rank-1.jsonl": A1 + B1},
    "beside a data set": {**BOTH, "train.jsonl": '{"type": "run", "text": "a"}\n'},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_how_the_files_are_laid_out_changes_nothing(tmp_path, capsys, layout):
    folder = lay_out(tmp_path / "logs", LAYOUTS[layout])
    table = as_csv(folder, tmp_path)
    assert (len(table), column(table, "loss")) == (9, LOSSES)
    assert column(table, "tokens") == dict.fromkeys(LOSSES, 200)
    tokens = backfilled(folder, tmp_path)["train_tokens_total"]
    # Each rank's counter reaches 600 before the kill, and 500 after it.
    ends = {(rank, at > 99): value for rank, at, value in tokens}
    assert ends == {(rank, late): 600 - 100 * late for rank in "01" for late in (False, True)}
    assert not capsys.readouterr().err


def test_runs_that_were_joined_come_apart_and_a_copy_is_no_restart(tmp_path):
    other = text_of(part([1, 2], float, run_id="other", at=5))
    text, _ = as_report(lay_out(tmp_path, {"rank-0.jsonl": A0 + other + A1 + B0 + B1 + other + A0}))
    other, toy = sorted(text.split("It trained ")[1:])
    assert toy.startswith("9 steps on 2 ranks") and "It restarted once and repeated 2 steps." in toy
    assert other.startswith("2 steps in 11 s, and finished.") and "restarted" not in other


def test_a_pipe_is_read_as_a_file_is(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=(A0 + B0 + A1 + B1,), daemon=True).start()
    assert column(as_csv(pipe, tmp_path), "loss") == LOSSES


def test_a_renamed_log_is_not_overwritten(tmp_path, capsys):
    path = lay_out(tmp_path, {"all.jsonl": A0}) / "all.jsonl"
    assert main(["export", str(path), "--to=csv", f"-o{path}"]) == 2
    assert "is one of the run logs" in capsys.readouterr().err and path.read_text() == A0


@pytest.mark.parametrize(
    ("skew", "words"),
    [(3600, "60 min ahead of"), (-3600, "60 min behind"), (100, "2 min ahead of")],
)
def test_a_ranks_wrong_clock_is_named_and_set_right(tmp_path, capsys, skew, words):
    first, second = job(1, first_at=skew, second_at=100 + skew)
    folder = lay_out(tmp_path / "logs", {**BOTH, "rank-1.jsonl": text_of(first + second)})
    assert column(as_csv(folder, tmp_path), "loss") == LOSSES
    assert f"The clock of rank 1 was {words} that of rank 0." in capsys.readouterr().err
    steps = backfilled(folder, tmp_path)["train_global_step"]
    assert {(at, step) for rank, at, step in steps if rank == "1"} >= {(10, 1), (15, 6), (114, 9)}


def test_a_restart_on_a_clock_that_is_behind_still_comes_last(tmp_path, capsys):
    ranks = [job(rank, second_at=-3585) for rank in range(2)]
    folder = write(tmp_path / "logs", *(first + second for first, second in ranks))
    assert column(as_csv(folder, tmp_path), "loss") == LOSSES
    assert "A restart began 60 min before the last step that preceded it" in capsys.readouterr().err
    assert max(backfilled(folder, tmp_path)["run:train_global_step:max"])[1:] == (29, 9)


def with_a_jump(seconds):
    later = part(range(1, 5), float, at=seconds)
    return text_of(part(range(1, 3), float, end=None) + later[3:])


def two_at_once():
    ours, theirs = (part(range(1, 5), float, at=at, end=None) for at in (0, 1))
    return text_of(ours[:2] + theirs[:4] + ours[2:] + theirs[4:])


ODDITIES = {
    "Only 1 of its 2 ranks has a log here. With rank 0 missing": RANK_1,
    "has a log here before a restart. With rank 0 missing": {"rank-0.jsonl": B0, **RANK_1},
    "rank-0.jsonl holds no row": {"rank-0.jsonl": "", **RANK_1},
    "rank-0.jsonl.zst is left out": {"rank-0.jsonl.zst": "(\xb5/\xfd", **RANK_1},
    "are missing from the log of rank 0": {**BOTH, "rank-0.jsonl": A0 + B0[: len(B0) // 2]},
    "lacks the steps between 2 and 5": {
        "rank-0.jsonl.2": "".join(A0_LINES[:3]),
        "rank-0.jsonl": "".join([A0_LINES[0], *A0_LINES[5:], B0]),
        **RANK_1,
    },
    "joined out of order": {"rank-0.jsonl": B0 + A0, **RANK_1},
    "clock jumped 60 min back": {"rank-0.jsonl": with_a_jump(-3600)},
    "clock jumped 10 min forward": {"rank-0.jsonl": with_a_jump(600)},
    "The rows of several processes are mixed": {"rank-0.jsonl": two_at_once()},
}


@pytest.mark.parametrize("cause", ODDITIES)
def test_what_cannot_be_set_right_is_named(tmp_path, capsys, cause):
    folder = lay_out(tmp_path / "logs", ODDITIES[cause])
    for read in (as_csv, backfilled):
        read(folder, tmp_path)
        assert capsys.readouterr().err.count(cause) == 1


def test_the_report_repeats_a_warning_for_those_who_see_only_the_page(tmp_path):
    assert "With rank 0 missing" in as_report(lay_out(tmp_path, RANK_1))[0]


def test_two_experiments_under_one_id_stay_apart_if_their_folders_do(tmp_path, capsys):
    write(tmp_path / "a", part([1], lambda _: 1))
    write(tmp_path / "b", part([1], lambda _: 7))
    assert [row["loss"] for row in as_csv(tmp_path, tmp_path)] == ["1.0", "7.0"]
    assert "hold different logs of the run id toy" in capsys.readouterr().err


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.integers(1, 4), st.integers(1, 3)), min_size=1, max_size=4),
    st.lists(st.integers(-9, 9), min_size=3, max_size=3),
    st.integers(),
)
def test_restarts_are_found_in_any_order_of_joining_and_on_any_clocks(
    tmp_path_factory, attempts, skews, seed
):
    texts, expected, first = [], {}, 0
    for number, (advance, size) in enumerate(attempts):
        steps = range(first := first + advance, first + 4)
        for rank in range(size):
            at, loss = 100 * number + 50 * skews[rank], 10 * number + 2 * rank
            texts.append(text_of(part(steps, lambda _, x=loss: x, at=at, rank=rank, size=size)))
        expected |= dict.fromkeys(steps, 10 * number + size - 1)
    chance = random.Random(seed)
    texts += chance.choices(texts, k=2)
    chance.shuffle(texts)
    folder = lay_out(tmp_path_factory.mktemp("run"), {"rank-0.jsonl": "".join(texts)})
    assert column(as_csv(folder, folder), "loss") == expected
