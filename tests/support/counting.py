"""Makes the better ways of counting FLOPs fail, so that a test reaches the one that it is about."""

from otel_train.core.work import Uncountable
from otel_train.probe.analysis.flops import fake_run, watch


def _fail(*_):
    raise Uncountable("its twin is turned off")


def count_by(monkeypatch, source):
    if source != "observed":
        monkeypatch.setattr(watch, "obstacle", lambda _: watch.COMPILED)
    if source == "formula":
        monkeypatch.setattr(fake_run, "count", _fail)
