"""The diagnosis of ranks of which only the metrics are known."""

from dataclasses import replace

from otel_train.incidents.account import account_of
from otel_train.incidents.live import live_runs


def diagnose(snapshots):
    """The verdict on one reading of an endpoint that shows these ranks."""
    numbered = [replace(s, labels={"rank": "0", **s.labels}) for s in snapshots]
    [run] = live_runs(numbered, [])
    return account_of(run).verdict
