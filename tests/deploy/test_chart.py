import pytest
import yaml

from deploy.generator import rules
from otel_train.version import __version__
from tests.support.cluster import output
from tests.support.processes import ROOT


def render(tmp_path, values, code=0):
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    text = output("helm", "template", "x", rules.CHART, "-f", tmp_path / "values.yaml", code=code)
    return text if code else {d["kind"]: d for d in yaml.safe_load_all(text) if d}


def test_by_default_the_chart_holds_the_rules_of_the_plain_file(tmp_path):
    objects = render(tmp_path, {})
    plain = yaml.safe_load((ROOT / "deploy/prometheus/rules.yaml").read_text())
    assert objects["PrometheusRule"]["spec"] == plain
    assert objects["PodMonitor"]["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    assert yaml.safe_load((rules.CHART / "Chart.yaml").read_text())["version"] == __version__
    output("helm", "lint", "--strict", rules.CHART)


def test_every_threshold_reaches_a_rule_and_the_rules_stay_valid(tmp_path):
    defaults = yaml.safe_load((rules.CHART / "values.yaml").read_text())["thresholds"]
    thresholds = {
        name: 1_000_100 + number if name.endswith("Seconds") else float(f"0.9{number:02}7")
        for number, name in enumerate(defaults)
    }
    settings = {
        "keepLabels": ["team"],
        "disabledAlerts": ["TrainLossSpike"],
        "runbookUrl": "https://wiki.example/runbook",
    }
    spec = render(tmp_path, {"thresholds": thresholds, "rules": settings})["PrometheusRule"]["spec"]
    text = yaml.safe_dump(spec, width=10**6)
    unused = [name for name, value in thresholds.items() if str(value) not in text]
    assert unused == ["lossSpikeFactor"]
    assert "by (namespace, run_id, team)" in text and "run_id)" not in text
    assert "runbook_url: https://wiki.example/runbook#trainstalled" in text
    (tmp_path / "rules.yaml").write_text(text)
    output("promtool", "check", "rules", tmp_path / "rules.yaml")


def test_each_part_can_be_turned_off_and_labels_stay_text(tmp_path):
    off, labels = {"enabled": False}, {"note": 'a: "b"\nc: {{ d }}'}
    objects = render(tmp_path, {"rules": off, "dashboards": off, "labels": labels})
    assert list(objects) == ["PodMonitor"]
    assert labels.items() <= objects["PodMonitor"]["metadata"]["labels"].items()
    assert "PodMonitor" not in render(tmp_path, {"podMonitor": off})


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"thresholds": {"stallSecs": 60}}, "stallSecs"),
        ({"thresholds": {"stallSeconds": "5m"}}, "stallSeconds"),
        ({"thresholds": {"memoryShare": 95}}, "memoryShare"),
        ({"rules": {"keepLabels": ["a) or vector(1"]}}, "keepLabels"),
        ({"rules": {"disabledAlerts": ["Stalled"]}}, "disabledAlerts"),
    ],
)
def test_a_bad_value_is_refused_by_name(tmp_path, values, named):
    assert named in render(tmp_path, values, code=1)
