import re

import pytest
import yaml

from deploy.generator import rules
from otel_train.version import __version__
from tests.support.cluster import output
from tests.support.processes import ROOT
from tests.support.promtool import Story


def render(tmp_path, values, code=0):
    (tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
    text = output("helm", "template", "x", rules.CHART, "-f", tmp_path / "values.yaml", code=code)
    return text if code else {d["kind"]: d for d in yaml.safe_load_all(text) if d}


def test_by_default_the_chart_holds_the_rules_of_the_plain_file(tmp_path):
    objects = render(tmp_path, {})
    plain = yaml.safe_load((ROOT / "deploy/prometheus/rules.yaml").read_text())
    assert objects["PrometheusRule"]["spec"] == plain
    assert objects["PodMonitor"]["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    output("helm", "lint", "--strict", rules.CHART)


def test_the_chart_and_the_examples_image_have_the_version_of_the_package():
    chart = yaml.safe_load((rules.CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__
    files = [ROOT / "deploy/Dockerfile", ROOT / "docs/guides/kubernetes.md"]
    files += (ROOT / "deploy/kubernetes").iterdir()
    text = "".join(file.read_text() for file in files)
    assert set(re.findall(r"otel-train-demo\S*", text)) == {f"otel-train-demo:{__version__}"}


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


def test_an_alert_has_the_pods_label_its_namespaces_severity_and_a_link_to_its_board(tmp_path):
    severities = [
        {"alert": "TrainOutOfMemory", "namespace": "prod", "severity": "critical"},
        {"alert": "TrainStalled", "severity": "unused"},
        {"namespace": "sandbox", "severity": "info"},
        {"alert": "TrainOutOfMemory", "severity": "ticket"},
        {"namespace": "prod", "severity": "unreached"},
    ]
    values = {
        "podMonitor": {"podLabels": ["example.com/team"]},
        "rules": {
            "severities": severities,
            "grafanaUrl": "https://grafana.example/",
            "prometheusUrl": "https://metrics.example/ml",
        },
    }
    objects = render(tmp_path, values)
    assert objects["PodMonitor"]["spec"]["podTargetLabels"] == ["example.com/team"]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(objects["PrometheusRule"]["spec"]))
    stories, fired, run = [], [], "a&b c"
    for namespace, severity in {"prod": "critical", "sandbox": "info", "ml": "ticket"}.items():
        target = {"namespace": namespace, "example_com_team": "speech"}
        stories.append(Story(run_id=run, target=target).set(3, ooms=1).wait(2))
        words = {
            "summary": f"Run {run}: rank 3 on node-1 ran out of memory.",
            "description": "See on the Memory board whether memory grew steadily, as in a leak, "
            "or peaked at once. To learn more, run: otel-train why --prometheus "
            f"https://metrics.example/ml --run='{run}' --namespace {namespace}",
            "dashboard_url": "https://grafana.example/d/otel-train-memory"
            f"?var-run=a%26b+c&var-namespace={namespace}",
        }
        labels = {**target, "run_id": run, "rank": "3", "host": "node-1", "severity": severity}
        fired.append({"exp_labels": labels, "exp_annotations": words})
    alerts = [{"alertname": "TrainOutOfMemory", "exp_alerts": fired}]
    Story.together(stories).check(tmp_path, [], alerts, tmp_path / "rules.yaml")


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
        ({"podMonitor": {"podLabels": ["a) or vector(1"]}}, "podLabels"),
        ({"rules": {"severities": [{"namespace": "}}", "severity": "info"}]}}, "severities"),
        ({"rules": {"severities": [{"alert": "TrainStalled"}]}}, "severity"),
        ({"rules": {"grafanaUrl": "https://a/{{ b }}"}}, "grafanaUrl"),
        ({"rules": {"prometheusUrl": "https://a/$(b)"}}, "prometheusUrl"),
        ({"rules": {"disabledAlerts": ["Stalled"]}}, "disabledAlerts"),
    ],
)
def test_a_bad_value_is_refused_by_name(tmp_path, values, named):
    assert named in render(tmp_path, values, code=1)
