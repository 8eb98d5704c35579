"""The exposition of a snapshot that has every field. Its names are a promise to users."""

import dataclasses
import re
import socket
import subprocess

import pytest

from otel_train.core.catalogue import METRICS
from otel_train.core.records import Snapshot
from otel_train.export.rank_files import RankFile
from otel_train.export.scrape import ScrapeServer
from tests.support.processes import ROOT, Scrape, program

GOLDEN = ROOT / "tests" / "data" / "golden-scrape.txt"
LABELS = {
    "run_id": "golden",
    "host": "h",
    "rank": "5",
    "dp_rank": "1",
    "pp_rank": "0",
    "tp_rank": "1",
}


def full_snapshot():
    values = {}
    for metric in METRICS:
        number = sum(metric.name.encode())  # stays the same when other metrics are added
        values[metric.field] = (
            metric.choices[0] if metric.choices else {"x": number} if metric.by else number
        )
    values |= {"info": {"model": "M"}, "incident": {"kind": "oom", "place": "a.py:f"}}
    return Snapshot(**values, labels=LABELS, layout_settled=True)


@pytest.fixture
def expose(tmp_path):
    files = []

    def expose(*snapshots):
        for snapshot in snapshots:
            files.append(RankFile(tmp_path))
            files[-1].write(snapshot)
        with ScrapeServer(socket.create_server(("127.0.0.1", 0)), tmp_path) as server:
            return server.render()[0].decode()

    yield expose
    for file in files:
        file.release()


def test_the_scrape_is_the_golden_one(expose):
    text = re.sub(r"(?m)^(train_telemetry_age_seconds\S+) .*$", r"\1 0.0", expose(full_snapshot()))
    ours = [line for line in text.splitlines() if "target_info" not in line]
    assert ours == GOLDEN.read_text().splitlines()
    assert {s.name for s in Scrape(text).samples} == {
        "target_info",
        *(m.prometheus_name for m in METRICS),
    }


def test_ranks_with_unlike_labels_and_odd_text_pass_promtool(expose):
    odd = 'a"b\\c\nd é 漢'
    full = full_snapshot()
    early = dataclasses.replace(
        full, labels={"run_id": "golden", "host": "h", "rank": "6"}, layout_settled=False
    )
    other = dataclasses.replace(
        full, labels={**LABELS, "run_id": odd, "team": odd}, custom={odd: 1}
    )
    text = expose(full, early, other)
    check = subprocess.run(
        [program("promtool"), "check", "metrics"], input=text.encode(), capture_output=True
    )
    assert (check.returncode, check.stderr) == (0, b"")
    scrape = Scrape(text)
    assert scrape.value("train_custom", run_id=odd, team=odd, name=odd) == 1
    shown = {s.name for s in scrape.samples if s.labels.get("rank") == "6"}
    assert {"train_run_state", "train_phase_active", "train_run_info"} <= shown
    assert not {"train_steps_total", "train_loss"} & shown
