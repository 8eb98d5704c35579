"""The tutorial's script gets the answers that the tutorial and the README show."""

import re
import signal

import pytest

from tests.support.manual import blocks, commands
from tests.support.processes import eventually

PAGE = "docs/tutorial.md"
(SCRIPT,) = blocks(PAGE)
OPENING, CLOSING, BUDGET, HANG, PAST_HANG = blocks(PAGE, "text")
_VARYING = (
    r"(?<= on )\S+(?= has| was)|It ended .*|train-\w+|localhost:\d+|pid is \d+|graph.py:\d+"
    r"|[\d.]+( ms\b| s\b| min\w*|%)"
)


def without_what_varies(text):
    return " ".join(re.sub(_VARYING, "", text).split())


def otel_train(node, *arguments):
    return node.python("-m", "otel_train", *arguments, cwd=node.directory).finish().out


def test_why_names_the_line_that_hangs_also_after_the_job_has_gone(node):
    assert set(blocks("README.md", "text")[0].splitlines()) <= set(HANG.splitlines())
    job = node.torchrun(2, node.write(SCRIPT, prelude=""), "--hang", cwd=node.directory)
    eventually(lambda: job.err.count("is stalled") == 2, 180)
    eventually(lambda: "all_reduce" in otel_train(node, "why"))
    assert without_what_varies(otel_train(node, "why")) == without_what_varies(HANG)

    job.send_signal(signal.SIGINT)
    job.wait(150)
    assert without_what_varies(otel_train(node, "why")).startswith(without_what_varies(PAST_HANG))


@pytest.mark.slow
def test_the_run_says_what_slows_it_down(node):
    job = node.torchrun(2, node.write(SCRIPT, prelude=""), cwd=node.directory).finish(seconds=300)
    for line in (OPENING + CLOSING).splitlines():
        assert without_what_varies(line) in without_what_varies(job.err)
    _, *arguments = re.search(r"`(otel-train why --run \S+)`", job.err)[1].split()
    said = otel_train(node, *arguments)
    assert said.partition("A step takes")[2].splitlines()[1].split()[:4] == BUDGET.split()[5:9]


@pytest.mark.slow
def test_the_report_labels_the_sweeps_runs_by_their_rates(node):
    *_, (_for, _lr, _in, *rates, _do), (variable, *launch), _done, (_, *report) = commands(PAGE)
    rates = [rate.rstrip(";") for rate in rates]
    script, variables = node.write(SCRIPT, prelude=""), dict([variable.split("=")])
    for rate in rates:
        arguments = [word.replace("$lr", rate) for word in launch[launch.index("train.py") + 1 :]]
        node.torchrun(2, script, *arguments, cwd=node.directory, **variables).finish()
    otel_train(node, *report)
    page = (node.directory / "logs/report.html").read_text()
    assert len(rates) == 3 and all(f"lr={rate}" in page for rate in rates)
