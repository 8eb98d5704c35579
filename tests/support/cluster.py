"""A real Kubernetes control plane on loopback. There is no kubelet: `run_pod` stands in for it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.ports import free_port
from tests.support.processes import ROOT, eventually, get, program

# Group, version and kind of the custom resources that deploy/ writes or reads.
KINDS = [
    ("monitoring.coreos.com", "v1", "PodMonitor", "podmonitors"),
    ("monitoring.coreos.com", "v1", "PrometheusRule", "prometheusrules"),
    ("monitoring.coreos.com", "v1", "Prometheus", "prometheuses"),
]


def output(*command, stdin=None, code=0):
    command = [program(command[0]), *map(str, command[1:])]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=120)
    assert result.returncode == code, result.stderr
    return result.stderr if code else result.stdout


def _any_schema(group, version, kind, plural):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


class Cluster:
    def __init__(self, node):
        self._node, folder = node, node.directory
        etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        port, self.token = free_port(), os.urandom(16).hex()
        self.url, self.config = f"https://127.0.0.1:{port}", folder / "kubeconfig"
        output("openssl", "genrsa", "-out", folder / "key.pem", "2048")
        (folder / "tokens.csv").write_text(f"{self.token},admin,1,system:masters\n")
        server = {"server": self.url, "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self.config.write_text(json.dumps(config))
        node.start(
            program("etcd"),
            f"--data-dir={folder}/etcd",
            f"--listen-client-urls={etcd}",
            f"--advertise-client-urls={etcd}",
            f"--listen-peer-urls={peer}",
            ETCD_UNSUPPORTED_ARCH="arm64",
        )
        self._server = node.start(
            program("kube-apiserver"),
            f"--etcd-servers={etcd}",
            f"--cert-dir={folder}/certificates",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={port}",
            f"--token-auth-file={folder}/tokens.csv",
            f"--service-account-key-file={folder}/key.pem",
            f"--service-account-signing-key-file={folder}/key.pem",
            "--service-account-issuer=test",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--disable-admission-plugins=ServiceAccount",
        )
        ready = [program("kubectl"), *self._options(), "get", "namespace", "default"]
        eventually(lambda: subprocess.run(ready, capture_output=True).returncode == 0)
        node.start(
            program("kube-controller-manager"),
            f"--kubeconfig={self.config}",
            "--controllers=job",
            "--leader-elect=false",
            "--secure-port=0",
        )
        self._define_kinds()

    def _options(self):
        return [f"--kubeconfig={self.config}", f"--cache-dir={self._node.directory}/cache"]

    def _define_kinds(self):
        if folder := os.environ.get("K8S_CRDS"):
            self.kubectl("apply", "--server-side", "-f", folder)
        known = self.kubectl("get", "crd", "-o", "name")
        for kind in KINDS:
            if f"/{kind[3]}." not in known:
                self.apply(_any_schema(*kind))
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")

    def stop(self):
        """The API server spends half a minute on a graceful end."""
        self._server.kill()

    def kubectl(self, *arguments, **options):
        return output("kubectl", *self._options(), *arguments, **options)

    def helm(self, *arguments):
        return output("helm", f"--kubeconfig={self.config}", *arguments)

    def apply(self, document, *arguments, **options):
        command = ("apply", "--validate=strict", "--warnings-as-errors", *arguments, "-f", "-")
        return self.kubectl(*command, stdin=yaml.safe_dump(document), **options)

    def items(self, kind, *arguments):
        return json.loads(self.kubectl("get", kind, "-o", "json", *arguments))["items"]

    def run_pod(self, pod, address, *arguments, **overrides):
        """Run the pod's sidecars and containers as local processes, and give the latter."""
        pod["status"] |= {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
        patch = (
            "--subresource=status",
            "--type=merge",
            "-p",
            json.dumps({"status": pod["status"]}),
        )
        self.kubectl("patch", "pod", pod["metadata"]["name"], *patch)
        volumes = self._node.directory / pod["metadata"]["name"]

        def start(how, container, *more):
            variables = {entry["name"]: _value(entry, pod) for entry in container["env"]}
            for mount in container["volumeMounts"]:
                local = str(volumes / mount["name"])
                variables = {k: v.replace(mount["mountPath"], local) for k, v in variables.items()}
            name, *rest = container["command"]
            variables |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "OTEL_METRICS_EXPORTER": None}
            variables["OTEL_TRAIN_LINGER"] = 1  # a sidecar outlives the test's Prometheus
            command = [Path(sys.executable).with_name(name), *rest, *more]
            return how(*command, cwd=ROOT, **variables | overrides)

        for sidecar in pod["spec"]["initContainers"]:
            start(self._node.start, sidecar)
            probe = sidecar["startupProbe"]["httpGet"]
            eventually(lambda probe=probe: get(f"http://{address}:{probe['port']}{probe['path']}"))
        return [start(self._node.launcher, each, *arguments) for each in pod["spec"]["containers"]]


def _value(variable, pod):
    if "value" in variable:
        return variable["value"]
    path = variable["valueFrom"]["fieldRef"]["fieldPath"]
    part, name, key = re.fullmatch(r"(\w+)\.(\w+)(?:\['(.*)'\])?", path).groups()
    return pod[part][name][key] if key else pod[part][name]
