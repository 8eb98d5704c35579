"""The Compose file and the image, as far as they run without Docker."""

import json
import re
from pathlib import Path

import yaml

from tests.support.cluster import output
from tests.support.ports import free_port
from tests.support.processes import ROOT, eventually

DEPLOY = ROOT / "deploy"


def test_the_compose_stack_is_valid_and_listens_on_loopback_alone():
    text = output(
        "docker-compose", "-f", DEPLOY / "compose/compose.yaml", "config", "--format=json"
    )
    services = json.loads(text)["services"]
    assert "--web.listen-address=127.0.0.1:9090" in services["prometheus"]["command"]
    assert services["grafana"]["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    mounts = [mount for service in services.values() for mount in service["volumes"]]
    assert all(Path(mount["source"]).exists() for mount in mounts if mount["type"] == "bind")
    output("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yaml")


def test_the_collector_has_a_whole_pipeline_for_each_signal_that_its_guide_turns_on():
    config = yaml.safe_load((DEPLOY / "collector/config.yaml").read_text())
    guide = (ROOT / "docs/guides/collector.md").read_text()
    pipelines = config["service"]["pipelines"]
    assert set(pipelines) == {s.lower() for s in re.findall(r"OTEL_(\w+)_EXPORTER=otlp", guide)}
    for pipeline in pipelines.values():
        for part in ("receivers", "processors", "exporters"):
            assert pipeline[part] and set(pipeline[part]) <= set(config[part])


def test_the_image_copies_only_what_exists_and_is_not_ignored():
    lines = re.findall(r"(?m)^COPY (.*) \S+$", (DEPLOY / "Dockerfile").read_text())
    sources = {source for line in lines for source in line.split()}
    assert sources == set(re.findall(r"!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text()))
    assert all((ROOT / source).exists() for source in sources)


def test_in_kubernetes_an_endpoint_on_loopback_says_that_it_cannot_be_scraped(node):
    pod = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    source, words = "otel_train.instrument(model); train(1)", "On loopback it cannot be scraped"
    assert words in node.script(source, **pod).finish().err
    sidecar = node.python("-m", "otel_train", "serve", f"--port={free_port()}", **pod)
    assert eventually(lambda: words in sidecar.err, 20)
    # Beside a sidecar, the address is the sidecar's affair.
    assert words not in node.script(source, **pod).finish().err
