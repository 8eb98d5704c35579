"""A real Kubernetes control plane on loopback. There is no kubelet: `run_pod` stands in for it."""

import http.server
import json
import os
import re
import ssl
import subprocess
import sys
import threading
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
        self.sidecars = {}  # by the pod's name
        self._kubelet = self._serve_logs()

    def _serve_logs(self):
        """The one route of a kubelet that `kubectl logs` needs, for the sidecars."""
        sidecars = self.sidecars

        class Logs(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                path, _, query = self.path.partition("?")
                *_, pod, container = path.split("/")
                sidecar = sidecars[pod][container]
                lines = (sidecar.err + sidecar.out).splitlines(keepends=True)
                tail = re.search(r"tailLines=(\d+)", query)
                self.send_response(200)
                self.end_headers()
                self.wfile.write("".join(lines[-int(tail[1]) :] if tail else lines).encode())

        server = http.server.HTTPServer(("127.0.0.1", free_port()), Logs)
        context, folder = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), self._node.directory
        context.load_cert_chain(*(folder / f"certificates/apiserver.{x}" for x in ("crt", "key")))
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return server

    def schedule(self, pod, name):
        """Put the pod on a node of that name."""
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._kubelet.server_port}},
        }
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status}
        binding = {"apiVersion": "v1", "kind": "Binding", "target": {"name": name}}
        binding["metadata"] = {key: pod["metadata"][key] for key in ("name", "namespace")}
        for document in (node, binding):
            self.kubectl("create", "-f", "-", stdin=json.dumps(document))

    def set_status(self, pod, **status):
        pod["status"] |= status
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        patch = "--subresource=status", "--type=merge", "-p", json.dumps({"status": pod["status"]})
        self.kubectl("patch", "pod", name, "--namespace", namespace, *patch)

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
        self._kubelet.shutdown()
        self._kubelet.server_close()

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
        self.set_status(pod, phase="Running", podIP=address, podIPs=[{"ip": address}])
        volumes = self._node.directory / pod["metadata"]["name"]

        def start(how, container, *more):
            variables = {entry["name"]: _value(entry, pod) for entry in container["env"]}
            for mount in container["volumeMounts"]:
                local = str(volumes / mount["name"])
                variables = {k: v.replace(mount["mountPath"], local) for k, v in variables.items()}
            name, *rest = container["command"]
            variables |= {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "OTEL_METRICS_EXPORTER": None}
            variables["OTEL_TRAIN_LINGER"] = 1  # a sidecar outlives the test's Prometheus
            # The pods share this machine's network, so each is kept to an address of its own.
            if variables.get("OTEL_EXPORTER_PROMETHEUS_HOST") == "0.0.0.0":
                variables["OTEL_EXPORTER_PROMETHEUS_HOST"] = address
            command = [Path(sys.executable).with_name(name), *rest, *more]
            return how(*command, cwd=ROOT, **variables | overrides)

        for sidecar in pod["spec"]["initContainers"]:
            running = self.sidecars.setdefault(pod["metadata"]["name"], {})
            running[sidecar["name"]] = start(self._node.start, sidecar)
            probe = sidecar["startupProbe"]["httpGet"]
            eventually(lambda probe=probe: get(f"http://{address}:{probe['port']}{probe['path']}"))
        return [start(self._node.launcher, each, *arguments) for each in pod["spec"]["containers"]]


def _value(variable, pod):
    if "value" in variable:
        return variable["value"]
    path = variable["valueFrom"]["fieldRef"]["fieldPath"]
    part, name, key = re.fullmatch(r"(\w+)\.(\w+)(?:\['(.*)'\])?", path).groups()
    return pod[part][name][key] if key else pod[part][name]
