import html
import re

import pytest

from tests.support.chromium import drawn
from tests.support.incidents import why
from tests.support.run_logs import as_report, part, row, write

MARKUP = "</script><img src=x onerror=\"document.title='run'\">&amp;"


def test_it_says_where_the_time_went_and_merges_ranks_and_restarts(tmp_path):
    def rank(number):
        options = {"rank": number, "size": 2}
        first = part(
            range(1, 42), lambda _: 4 + number, config={"lr": 1, "n": 8}, end=None, **options
        )
        second = part(
            range(31, 82), lambda _: 2 + number, at=140, config={"lr": 2, "n": 8}, **options
        )
        return first + second

    text, charts = as_report(write(tmp_path, rank(0), rank(1)))
    # Start-ups of 9 s, 41 and 51 steps of 1 s, and 90 s between the two processes.
    assert text.startswith(
        "toy It trained 81 steps on 2 ranks in 3 min, and finished. Steps took 46% of that time: "
        "backward (23%), waiting for data (12%) and forward (12%). The rest went to downtime "
        "(45%) and start-up (9%). It restarted once and repeated 11 steps. "
        "The loss went from 4.5000 to a median of 2.5000 in the last 20 steps. Over all its "
        "starts, a step took 1.0 s on average, at 200 tokens/s. There is no MFU"
    )
    assert (
        "Across the restarts of toy from step 1 from step 31 lr 1 2 What else differs is not"
        in text
    )
    highest, mean = charts["Loss"]["traces"]
    assert (mean["y"], highest["y"]) == ([4.5] * 30 + [2.5] * 51, [5] * 30 + [3] * 51)
    assert [step for step, _ in charts["Loss"]["restarts"]] == [31]
    phases = {t["name"]: set(t["y"]) for t in charts["Seconds per step, by phase"]["traces"]}
    assert phases == {"data": {0.25}, "forward": {0.25}, "backward": {0.5}}
    assert "MFU" not in charts


def test_thinning_keeps_each_spike_and_marks_what_is_not_finite(tmp_path):
    odd = {7_777: 50.0, 12_345: -3.0, 15_000: "NaN"}
    _, charts = as_report(write(tmp_path, part(range(1, 20_001), lambda step: odd.get(step, 1.0))))
    thinned, _, marks = charts["Loss"]["traces"]
    points = dict(zip(thinned["x"], thinned["y"], strict=True))
    assert len(points) < 2000 and (points[7_777], points[12_345], marks["x"]) == (50, -3, [15_000])


@pytest.mark.parametrize(
    ("attempts", "words"),
    [
        ([[5, 4, "NaN", "NaN"]], "from 5.0000 to nan. It was not finite in 2 steps. The first was"),
        ([[5, "Infinity", 3]], "of 4.0000 in the last 2 steps. It was not finite in 1 step. The"),
        ([["NaN", "NaN"]], "The loss was not finite in any step."),
        ([[5, "NaN"], [5, 4]], "It was not finite in steps that were later repeated."),
    ],
)
def test_it_hides_no_loss_that_is_not_finite(tmp_path, attempts, words):
    rows = []
    for number, losses in enumerate(attempts):
        steps = range(1, len(losses) + 1)
        rows += part(steps, [None, *losses].__getitem__, at=100 * number, end="failed")
    assert words in as_report(write(tmp_path, rows))[0]


@pytest.mark.parametrize(
    ("end", "words"),
    [
        ("failed", "failed"),
        ("lost", "was killed"),
        ("stopped", "was stopped"),
        (None, "has no recorded"),
    ],
)
def test_a_run_has_finished_only_if_each_rank_has(tmp_path, end, words):
    ranks = [part([1, 2], float, size=2), part([1, 2], float, rank=1, size=2, end=end, at=-3600)]
    assert f"on 2 ranks in 11 s, and {words}" in as_report(write(tmp_path, *ranks))[0]


def incident(kind, step, at, evidence, **values):
    values = {"summary": f"It had a {kind}.", "id": f"{kind} {step}", "steps": [step], **values}
    return row("incident", at, kind=kind, global_step=step, evidence=evidence, **values)


def spike(step, **values):
    evidence = {"figure": "loss", "loss": 9.0, "losses_before": [1.0]}
    return incident("loss_spike", step, 9 + step, evidence, **values)


def test_it_opens_with_what_why_says_and_marks_each_incident_on_the_plots(tmp_path):
    place = {"file": "data.py", "line": 88, "function": "read"}
    summary = "The rank failed with KeyError in `read` (data.py:88)."
    error = {"type": "KeyError", "message": MARKUP}
    crash = incident(
        "crash",
        60,
        170,
        {"fatal": True, "exception": error, "stack": [place]},
        place=place,
        summary=summary,
    )
    ranks = []
    for rank in range(2):
        options = {"rank": rank, "size": 2, "end": None}
        first = [*part(range(1, 41), float, **options), spike(10, steps=[10, 12], count=2)]
        second = part(range(31, 61), float, at=100, **options) + [crash] * rank
        ranks.append([*first, *second, row("end", 171, state=["stopped", "failed"][rank])])
    text, charts = as_report(write(tmp_path, *ranks))
    verdict = why(tmp_path)["toy"]["verdict"]
    assert verdict.startswith("Rank 1 on h") and "`read` (data.py:88)" in verdict
    assert text.startswith(f"toy Incidents {verdict.replace('`', '')}")
    assert MARKUP in text and MARKUP not in (tmp_path / "report.html").read_text()
    assert "loss_spike 0 h 10 It had a loss_spike. It happened twice." in text
    for chart in charts.values():
        assert [(mark["x"], mark["name"]) for mark in chart["marks"]] == [
            (10, "loss spike"),
            (12, ""),
            (60, "crash"),
        ]
    assert charts["Loss"]["marks"][2]["hover"] == "Step 60: crash on rank 1"


def test_a_flood_of_slow_steps_hides_no_other_incident(tmp_path):
    slow = [incident("slow_step", step, 9 + step, {}) for step in range(2, 300)]
    text, charts = as_report(write(tmp_path, [*part(range(1, 400), float), *slow, spike(350)]))
    marks = charts["Loss"]["marks"]
    assert (len(marks), marks[-1]["name"]) == (100, "loss spike")
    assert "It had a loss_spike. This leaves out 199 incidents in between." in text


def test_a_run_that_never_stepped_still_has_a_report(tmp_path):
    text, charts = as_report(write(tmp_path, part([], float, end="failed")))
    assert "It trained 0 steps in 9.0 s, and failed. The time went to" in text and not charts


def test_several_runs_draw_in_chromium_with_no_error_no_request_and_names_as_text(tmp_path):
    scalars = row("scalars", 11, global_step=1, values={MARKUP: 1})
    config = {"<b>": "<img src=x>", MARKUP: MARKUP, "same": 1}
    named = part(range(1, 9), float, run_id=MARKUP, config=config)
    write(tmp_path / "a", [*named, scalars, spike(4, summary=MARKUP)])
    write(tmp_path / "b", part(range(1, 9), float, run_id="b", config={"same": 1}))
    text, charts = as_report(tmp_path)
    assert f"<b> <img src=x> (not set) {MARKUP} {MARKUP} (not set) What else" in text
    assert len(charts["Loss"]["traces"]) == 2

    page = drawn(tmp_path / "report.html", tmp_path)
    body = page.partition('<body class="drawn">')[2].partition("<script>")[0]
    assert body.count('class="plot js-plotly-plot"') == len(charts)
    assert "<title>2 runs" in page and "<img" not in re.sub(r'="[^"]*"', "", body)
    legends = re.findall(r'<text class="legendtext"(?:[^">]|"[^"]*")*>(.*?)</text>', body)
    assert any(legend.startswith("<b>=<img src=x>") for legend in map(html.unescape, legends))
    assert body.count(">▼</text>") == len(charts) - 1  # all but the other run's phases
