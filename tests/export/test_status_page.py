import html
import json
import math
import re
from statistics import median

import pytest

import otel_train
from otel_train.core.curves import CurveRecorder, Curves
from otel_train.core.records import ScalarRecord, StepRecord
from otel_train.export.rank_files import RankReader
from otel_train.incidents import markup
from otel_train.runtime import page_curves
from otel_train.runtime.status_page import render
from tests.support.incidents import why
from tests.support.models import Gpt, train
from tests.support.processes import eventually, get
from tests.support.run_logs import words_of

MARKUP = "</h2><script>alert(1)</script><img src=x>{style}&amp;"


def test_it_shows_the_ranks_and_what_why_says_and_nothing_private(node):
    def read_shard():
        raise ValueError("patient 4711")

    def page_with(words):
        url = node.url.removesuffix("metrics")
        return eventually(lambda: words in words_of(page := get(url)) and page)

    model = Gpt()
    with pytest.raises(ValueError), otel_train.instrument(model, run_id=MARKUP) as run:
        losses = train(model, 3)
        text = words_of(page_with(f"ETA 3 other {losses[-1]:.4f}"))
        assert f"{MARKUP} Gpt, 1 rank" in text
        run.log({f"eval/{MARKUP}": 0.25, "eval_runtime": 3, "reward": 1})
        run.record(loss=math.nan)
        train(model, 2)
        read_shard()
    page = page_with("failed with ValueError")
    text, verdict = words_of(page), why(node.url)[MARKUP]["verdict"]
    assert "`read_shard`" in verdict and verdict.replace("`", "") in text
    assert re.search(r"Incidents .* nonfinite 4 .* crash 5 ", text)
    assert "Red marks a loss that is not finite." in text and "tokens/s since the start" in text
    assert f"Latest eval Metric Value Step eval/{MARKUP} 0.25 3 Process" in text
    assert "4711" not in page and __file__ not in html.unescape(page)
    assert not re.search(r"<script|<img|//", page) and "default-src 'none'" in page


def test_it_says_so_when_there_is_no_rank(tmp_path):
    assert "No rank is reporting here." in render(RankReader(tmp_path), tmp_path)


def curves_of(steps, loss, seconds=lambda _: 0.5, evals=None):
    """As the page gets them, of a rank that has resumed from step 1,000."""
    recorder = CurveRecorder()
    for number in range(1, steps + 1):
        time = seconds(number) if number > 1 else None
        recorder.add(StepRecord(number, 1000 + number, 0.0, time, loss=loss(number), tokens=100))
    recorder.add(ScalarRecord("custom", 1000 + steps, evals or {}))
    stored = json.dumps(recorder.curves().to_json(), allow_nan=False)
    assert len(stored) < 50_000
    return Curves.from_json(json.loads(stored))


def drawn(*ranks):
    page = markup.html(page_curves.blocks(dict(enumerate(ranks)), is_one_process=len(ranks) == 1))
    paths = re.findall(r'class="(\w+)" d="([^"]*)"', page)
    points = [(k, re.findall(r"([\d.]+),([\d.]+)", path)) for k, path in paths]
    return words_of(page), [(k, [(float(x), float(y)) for x, y in own]) for k, own in points]


def test_one_bad_step_in_a_long_run_stays_visible():
    def loss(step):
        return {5_000: 8.0, 15_000: math.nan}.get(step, 2 + 1 / step)

    text, paths = drawn(curves_of(20_000, loss, lambda step: 5 if step == 10_000 else 0.5))
    last = median(map(loss, range(19_981, 20_001)))
    assert f"median {last:.4f} in the last 20 steps" in text and "step 1,001 21,000" in text
    assert "200 tokens/s since the start" in text and "mean of 256 steps" in text
    (_, shade), _, (_, [(nan_at, _)]), (_, speeds), _ = paths
    # The picture is 100 wide and high, and its y runs downwards.
    assert min(shade, key=lambda point: point[1]) == pytest.approx((25, 0), abs=1)
    assert nan_at == pytest.approx(75, abs=1)
    assert max(speeds, key=lambda point: point[1]) == pytest.approx((50, 90), abs=1)


def test_ranks_are_joined_though_one_is_ahead_and_one_has_no_loss():
    text, _ = drawn(
        curves_of(128, lambda _: 2.0, evals={"val_loss": 3.0, "val_acc": 0.5}),
        curves_of(128, lambda _: 4.0, evals={"val_loss": 5.0, "val_acc": 0.5}),
        curves_of(129, lambda _: None),
    )
    assert "200 tokens/s/device" in text and "2 steps on this node's 3 ranks" in text
    assert "median 3.0000" in text and "val_loss 3 on rank 0 1,128 val_acc 0.5 1,128" in text


@pytest.mark.parametrize("loss", [math.nan, math.inf, 0.0, -3.0, 1e300])
def test_any_loss_can_be_drawn(loss):
    text, paths = drawn(curves_of(9, lambda step: 1.0 if step < 3 else loss))
    assert ("not finite" in text) == ("median" not in text) == (not math.isfinite(loss))
    assert all(0 <= y <= 100 for _, points in paths for _, y in points)
