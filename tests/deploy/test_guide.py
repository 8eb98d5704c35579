"""The Kubernetes guide's commands, from an empty folder."""

import yaml

from otel_train.cli import main
from tests.support.cluster import output
from tests.support.manual import blocks, commands

PAGE = "docs/guides/kubernetes.md"


def test_the_chart_is_written_out_and_renders_with_the_guides_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (_, *write_out), (helm, _install, *arguments) = commands(PAGE)[:2]
    assert main(write_out) == 0
    (values,) = blocks(PAGE, "yaml")
    (tmp_path / "values.yaml").write_text(values)
    arguments[1] = tmp_path / arguments[1]
    text = output(helm, "template", *arguments, "-f", tmp_path / "values.yaml")
    kinds = {document["kind"] for document in yaml.safe_load_all(text) if document}
    assert kinds == {"PodMonitor", "PrometheusRule", "ConfigMap"}
    assert "https://grafana.example.com" in text
