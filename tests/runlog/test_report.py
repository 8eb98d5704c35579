import html
import json
import os
import re
import subprocess

from otel_train.cli import main
from tests.support.processes import program
from tests.support.run_logs import part, row, write

MARKUP = "</script><img src=x onerror=\"document.title='run'\">&amp;"


def report(folder):
    assert main(["report", str(folder)]) == 0
    page = (folder / "report.html").read_text(encoding="utf-8")
    charts = json.loads(re.search(r'id="charts">(.*?)</script>', page)[1])
    text = html.unescape(
        re.sub(r"<[^>]+>", " ", page.partition("<body>")[2].partition("<script>")[0])
    )
    return " ".join(text.split()), {chart["title"]: chart for chart in charts}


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

    text, charts = report(write(tmp_path, rank(0), rank(1)))
    # Start-ups of 10 s, 40 and 50 timed steps of 1 s, and 90 s between the two processes.
    assert text.startswith(
        "toy It trained 81 steps on 2 ranks in 3 min, and finished. Steps took 45% of that time: "
        "backward (22%), waiting for data (11%) and forward (11%). The rest went to being down "
        "between restarts (45%) and start-up (10%). It restarted once and repeated 11 steps. "
        "The loss went from 4.5000 to 2.5000. The median step ran at 200 tokens/s. There is no MFU"
    )
    assert "Across the restarts of toy from step 1 from step 31 lr 1 2 All settings" in text
    highest, mean = charts["Loss"]["traces"]
    assert (mean["y"], highest["y"]) == ([4.5] * 30 + [2.5] * 51, [5] * 30 + [3] * 51)
    assert [step for step, _ in charts["Loss"]["restarts"]] == [31]
    phases = {t["name"]: set(t["y"]) for t in charts["Seconds per step, by phase"]["traces"]}
    assert phases == {"data": {0.25}, "forward": {0.25}, "backward": {0.5}}
    assert "MFU" not in charts


def test_thinning_keeps_each_spike_and_marks_what_is_not_finite(tmp_path):
    odd = {7_777: 50.0, 12_345: -3.0, 15_000: "NaN"}
    _, charts = report(write(tmp_path, part(range(1, 20_001), lambda step: odd.get(step, 1.0))))
    thinned, _, marks = charts["Loss"]["traces"]
    points = dict(zip(thinned["x"], thinned["y"], strict=True))
    assert len(points) < 2000 and (points[7_777], points[12_345], marks["x"]) == (50, -3, [15_000])


def test_a_run_that_never_stepped_still_has_a_report(tmp_path):
    text, charts = report(write(tmp_path, part([], float, end="failed")))
    assert "It trained 0 steps on 1 rank in 0 ms, and failed." in text and not charts


def test_several_runs_draw_in_chromium_with_no_error_no_request_and_names_as_text(tmp_path):
    scalars = row("scalars", 11, global_step=1, values={MARKUP: 1})
    named = part(range(1, 9), float, run_id=MARKUP, config={MARKUP: MARKUP, "same": 1})
    write(tmp_path / "a", [*named, scalars])
    write(tmp_path / "b", part(range(1, 9), float, run_id="b", config={"same": 1}))
    text, charts = report(tmp_path)
    assert f"Between runs {MARKUP} b {MARKUP} {json.dumps(MARKUP)} (not set) All" in text
    assert len(charts["Loss"]["traces"]) == 2

    options = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    options += ["--disable-background-networking", "--disable-component-update"]
    options += ["--no-sandbox"] * (os.geteuid() == 0)
    options += [f"--user-data-dir={tmp_path}/profile", "--enable-logging=stderr", "--dump-dom"]
    page = (tmp_path / "report.html").as_uri()
    command = [program("chromium"), *options, "--virtual-time-budget=20000", page]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    # The page's policy forbids every request, and one that it blocks is a console error.
    assert "default-src 'none'" in result.stdout and "CONSOLE" not in result.stderr, result.stderr
    body = result.stdout.partition('<body class="drawn">')[2].partition("<script>")[0]
    assert body.count('class="plot js-plotly-plot"') == len(charts)
    assert "<title>2 runs" in result.stdout and "<img" not in re.sub(r'="[^"]*"', "", body)
    legends = re.findall(r'<text class="legendtext"(?:[^">]|"[^"]*")*>(.*?)</text>', body)
    assert MARKUP in map(html.unescape, legends)
